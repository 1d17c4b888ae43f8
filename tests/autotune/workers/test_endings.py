"""However a tuner ends, no worker is left, and the same command goes on where it was."""

import contextlib
import os
import resource
import signal
import subprocess

import psutil
import pytest

from support.cli import COMMAND, environment
from support.servers import have_ended, until

# The first time that the last configuration runs, it makes a folder and then waits for good.
STALLING = """\
    if block == 2048 and not os.path.isdir({0!r}):
        os.mkdir({0!r})
        time.sleep(600)
    out = torch"""


@contextlib.contextmanager
def started(desk, *words, **env):
    """A tuner in a process group of its own, as a shell starts one."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*COMMAND, "tune", *words, "--db", desk.db]
    with subprocess.Popen(command, env=environment(**env), start_new_session=True, **pipes) as tuner:
        try:
            yield tuner
        finally:
            tuner.kill()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill -9"])
def test_a_sweep_ended_in_a_trial_leaves_no_worker_and_goes_on(desk, ending):
    desk.edit("import torch\n", "import os, time, torch\n")
    words, stalled = (desk.scale, "n=100", "--strategy", "exhaustive"), desk.folder / "stalled"
    desk.edit("    out = torch", STALLING.format(str(stalled)))
    with started(desk, *words) as tuner:
        until(lambda: stalled.exists() or tuner.poll() is not None, limit_s=300)
        workers = psutil.Process(tuner.pid).children(recursive=True)
        assert len(workers) >= 3
        os.killpg(tuner.pid, ending)
        _, errors = tuner.communicate(timeout=30)
    until(lambda: have_ended(workers), limit_s=10)
    assert "Traceback" not in errors
    if ending == signal.SIGINT:
        assert (tuner.returncode, desk.json("runs")["items"][0]["state"]) == (130, "cancelled")
        assert "the same command goes on" in errors
    assert [trial["status"] for trial in desk.trials("scale")] == ["ok", "ok"]
    result = desk.result("tune", *words)
    assert (result["measured"], result["reused"], result["failed"]) == (1, 2, 0)


def test_two_tuners_share_a_database_until_one_finds_the_disk_full(desk):
    sizes = range(100, 400)
    suite = desk.folder / "suite.csv"
    suite.write_text("kernel,n\n" + "".join(f"my.py:scale,{n}\n" for n in sizes))
    with started(desk, "--suite", suite) as other:
        until(lambda: desk.db.exists() and desk.json("runs")["items"], limit_s=300)
        for n in sizes[:4]:
            result = desk.result("tune", desk.scale, f"n={n}")
            assert (result["measured"] + result["reused"], result["failed"]) == (3, 0)
        until(lambda: any(trial["run"] == 1 for trial in desk.trials("scale")), limit_s=60)
        kept = desk.trials("scale")
        assert other.poll() is None, other.stderr.read()
        resource.prlimit(other.pid, resource.RLIMIT_FSIZE, (1, 1))  # from now on, no file of its can grow
        _, errors = other.communicate(timeout=60)
    assert other.returncode == 2
    assert errors.count("error: ") == 1
    assert "the disk is full" in errors
    assert "Traceback" not in errors
    assert desk.trials("scale")[: len(kept)] == kept
    assert desk.result("tune", desk.scale, f"n={sizes[-1]}")["measured"] == 3
