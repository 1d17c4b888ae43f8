"""Exports that the memory cannot hold."""

import subprocess

import pytest

from support.cli import COMMAND, environment
from tiletune.autotune.cli import export
from tiletune.autotune.exchange import memory
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.values.errors import InputError


def test_a_file_too_large_for_the_machine_is_refused_unread(tmp_path):
    with (tmp_path / "all.json").open("wb") as file:
        file.write(b'{"format": "tiletune"')
        file.truncate(2**42)
    with pytest.raises(InputError, match=r"reading .*all.json needs about 25,165,824 MiB of memory"):
        read_export(tmp_path / "all.json")


def test_an_endless_input_that_is_no_export_is_refused_at_once():
    with pytest.raises(InputError, match="is not an export"):
        read_export("/dev/zero")


def test_an_endless_pipe_is_refused_within_the_limit_of_ulimit(tmp_path):
    line = ["bash", "-c", 'ulimit -v 1000000; yes { | "$@" import - --db a.db', "-", *COMMAND]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, env=environment())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "MiB are free" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_containers_limit_stops_an_export_of_every_trial_but_not_of_the_winners(
    tuned, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text("max\n")
    (tmp_path / "parent").write_text("1000\n")
    monkeypatch.setattr(
        memory, "_group_limits", lambda: [tmp_path / name for name in ("none", "own", "parent")]
    )
    with pytest.raises(InputError, match=r"exporting 9 trials needs .* leave out --all"):
        export.command(str(tmp_path / "a"), everything=True, db=tuned.name)
    export.command(str(tmp_path / "a"), db=tuned.name)
    assert (tmp_path / "a").exists()
