"""What TILETUNE_RECORD may add to."""

import os
import subprocess
import sys

import pytest

from support.cli import environment
from tiletune.autotune.lookup.recording import Recorder, RecordingError
from tiletune.autotune.store.store import Store

ROW = b'{"kernel": "fill_random", "n": 1}'


@pytest.mark.parametrize(
    "content",
    [
        b'{"hidden_size": 64}',
        b'{"prompt": "a", "answer": "b"}\n{"prompt": "c", "answer": "d"}\n',
        b'{"prompt": "add two vectors", "kernel": "def add(x: int): ..."}\n',
        b'{"kernel": "gemm", "prompt": "a"}\n',
        b'{"kernel": "rbf", "accuracy": 0.9}\n',
        ROW + b'\n{"prompt": "a"}\n',
        b"\x10\0\0\0\0\0\0\0{}",
    ],
)
def test_a_file_that_is_no_suite_is_left_as_it_is(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(RecordingError, match="is not a suite in JSON Lines"):
        Recorder(tmp_path / "a").add(ROW)
    assert (tmp_path / "a").read_bytes() == content


def test_so_is_one_that_takes_the_suites_place_meanwhile(tmp_path):
    recorder = Recorder(tmp_path / "a")
    recorder.add(ROW)
    (tmp_path / "b").write_text('{"prompt": "a"}\n' * 9)
    (tmp_path / "b").replace(tmp_path / "a")
    with pytest.raises(RecordingError, match="is not a suite"):
        recorder.add(ROW)


def test_a_suite_that_is_deleted_meanwhile_starts_again(tmp_path):
    recorder = Recorder(tmp_path / "a")
    recorder.add(ROW)
    recorder.add(ROW)
    (tmp_path / "a").unlink()
    recorder.add(ROW)
    assert (tmp_path / "a").read_bytes() == ROW + b"\n"


@pytest.mark.parametrize("name", ["a.db", "a.db-wal", "a.db-journal", "pipe"])
def test_a_database_and_a_pipe_get_nothing(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    with Store.open(tmp_path / "a.db"), pytest.raises(RecordingError, match=r"database|pipe or a device"):
        Recorder(tmp_path / name).add(ROW)


def test_recording_imports_neither_pydantic_nor_torch(tmp_path):
    (tmp_path / "a").write_text('{"kernel": "my.py:scale", "n": 1}\n')
    program = f"""
import pathlib, sys
from tiletune.autotune.lookup.recording import Recorder
Recorder(pathlib.Path("a")).add({ROW})
assert not {{"pydantic", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment(), check=True)
    assert (tmp_path / "a").read_bytes().endswith(b"}\n" + ROW + b"\n")
