"""The tuner cannot be fooled: each faulty kernel gets its status and a reason, and a right one wins."""

import json
import re

import pytest

from support import faulty
from support.cli import tiletune
from support.tuning import Desk

RELU_MM = f"{faulty.__file__}:relu_mm", "m=40", "k=128"
RIGHT = {"none", "atomics", "prints"}


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def sweep(pool, tmp_path_factory, device):
    """What one run over every fault printed, and the last trial of each."""
    desk = Desk(pool, tmp_path_factory.mktemp("faults"))
    # The limit must leave room for a cold compile, which the interpreter does not make.
    faults, limit_s = (faulty.FAULTS + faulty.GPU_FAULTS, 6) if device.type == "cuda" else (faulty.FAULTS, 3)
    options = "--strategy", "exhaustive", "--timeout", limit_s, "--set", f"fault={','.join(faults)}"
    done = tiletune("tune", *RELU_MM, *options, "--json", "--db", desk.db)
    return done, desk.trials("relu_mm")


def trials_of(sweep, fault):
    found = [trial for trial in sweep[1] if trial["config"] == {"fault": fault}]
    assert found
    return found


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("slightly_off", "wrong", r"output: \d+ of 1280 elements are off; .* got \S+, expected \S+"),
        ("one_row", "wrong", r"the first is \[17, \d+\]"),
        ("dropped_k_tile", "wrong", "elements are off"),
        ("half_precision", "wrong", "elements are off"),
        on_gpu("tf32", "wrong", "elements are off"),
        ("activation_per_slice", "wrong", "elements are off"),
        ("tail_unwritten", "wrong", r"256 of 1280 elements are NaN, so unwritten.*\[32, 0\]"),
        ("nothing_written", "wrong", "1280 of 1280 elements are NaN, so unwritten"),
        ("past_the_end", "wrong", r"out of bounds: 1024 bytes past the end .* \[40, 32\]"),
        ("before_the_start", "wrong", "out of bounds, before the start of a"),
        ("input_changed", "wrong", "changed the input a, which the reference leaves, in 1 of"),
        ("compile_error", "unfit", "power of 2"),
        on_gpu("compile_error", "unfit", r"does not compile: .* at `acc \+= tl.sum"),
        on_gpu("shared_memory", "unfit", r"shared memory, Required: \d+, Hardware limit: \d+"),
        ("abort", "crashed", "killed by SIGABRT: .*LLVM ERROR: cannot select"),
        on_gpu("abort", "crashed", "^while compiling"),
        ("illegal_access", "crashed", "SIGSEGV|illegal memory access"),
        on_gpu("illegal_access", "crashed", "illegal memory access"),
        ("hang", "timeout", "^no result within [36] s"),
        on_gpu("compiler_hang", "timeout", "^while compiling: no result within 6 s"),
    ],
)
def test_a_faulty_configuration_gets_its_status_and_a_reason(sweep, fault, status, reason):
    (trial,) = trials_of(sweep, fault)
    assert (trial["status"], trial["latency_us"]) == (status, None), trial["detail"]
    assert re.search(reason, trial["detail"]), trial["detail"]


@pytest.mark.parametrize("fault", sorted(RIGHT))
def test_an_unusual_but_right_configuration_passes(sweep, fault):
    for trial in trials_of(sweep, fault):
        assert trial["status"] == "ok", trial["detail"]
        assert trial["error"] < 1e-5


def test_a_right_configuration_wins_and_what_kernels_print_stays_out_of_the_json(sweep):
    (result,) = json.loads(sweep[0].stdout)["results"]
    assert result["best"]["config"]["fault"] in RIGHT
    assert result["failed"] == result["measured"] - len(RIGHT)
    assert "some configurations failed" in sweep[0].stderr


def test_a_kernel_that_works_in_place_is_judged_by_its_effects(desk):
    best = desk.result("tune", f"{faulty.__file__}:add_one_", "n=1000")["best"]
    seen = {(trial["config"]["fault"], trial["status"]) for trial in desk.trials("add_one_")}
    assert seen == {
        ("none", "ok"),
        ("atomics", "ok"),
        ("nothing_written", "wrong"),
        ("past_the_end", "wrong"),
    }
    assert best["config"]["fault"] in RIGHT


def test_where_nothing_passes_the_status_is_1_and_like_reasons_are_grouped(desk):
    faults = "fault=slightly_off,dropped_k_tile,half_precision,compile_error"
    printed = desk.run("tune", *RELU_MM, "--set", faults, status=1)
    assert "nothing passed" in printed.stdout
    assert "no configuration passed" in printed.stderr
    assert re.findall(r"^  (\d \w+), such as", printed.stderr, re.MULTILINE) == ["3 wrong", "1 unfit"]
    desk.run("best", "relu_mm", *RELU_MM[1:], status=1)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("raising_reference", r"`reference` of raising_reference .* AttributeError: .*faulty.py, line \d+"),
        ("raising_inputs", r"`inputs` of raising_inputs .* ZeroDivisionError: .*faulty.py, line \d+"),
        ("aborting_reference", "`inputs` or `reference` failed for n=100: .*SIGABRT"),
    ],
)
def test_a_failing_declaration_is_said_once_and_blames_no_configuration(desk, kernel, message):
    printed = desk.run("tune", f"{faulty.__file__}:{kernel}", "n=100", status=2)
    assert len(re.findall(message, printed.stderr)) == 1, printed.stderr
    assert desk.json("runs")["items"][0]["state"] == "failed"
    assert kernel not in desk.run("kernels").stdout
