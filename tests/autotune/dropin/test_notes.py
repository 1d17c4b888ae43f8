import dataclasses
import subprocess
import sys

import pytest

from support.cli import environment
from tiletune.autotune.dropin.history import PARDON_AFTER, History
from tiletune.autotune.dropin.notes import Notes, Suspect
from tiletune.autotune.values.mappings import Config

A, B = Config(block=1), Config(block=2)
# Two compiles are under way, and a third has finished, when the main thread does its worst.
PROGRAM = """
import os, pathlib, sys, threading
from tiletune.autotune.dropin.notes import Notes

notes, started = Notes(pathlib.Path(sys.argv[1])), threading.Event()

def slow():
    with notes.about("compile", {"block": 1}):
        started.set()
        threading.Event().wait()

with notes.kept():
    with notes.about("compile", {"block": 3}):
        threading.Thread(target=slow).start()
    started.wait()
    with notes.about("compile", {"block": 2}):
        exec(sys.argv[2])
"""


@pytest.mark.parametrize(
    ("death", "expected"),
    [
        ("os.abort()", {Suspect(B, "compile", "Aborted")}),
        ("os.kill(os.getpid(), 9)", {Suspect(A, "compile", None), Suspect(B, "compile", None)}),
    ],
)
def test_a_signal_picks_the_culprit_out_of_the_compiles_under_way(death, expected, tmp_path):
    subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "study", death], env=environment(), cwd=tmp_path
    )
    assert Notes(tmp_path / "other").take_suspects() == []
    assert set(Notes(tmp_path / "study").take_suspects()) == expected
    assert Notes(tmp_path / "study").take_suspects() == []


def later(trials):
    return History([dataclasses.replace(t, measured_at=t.measured_at - PARDON_AFTER) for t in trials])


def test_a_kill_during_compiles_blames_nothing():
    assert History([]).blame([Suspect(A, "compile", None)]) == []


def test_a_death_with_no_known_cause_is_forgiven_after_a_while_but_only_once():
    history, killed = History([]), [Suspect(A, "launch", None)]
    first = history.blame(killed)
    assert history.is_barred(A)
    assert not later(first).is_barred(A)
    assert not later(first).covers([A])
    assert later(later(first).blame(killed)).is_barred(A)


def test_a_fatal_signal_is_not_forgiven():
    assert later(History([]).blame([Suspect(A, "launch", "Aborted")])).is_barred(A)
