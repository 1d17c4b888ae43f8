"""The installed wheels of vLLM and SGLang. Each runs in other processes, and each import takes seconds."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from support.cli import ROOT, environment, tiletune, tiletune_json
from support.cross_compile import TARGETS, cross_compile
from support.engines import BLOCK_FP8, QUIET, require, write_model
from tiletune.autotune.declare.loading import load
from tiletune.autotune.engines.engine import engine_named
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Device

SETTINGS = QUIET | {"TRITON_INTERPRET": "1"}
TUNINGS = {"vllm": ["--budget", "2"], "sglang": ["--set", "BLOCK_SIZE_K=128,256"]}


@pytest.fixture(scope="module", autouse=True)
def _one_core():
    """A command then starts the fewest workers, each of which imports the engine."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(scope="module", params=TUNINGS)
def tuned(request, tmp_path_factory):
    """A tiny layer in block FP8, tuned and exported."""
    require(name := request.param)
    folder = tmp_path_factory.mktemp(name)
    model = "--model", write_model(folder, quantization_config=BLOCK_FP8), "--engine", name
    db = "--db", folder / "results.db"
    tuning = tiletune("tune", *model, *db, "--tokens", "1,4", *TUNINGS[name], "--json", **SETTINGS)
    exported = tiletune_json("export", folder / "out", "--format", name, *db, **SETTINGS)
    results = json.loads(tuning.stdout)["results"]
    return SimpleNamespace(
        name=name, model=model, db=db, results=results, said=tuning.stderr, exported=exported
    )


def test_winners_carry_the_engines_release_and_are_served(tuned):
    shape = tuned.results[1]["shape"]
    assert shape["serves"] == [3, 9]
    fields = (f"{name}={json.dumps(value).strip(chr(34))}" for name, value in shape.items())
    answer = tiletune_json("best", f"{tuned.name}_moe", *fields, *tuned.db, "--device", "interpreter")
    assert answer["config"] == tuned.results[1]["best"]["config"]
    assert answer["kernel_version"].startswith(importlib.metadata.version(tuned.name))


def read_by_vllm(tokens):
    from vllm.model_executor.layers.fused_moe import fused_moe

    with mock.patch.object(fused_moe, "get_device_name_as_file_name", lambda: "interpreter"):
        main = fused_moe.try_get_optimal_moe_config(
            (8, 256, 256), (8, 256, 128), 2, "fp8_w8a8", tokens, [128, 128]
        )
        down = fused_moe.get_moe_configs(8, 128, "fp8_w8a8", 128, 128, down_moe=True)
    return main, down[min(down, key=lambda count: abs(count - tokens))]


def read_by_sglang(tokens):
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as files

    settings = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
    with mock.patch.multiple(files, get_exec=lambda: settings, get_device_name=lambda: "NVIDIA H200"):
        assert files.get_moe_configs(128, 768, None), "another model has lost its bundled file"
        files.get_device_name = lambda: "interpreter"
        main, (down, _) = files.try_get_optimal_moe_config(
            (8, 256, 256),
            (8, 256, 128),
            2,
            "fp8_w8a8",
            tokens,
            block_shape=[128, 128],
            return_down_config=True,
        )
    return main, down


def read_back_and_launch():
    name, results = json.loads(os.environ["TUNED"])
    kernel = load(f"{name}_moe")
    for result in results:
        shape, config = kernel.schema.parse(result["shape"]), Config(result["best"]["config"])
        assert result["best"]["kernel_version"] == kernel.version
        for tokens in shape["serves"]:
            assert globals()[f"read_by_{name}"](tokens) == engine_named(name).entries(config)
    kernel.launch(*kernel.inputs(torch.device("cpu"), **kernel.arguments(shape)), **config)


def test_the_engines_loader_reads_the_winners_and_they_compile_for_sm_90(tuned, monkeypatch):
    for name, value in (QUIET | tuned.exported["environment"]).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TUNED", json.dumps([tuned.name, tuned.results]))
    launches = cross_compile(read_back_and_launch, ["sm_90"])["sm_90"]
    assert [launch.name for launch in launches] == ["fused_moe_kernel"] * 2
    assert all(launch.shared_bytes <= TARGETS["sm_90"].shared_bytes for launch in launches)


def test_a_step_across_two_blocks_of_scales_is_wrong_in_sglang_alone(tuned):
    if tuned.name == "sglang":
        assert "wrong, such as" in tuned.said and "BLOCK_SIZE_K=256" in tuned.said
        assert all(result["best"]["config"]["BLOCK_SIZE_K"] == 128 for result in tuned.results)
    main, down = map(Path, tuned.exported["files"])
    before = main.read_text()
    entries = json.loads(before)
    edited = {
        "1": entries["1"],
        "2": entries["1"] | {"BLOCK_SIZE_K": 256},
        "4": entries["4"] | {"SPLIT_K": 1},
    }
    main.write_text(json.dumps(edited))
    status, expected = (0, ["ok", "ok", "ok"]) if tuned.name == "vllm" else (1, ["ok", "wrong", "unfit"])
    audit = tiletune_json(
        "audit", *tuned.model, *tuned.db, status=status, **SETTINGS, **tuned.exported["environment"]
    )
    main.write_text(before)
    assert [result["status"] for result in audit["results"]] == expected
    assert audit["files"] == [str(main), str(down)][: 1 if tuned.name == "vllm" else 2]


LAYERS = [
    {"dtype": "bf16", "gated": False, "tokens": 1, "width": 40},
    {"dtype": "f16", "ep": 2, "bias": True},
    {"fp8": "block", "block": (64, 64), "width": 192},
    {"fp8": "channel"},
    {"fp8": "tensor", "dtype": "f16"},
]


def engines_list_of_slots(name, ids, block_rows, experts):
    """Unfilled: a compiled operator would do that."""
    if name == "vllm":
        module = importlib.import_module("vllm.model_executor.layers.fused_moe.moe_align_block_size")
        operator = mock.patch.object(module.ops, "moe_align_block_size")
    else:
        module = importlib.import_module("sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size")
        operator = mock.patch.object(module, "sgl_moe_align_block_size", create=True)
    with operator:
        return module.moe_align_block_size(ids, block_rows, experts)[0]


def check_each_format(folder):
    from tiletune.autotune.measure.case import Case
    from tiletune.autotune.measure.expectation import MismatchError
    from tiletune.autotune.values.errors import InputError

    interpreter = Device("interpreter", "cpu", 0)
    for name, own in (("vllm", []), ("sglang", [{"shared": 1, "top_k": 3}])):
        kernel = load(f"{name}_moe")
        for fields in LAYERS + own:
            shape = kernel.schema.parse(
                {"experts": 4, "width": 64, "hidden": 128, "top_k": 2, "tokens": 5} | fields
            )
            case = Case(kernel, shape, torch.device("cpu"), seed=0)
            tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 64}
            by_tma = {
                "USE_TMA": True,
                "down_USE_TMA": shape["fp8"] in ("none", "block"),
                "down_BLOCK_SIZE_N": 64,
            }
            for given in (tiles, tiles | by_tma):
                case.check(kernel.complete(given, shape, interpreter))
            (layer,) = case.arguments.args
            experts = shape["experts"] * (shape["ep"] if name == "vllm" else 1)
            assert len(layer.blocks[16].slots) == len(engines_list_of_slots(name, layer.ids, 16, experts))
            for arguments in (case.arguments, case._pristine):
                arguments.args[0].routing_weights.mul_(1.1)
            with pytest.raises(MismatchError, match="output 1"):
                case.check(kernel.complete(tiles, shape, interpreter))

        engine, h200 = engine_named(name), Device("NVIDIA H200", "sm_90", 132)
        qwen = kernel.schema.parse({"experts": 128, "width": 768, "hidden": 2048, "top_k": 8, "tokens": 64})
        assert list(kernel.rivals(qwen, h200)) == ["bundled"]
        (file := Path(folder, engine.layout(qwen, h200).names[0])).parent.mkdir(parents=True, exist_ok=True)
        os.environ[engine.variable] = folder
        file.write_text(json.dumps({"1": tiles | {"GROUP_SIZE_M": 3}}))
        assert kernel.rivals(qwen, h200)["loaded"]["GROUP_SIZE_M"] == 3
        file.write_text("{")
        with pytest.raises(InputError, match=r"cannot load .*E=128,N=768"):
            engine.loaded(qwen, h200)


def test_each_format_is_right_and_the_files_in_use_are_rivals(tmp_path):
    for name in TUNINGS:
        require(name)
    env = environment(**SETTINGS)
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    program = f"import runpy; runpy.run_path({__file__!r})['check_each_format']({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
