import json
import sys

import pytest

from support.cli import tiletune
from tiletune.autotune.suites.experts import read_experts
from tiletune.autotune.values.errors import InputError

SETTINGS = {"hidden_size": 32, "hidden_act": "silu", "intermediate_size": 24, "num_experts": 8, "moe_k": 2}


@pytest.fixture
def dry_run(tmp_path):
    """Runs the command offline, over a Hugging Face cache that holds one model."""
    repository, commit = tmp_path / "cache" / "models--maker--Tiny-1.5", "a" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(SETTINGS))
    (snapshot / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    hub = {"HF_HOME": tmp_path / "home", "HF_HUB_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": 1}
    return lambda model, status=0: tiletune(
        "tune", "--model", model, "--tokens", 1, "--dry-run", status=status, cwd=tmp_path, **hub
    )


def widths(done):
    return [row["n"] for row in map(json.loads, done.stdout.splitlines()) if "n" in row]


def test_a_model_id_is_read_through_the_hubs_cache(dry_run):
    done = dry_run("maker/Tiny-1.5")
    assert widths(done) == [48, 32]
    assert {json.loads(line)["format"] for line in done.stdout.splitlines()} == {"fp8_24xall", "fp8_matrix"}
    assert "no file or folder maker/other, and Hugging Face gave no" in dry_run("maker/other", 2).stderr


def test_a_path_in_a_folder_that_exists_is_never_taken_for_an_id(dry_run, tmp_path):
    (tmp_path / "maker").mkdir()
    assert "write hf://maker/Tiny-1.5" in dry_run("maker/Tiny-1.5", 2).stderr
    (tmp_path / "maker/Tiny-1.5").mkdir()
    (tmp_path / "maker/Tiny-1.5/config.json").write_text(json.dumps(SETTINGS | {"intermediate_size": 5}))
    assert widths(dry_run("maker/Tiny-1.5")) == [10, 32]
    assert widths(dry_run("hf://maker/Tiny-1.5")) == [48, 32]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("maker/model", "pip install huggingface_hub"),
        ("maker/model/", "No such file"),
        ("maker/config.json", "No such file"),
        pytest.param("a" * 5000, "name too long", id="long"),
    ],
)
def test_without_the_hub_or_the_file_the_cause_is_named(monkeypatch, tmp_path, model, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=message):
        read_experts(model)
