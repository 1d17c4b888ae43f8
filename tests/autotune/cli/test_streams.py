"""A standard output that takes nothing."""

import os
import subprocess

import pytest

from support.cli import COMMAND, environment
from support.made_up import SCHEMA, passed, study
from tiletune.autotune.store.store import Store


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("streams") / "a.db") as store:
        store.save_kernel(SCHEMA, "v1")
        for n in range(20):
            store.record(study(n), [passed(64)])
        return store.name


def run(line, db, stdout=subprocess.PIPE, **env):
    shell = ["bash", "-c", f'"$@" {line}', "-", *COMMAND]
    return subprocess.run(
        shell, stdout=stdout, stderr=subprocess.PIPE, env=environment(TILETUNE_DB=db, **env)
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export - > /dev/full", "No space left on device"),
        ("trials scale > /dev/full", "No space left on device"),
        ("kernels --json >&-", "it is closed"),
    ],
)
def test_a_full_or_closed_output_is_one_message(db, line, cause):
    done = run(line, db)
    assert (done.returncode, done.stderr.decode()) == (
        2,
        f"error: cannot write to standard output: {cause}\n",
    )


@pytest.mark.parametrize(("line", "status"), [("export -", 141), ("trials scale n=99 --json 2>&1", 1)])
def test_a_reader_that_has_left_is_no_error_and_hides_no_failure(db, line, status):
    reading, writing = os.pipe()
    os.close(reading)
    done = run(line, db, writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (status, b"")


def test_an_export_is_utf8_in_any_locale(db):
    assert run("export - --format csv", db, PYTHONIOENCODING="ascii").stdout.startswith(
        b"\xef\xbb\xbfkernel,"
    )
