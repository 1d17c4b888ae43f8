import json
import subprocess
import sys

import pytest

from support.cli import ROOT, environment
from support.dropin import latest, statuses

PROGRAM = """
import json, sys, threading
import torch, triton, triton.language as tl
triton.__version__ = sys.argv[1] or triton.__version__
import tiletune
from support import absent_gpu

absent_gpu.install()
threads = []
triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread().name)

@tiletune.triton_autotune([triton.Config({"BLOCK": block}) for block in (48, 32, 64, 128)], ["n"])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0)

fill[(1,)](torch.zeros(128), 128)
print(json.dumps(threads))
"""


@pytest.mark.parametrize(("release", "thread"), [("", "tiletune-compile"), ("9.0.0", "MainThread")])
def test_configurations_compile_once_and_in_threads_on_a_tested_triton(release, thread, tmp_path, db):
    (tmp_path / "program.py").write_text(PROGRAM)
    env = environment(TRITON_INTERPRET=None, TRITON_CACHE_DIR=tmp_path / "cache")
    env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    threads = json.loads(subprocess.check_output([sys.executable, tmp_path / "program.py", release], env=env))
    assert [name.partition("_")[0] for name in threads] == [thread] * 3
    assert statuses(db, "BLOCK") == {48: "unfit", 32: "ok", 64: "ok", 128: "ok"}
    assert "power of 2" in latest(db, "BLOCK")[48].detail
