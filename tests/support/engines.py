"""A tiny mixture-of-experts model, and the settings under which the real engines are imported."""

import importlib.util
import json

import pytest

QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
TINY = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_size": 256,
    "moe_intermediate_size": 128,
    "hidden_act": "silu",
    "torch_dtype": "bfloat16",
}


def write_model(folder, **changes):
    (path := folder / "config.json").write_text(json.dumps(TINY | changes))
    return path


def require(engine):
    """Without importing it: an engine changes torch and the environment of the process that does."""
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}, as .ci/run installs it")
