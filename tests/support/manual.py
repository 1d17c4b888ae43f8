"""The manual's pages, and a reader who types their examples."""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from support.cli import ROOT, environment
from support.servers import Program
from support.tuning import run_here

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^```(\w*)(?: file=(\S+))?\n(.*?)^```$", re.M | re.S)
_SERVICE = "localhost:8000"


class Block(NamedTuple):
    language: str
    file: str
    text: str


class Command(NamedTuple):
    line: str
    settings: dict
    words: list
    status: int
    prints: list


def blocks(page):
    return [Block(*found) for found in _FENCE.findall(page.read_text())]


def prose(page):
    return _FENCE.sub("", page.read_text())


def commands(block):
    has_prompts = block.language == "console"
    for entry in re.split(r"^\$ ", block.text, flags=re.M)[1:] if has_prompts else block.text.splitlines():
        line, *prints = entry.splitlines()
        words, settings = shlex.split(line, comments=True), {}
        while re.match(r"[A-Z_]+=", words[0]):
            name, _, settings[name] = words.pop(0).partition("=")
        status = re.search(r"# exits with (\d+)", line)
        yield Command(line, settings, words, int(status[1]) if status else 0, prints)


def is_shown(shown, printed):
    """Whether a line of the manual stands for one that was printed."""
    pattern = re.escape(" ".join(shown.split())).replace("…", ".*")
    if re.search(r"\d\.\d.*(simulated|s$)|\d s\.$| MB$", shown):  # timings and sizes, and what they decide
        pattern = re.sub(r"\d+(\\\.\d+)?", r"[\\d.]+", pattern)
    return re.fullmatch(pattern, " ".join(printed.split())) is not None


def assert_prints(lines, output):
    rest = iter(output.splitlines())
    for shown in filter(str.strip, lines):
        assert any(is_shown(shown, printed) for printed in rest), f"{shown!r} is not next in:\n{output}"


class Reader:
    """Works in the current folder. Commands share a pool, and programs one import of torch."""

    def __init__(self, pool, output):
        self._pool, self._output, self._address = pool, output, None
        self._python = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("forking_python.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment(),
            text=True,
        )

    def close(self):
        self._python.communicate()

    def follow(self, page):
        with contextlib.ExitStack() as services:
            services.callback(setattr, self, "_address", None)
            for block in blocks(page):
                if block.file:
                    Path(block.file).write_text(block.text)
                elif block.language == "python":
                    Path("example.py").write_text(self._addressed(block.text))
                    status, output = self._run_python(["example.py"])
                    assert status == 0, output
                    assert_prints(re.findall(r"^print\(.*\) +# (.*)", block.text, re.M), output)
                elif block.language == "console":
                    for command in commands(block):
                        if command.words[-1] == "&":
                            service = services.enter_context(Program(*command.words[1:-1], "--port", 0))
                            self._address = service.says(r"at http://(\S+?)/?\n")[1]
                        else:
                            self._type(command)

    def tiletune(self, words):
        self._pool.interrupt()  # its workers may hold a file from before an edit
        output = io.StringIO()
        return run_here(self._pool, words, output, output), output.getvalue()

    def _type(self, command):
        program, *words = map(self._addressed, command.words)
        with mock.patch.dict(os.environ, command.settings):
            if program == "python":
                status, output = self._run_python(words)
            elif program == "pytest" or (program, words[0]) == ("tiletune", "run"):
                status, output = self._run_python(["-m", program, *words])
            elif program == "tiletune":
                status, output = self.tiletune(words)
            elif shutil.which(program):
                done = subprocess.run([program, *words], capture_output=True, text=True)
                status, output = done.returncode, f"{done.stdout}\n{done.stderr}"
            else:
                pytest.skip(f"needs {program}")
        assert status == command.status, f"$ {command.line}\n{output}"
        assert_prints(command.prints, output)

    def _addressed(self, text):
        assert self._address or _SERVICE not in text, "the page has started no service"
        return text.replace(_SERVICE, self._address or "")

    def _run_python(self, words):
        request = {"words": words, "environment": environment(), "output": str(self._output)}
        print(json.dumps(request), file=self._python.stdin, flush=True)
        return int(self._python.stdout.readline()), self._output.read_text()
