"""What may be written over."""

import os
import re
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import pytest

from support.made_up import passed, study
from tiletune.autotune.exchange.destination import Destination, FileKind
from tiletune.autotune.values.errors import InputError

NOTES = FileKind(
    "a file of notes", re.compile(b"notes"), lambda path: "is longer" * (path.stat().st_size > 9) or None
)


def write(path, **options):
    with Destination(str(path), NOTES, **options).writing() as file:
        file.write("notes 2")


@pytest.mark.parametrize("old", [None, "", "\n", "notes 1", "\ufeffnotes"])
def test_nothing_and_a_file_of_the_same_kind_are_replaced(tmp_path, old):
    if old is not None:
        (tmp_path / "a").write_text(old)
    write(tmp_path / "a")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a": "notes 2"}


@pytest.mark.parametrize(
    ("old", "why"),
    [
        ("{}", "is not a file of notes"),
        ("x", "is not"),
        (" " * 2**16 + "x", "is not"),
        ("notes 1, 2, 3", "is longer"),
    ],
    ids=["other", "one byte", "blank at first", "fuller"],
)
def test_any_other_file_takes_force(tmp_path, old, why):
    (tmp_path / "a").write_text(old)
    with pytest.raises(InputError, match=f"/a {why}.*--force"):
        write(tmp_path / "a")
    assert (tmp_path / "a").read_text() == old
    write(tmp_path / "a", force=True)
    assert (tmp_path / "a").read_text() == "notes 2"


def test_a_file_far_larger_than_the_memory_is_judged_by_its_first_bytes(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(InputError, match="is not a file of notes"):
        write(tmp_path / "model.safetensors")


def test_another_programs_database_is_named_as_one(tmp_path):
    with closing(sqlite3.connect(tmp_path / "theirs.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    with pytest.raises(InputError, match="is a database, not"):
        write(tmp_path / "theirs.db")
    with pytest.raises(InputError, match="a part of the database"):
        write(tmp_path / "theirs.db-journal", force=True)


@pytest.mark.parametrize("name", ["source.db", "source.db-wal", "source.db-shm", "link", "hard link"])
def test_the_open_database_is_never_written_and_keeps_its_locks(source, tmp_path, name):
    source.record(study(1), [passed(64)])
    (tmp_path / "link").symlink_to("source.db-wal")
    (tmp_path / "hard link").hardlink_to(tmp_path / "source.db")
    with pytest.raises(InputError, match="never written over"):
        write(tmp_path / name, database=source.name, force=True)
    # A process that closes a database on which nobody holds a lock deletes its log.
    visit = "import sqlite3; c = sqlite3.connect('source.db'); c.execute('PRAGMA schema_version'); c.close()"
    subprocess.run([sys.executable, "-c", visit], cwd=tmp_path, check=True)
    assert (tmp_path / "source.db-wal").exists()
    assert len(source.trials().items) == 1


def test_nor_is_the_place_of_a_database_that_is_yet_to_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("TILETUNE_DB", str(tmp_path / "a"))
    with pytest.raises(InputError, match="the database in use"):
        write(tmp_path / "a")


def test_a_link_stays_one_and_its_file_keeps_its_mode(tmp_path):
    (tmp_path / "a").write_text("{}")
    (tmp_path / "a").chmod(0o600)
    (tmp_path / "link").symlink_to("a")
    with pytest.raises(InputError, match="link is not"):
        write(tmp_path / "link")
    write(tmp_path / "link", force=True)
    assert (tmp_path / "link").is_symlink()
    assert ((tmp_path / "a").read_text(), stat.S_IMODE((tmp_path / "a").stat().st_mode)) == ("notes 2", 0o600)


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(tmp_path / "pipe")
        assert reader.read() == "notes 2"
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("name", "why"), [(".", "is a folder"), ("no/a", "does not exist"), ("a" * 300, "too long")]
)
def test_a_bad_place_is_refused_before_any_work(tmp_path, name, why):
    with pytest.raises(InputError, match=why):
        Destination(str(tmp_path / name), NOTES, force=True).check()
