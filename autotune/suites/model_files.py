"""Finding a model's JSON files: on disk, or by its Hugging Face id."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from tiletune.autotune.suites.files import read_text
from tiletune.autotune.values.errors import InputError

# NVIDIA's ModelOpt describes a checkpoint's quantisation in this file, and may leave config.json silent.
QUANTIZATION_FILE = "hf_quant_config.json"
_MODEL_ID = re.compile(
    r"(?P<scheme>hf://)?(?P<id>(?P<owner>\w[\w.-]{0,95})/\w[\w.-]{0,95})(?<!\.json)", re.ASCII
)


def config_file(model: str | Path) -> Path:
    """Whatever is on disk wins. A mistyped path in a folder that exists is never sent to the Hub."""
    path = Path(model)
    named = _MODEL_ID.fullmatch(model) if isinstance(model, str) else None
    if named and (named["scheme"] or not Path(named["owner"]).exists()):
        return _download(named["id"])
    if named and not path.exists():
        raise InputError(f"there is no file or folder {model}; for the Hugging Face model write hf://{model}")
    try:
        return path / "config.json" if path.is_dir() else path
    except OSError:  # reading it will say why
        return path


def read_object(file: Path) -> dict[str, Any]:
    text = read_text(file, "model configuration")
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{file} must hold one JSON object, a model's configuration")
    return settings


def _download(model_id: str) -> Path:
    absent = f"there is no file or folder {model_id}"
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(f"{absent}; to take it for a Hugging Face id, pip install huggingface_hub") from None
    try:
        file = Path(hf_hub_download(model_id, "config.json"))
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(model_id, QUANTIZATION_FILE)
    except Exception as error:  # its own errors, and those of whichever HTTP client it uses
        reason = " ".join(str(error).split())[:500]
        raise InputError(f"{absent}, and Hugging Face gave no config.json for it: {reason}") from None
    return file
