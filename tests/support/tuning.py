"""Runs commands in this process on a shared pool, which saves importing torch for each of them."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from tiletune.autotune.cli import app

SCALE = """
import torch
import triton
import triton.language as tl

import tiletune

PASSES = 1.0


@triton.jit
def _scale(x, out, factor, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) % tl.cdiv(n, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    result = tl.load(x + places, places < n) * factor
    tl.store(out + places, result, places < n)


@tiletune.tunable(
    space={"block": [512, 1024, 2048], "num_warps": [4]},
    inputs=lambda device, n: (torch.randn(n, device=device), 2.0),
    reference=lambda x, factor: x * factor,
    key=lambda x, factor: {"n": x.numel()},
    nearest=["n"],
)
def scale(x, factor, *, block, num_warps):
    out = torch.empty_like(x)
    programs = int(PASSES * triton.cdiv(x.numel(), block))
    _scale[(programs,)](x, out, factor, x.numel(), block, num_warps=num_warps)
    return out
"""


def run_here(pool, words, stdout, stderr):
    """Gives the exit status of `tiletune WORDS`."""

    def shared(timeout_s):
        pool.timeout_s = timeout_s or 60.0
        return contextlib.nullcontext(pool)

    with (
        mock.patch.object(sys, "argv", ["tiletune", *words]),
        mock.patch(f"tiletune.autotune.cli.{app.COMMANDS[words[0]]}.WorkerPool", shared, create=True),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            app.main.__wrapped__()  # with no guard on the streams, which are not files here
        except SystemExit as ending:
            return ending.code


@dataclass
class Printed:
    stdout: str
    stderr: str


class Desk:
    """A user's folder, with a database and `my.py`, which declares `scale`."""

    def __init__(self, pool, folder):
        self.pool, self.folder, self.db = pool, Path(folder), Path(folder) / "results.db"
        self.file = self.folder / "my.py"
        self.file.write_text(SCALE)
        self.scale = f"{self.file}:scale"

    def edit(self, old, new):
        text = self.file.read_text()
        assert old in text
        self.file.write_text(text.replace(old, new))
        self.pool.interrupt()

    def run(self, command, *args, status=0):
        words = [command, *map(str, args), *([] if "--db" in args else ["--db", str(self.db)])]
        stdout, stderr = io.StringIO(), io.StringIO()
        code = run_here(self.pool, words, stdout, stderr)
        printed = Printed(stdout.getvalue(), stderr.getvalue())
        assert code == status, printed
        return printed

    def json(self, *args, status=0):
        return json.loads(self.run(*args, "--json", status=status).stdout)

    def result(self, *args, status=0):
        """The result of a command that works on one shape."""
        (result,) = self.json(*args, status=status)["results"]
        return result

    def trials(self, kernel, *fields):
        return self.json("trials", kernel, *fields)["items"]
