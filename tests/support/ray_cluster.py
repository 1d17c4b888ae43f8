"""A real two-node Ray cluster on one machine, cut off from every other: Ray's defaults reach outside.

`isolated(scenario, folder)` runs a function of this module in new network, mount and process namespaces,
and returns what it saw. Whatever it started ends with it.
"""

import contextlib
import json
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from support.cli import COMMAND, ROOT, environment

# The node's own name must resolve where there is only loopback.
ISOLATE = [
    *("unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && hostname localhost && exec "$@"', "sh"),
]
ADDRESS = "127.0.0.1:6379"
SIZES = range(100, 700, 100)
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_enable_worker_prestart": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_memory_monitor_refresh_ms": "0",
    "TRITON_INTERPRET": "1",
}
_KERNEL = """
import os, pathlib, subprocess, time
import torch, tiletune, triton
from neighbour import _scale

def inputs(device, n):
    node = subprocess.getoutput("echo $NODE")  # os.environ would give each node its own version
    log = pathlib.Path({log!r})
    with log.open("a") as file:
        print(node, os.getppid(), n, file=file)
    # The second inputs of a shape are for its finals, so its first trials are stored by then.
    while node == "doomed" and log.with_name("launched").exists():
        log.with_name("midway").touch()
        time.sleep(0.1)
    while node == "lasting" and not log.with_name("midway").exists():
        time.sleep(0.1)
    return (torch.randn(n, device=device),)

@tiletune.tunable(space={{"block": [256, 512]}}, inputs=inputs, reference=lambda x: x * 2)
def scale(x, *, block):
    out = torch.empty_like(x)
    _scale[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), block)
    pathlib.Path({log!r}).with_name("launched").touch()
    return out
"""
_NEIGHBOUR = """
import triton, triton.language as tl

@triton.jit
def _scale(x, out, n, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, tl.load(x + at, at < n) * 2, at < n)
"""


def can_isolate():
    try:
        return subprocess.run([*ISOLATE, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def isolated(scenario, folder):
    command = [*ISOLATE, sys.executable, "-m", "support.ray_cluster", scenario.__name__, str(folder)]
    done = subprocess.run(
        command, cwd=ROOT / "tests", env=environment(**_SETTINGS), capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def _start_node(name, hidden, *arguments):
    """A node that finds the folder `hidden` empty, as another machine would."""
    hide = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden
    start = sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"
    sizes = "--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=80000000"
    process = psutil.Popen(
        [*hide, *start, *sizes, *arguments],
        env=environment(NODE=name, PYTHONUNBUFFERED=1),
        stdout=subprocess.PIPE,
        text=True,
    )
    assert any("block forever" in line for line in process.stdout), f"node {name} did not start"
    return process


def _tune(*words):
    command = [*COMMAND, "tune", *map(str, words), "--ray", ADDRESS, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def _outcome(process):
    out, errors = process.communicate()
    return {"status": process.returncode, "out": out, "errors": errors}


def lose_a_node(folder):
    """Kills one node in the middle of a shape. Then tries a database that the other cannot see."""
    code = folder / "code"
    code.mkdir()
    (code / "my.py").write_text(_KERNEL.format(log=str(folder / "log")))
    (code / "neighbour.py").write_text(_NEIGHBOUR)
    (code / "suite.csv").write_text("kernel,n\n" + "".join(f"my.py:scale,{n}\n" for n in SIZES))
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as scratch:  # a socket's path must be short
        head = "--head", "--include-dashboard=false", f"--temp-dir={scratch}"
        nodes = [_start_node("lasting", code, *head), _start_node("doomed", code, f"--address={ADDRESS}")]
        sweep = _tune("--suite", code / "suite.csv", "--db", folder / "results.db")
        while not (folder / "midway").exists() and sweep.poll() is None:
            time.sleep(0.1)
        _kill(nodes[1])
        seen = {"sweep": _outcome(sweep)}
        seen["unshared"] = _outcome(_tune(f"{code / 'my.py'}:scale", "n=1", "--db", code / "private.db"))
        _kill(nodes[0])
    return seen


def _kill(node):
    processes = [node, *node.children(recursive=True)]
    # All are stopped first, so that none lives to see another die, as when a machine loses power.
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
