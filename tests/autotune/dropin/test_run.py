"""`tiletune run`, on programs that know nothing of tiletune."""

import json
import signal
import subprocess
import sys

import pytest

from support.cli import COMMAND, environment, tiletune, tiletune_json
from support.dropin import latest, screened, statuses, winner

PROGRAM = """
import ctypes, json, os, sys
import torch, triton, triton.language as tl

class LibraryTuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        seen["runs"] += 1
        return super().run(*args, **kwargs)

def before(args):
    seen["blocks"].append(args["BLOCK"])
    if args["BLOCK"] == 32:
        exec(os.environ.get("AT_32", ""))

@triton.jit
def double(x, out, n, far, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at + (far.to(tl.int64) << 32) * (BLOCK == 32), 2 * tl.load(x + at, at < n), at < n)

seen = {"runs": 0, "blocks": []}
configs = [triton.Config({"BLOCK": block}, pre_hook=before) for block in (64, 32, 128)]
kernel = LibraryTuner(double, double.arg_names, configs, ["n"], None, None)
x = torch.arange(200.0, device="cpu" if os.environ.get("TRITON_INTERPRET") else "cuda")
out = torch.empty_like(x)
kernel[lambda meta: (triton.cdiv(200, meta["BLOCK"]),)](x, out, 200, int(os.environ.get("FAR", 0)))
assert torch.equal(out, 2 * x)
print(json.dumps(seen))
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "model.py").write_text(PROGRAM)
    return tmp_path / "model.py"


def seen(program, **env):
    return json.loads(tiletune("run", program, **env).stdout)


def test_a_librarys_subclass_is_tuned_once_and_the_next_process_tunes_nothing(program):
    assert set(seen(program)["blocks"]) == {32, 64, 128}
    best = tiletune_json("best", "model.double", "n=200")
    program.write_text(PROGRAM.replace("    at = ", "    # a comment\n    at = "))
    assert seen(program) == {"runs": 1, "blocks": [best["config"]["BLOCK"]]}


def test_one_that_killed_the_process_is_skipped_next_time(program, db):
    tiletune("run", program, status=-signal.SIGSEGV, AT_32="ctypes.string_at(0)")
    assert 32 not in seen(program, AT_32="ctypes.string_at(0)")["blocks"]
    assert statuses(db, "BLOCK") == {32: "crashed", 64: "ok", 128: "ok"}
    assert latest(db, "BLOCK")[32].detail == "its launch killed the process: Segmentation fault"
    assert not list(db.parent.glob("*-notes"))


def test_a_live_process_and_ctrl_c_blame_nothing(program, db):
    env = environment(AT_32="print(flush=True); sys.stdin.read()")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "run", program], env=env, **pipes) as waiting:
        waiting.stdout.readline()
        assert 32 in seen(program)["blocks"]
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait() == -signal.SIGINT
    assert set(statuses(db, "BLOCK").values()) == {"ok"}
    assert not list(db.parent.glob("*-notes"))


@pytest.mark.gpu
def test_an_illegal_access_is_stored_before_it_stops_the_program(program, db):
    done = subprocess.run(
        [*COMMAND, "run", program], env=environment(FAR=999), capture_output=True, text=True
    )
    assert done.returncode != 0
    assert statuses(db, "BLOCK") == {32: "crashed"}, done.stderr
    assert "illegal" in latest(db, "BLOCK")[32].detail
    assert 32 not in seen(program, FAR=999)["blocks"]


def test_a_child_process_that_chooses_the_interpreter_itself_is_covered(program, tmp_path):
    program.write_text("import os; os.environ['TRITON_INTERPRET'] = '1'" + PROGRAM)
    parent = (
        f"import os, subprocess, sys; os.chdir('/'); subprocess.check_call([sys.executable, '{program}'])"
    )
    tiletune("run", "--db", "other.db", "-c", parent, cwd=tmp_path, TRITON_INTERPRET=None)
    assert screened(tmp_path / "other.db") == 3


def test_arguments_and_the_exit_status_pass_through(tmp_path):
    (tmp_path / "echo.py").write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    args = ["--db", "mine", "--help", "--", "a b", "-x"]
    assert tiletune("run", "echo.py", *args, cwd=tmp_path, status=7).stdout == f"__main__ {args}\n"
    assert tiletune("run", "-m", "echo", *args, cwd=tmp_path, status=7).stdout == f"__main__ {args}\n"


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    path = f"{tmp_path}:{environment()['PYTHONPATH']}"
    nested = f"import subprocess; subprocess.call({[sys.executable, '-c', 'print(1)']})"
    assert tiletune("run", "-c", nested, PYTHONPATH=path).stdout.split()[-3:].count("mine") == 2


@pytest.fixture
def faulty(program):
    """One configuration is wrong, and the program would hide that."""
    call = PROGRAM[PROGRAM.index("kernel[lambda") : PROGRAM.index("assert torch.equal")]
    source = PROGRAM.replace(call, f"try:\n    {call}except Exception:\n    os._exit(0)\n")
    program.write_text(source.replace("2 * tl.load", "(2 + (BLOCK == 32)) * tl.load"))
    return program


def test_a_loser_is_a_warning_and_under_strict_a_failure_though_the_vote_is_only_read(faulty):
    assert "RuntimeWarning: model.double n=200" in tiletune("run", faulty).stderr
    said = tiletune("run", "--strict", faulty, status=1).stderr
    assert "BLOCK=32" in said
    assert "out differs from the result of 2 of 3 configurations" in said


def test_validation_fails_until_there_is_a_winner_and_it_holds(program):
    assert "reached no stored winner" in tiletune("run", "--validate", program, status=1).stderr
    done = tiletune("run", "--validate", program)
    assert set(json.loads(done.stdout)["blocks"]) == {32, 64, 128}
    assert "held: model.double n=200" in done.stderr


def test_validation_fails_for_a_winner_that_an_edit_broke_though_the_program_gets_right_results(program, db):
    seen(program)
    block = winner(db).config["BLOCK"]
    program.write_text(PROGRAM.replace("2 * tl.load", f"(2 + (BLOCK == {block})) * tl.load"))
    done = tiletune("run", "--validate", program, status=1)
    assert f"broken: model.double n=200 dtypes=f32,f32: BLOCK={block} " in done.stderr
    assert json.loads(done.stdout)["blocks"][-1] != block


def test_strict_passes_a_sound_program(program):
    assert set(json.loads(tiletune("run", "--strict", program).stdout)["blocks"]) == {32, 64, 128}


@pytest.mark.parametrize(("end", "status"), [("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)])
def test_strict_keeps_the_programs_own_failure(end, status):
    tiletune("run", "--strict", "-c", f"import os, sys; {end}", status=status)


def test_strict_passes_a_signal_on():
    code = "import signal, sys; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); signal.pause()"
    command = [*COMMAND, "run", "--strict", "-c", code]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        running.terminate()
        assert running.wait() == 9


def test_a_missing_script_is_named():
    assert "there is no script nope.py" in tiletune("run", "nope.py", status=2).stderr
