import dataclasses
import subprocess
import sys
from datetime import timedelta

import pytest

from support.cli import environment
from tiletune.autotune.dropin.crash_journal import CrashJournal, Suspect
from tiletune.autotune.dropin.key_evidence import PARDON_AFTER, KeyEvidence
from tiletune.autotune.values.evidence import StudyTrials
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Study

A, B = Config(block=1), Config(block=2)
# Two compiles are under way, and a third has finished, when the main thread does its worst.
PROGRAM = """
import os, pathlib, sys, threading
from tiletune.autotune.dropin.crash_journal import CrashJournal

journal, started = CrashJournal(pathlib.Path(sys.argv[1])), threading.Event()

def slow():
    with journal.about("compile", {"block": 1}):
        started.set()
        threading.Event().wait()

with journal.kept():
    with journal.about("compile", {"block": 3}):
        threading.Thread(target=slow).start()
    started.wait()
    with journal.about("compile", {"block": 2}):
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
    assert CrashJournal(tmp_path / "other").take_suspects() == []
    assert set(CrashJournal(tmp_path / "study").take_suspects()) == expected
    assert CrashJournal(tmp_path / "study").take_suspects() == []


STUDY = Study("k", "v1", Shape(n=1), Device("interpreter", "cpu", 0), Environment("3.8.0", "2.14.1"))


def after(trials, delay=timedelta()):
    earlier = [dataclasses.replace(trial, measured_at=trial.measured_at - delay) for trial in trials]
    return KeyEvidence(STUDY, [StudyTrials(STUDY, earlier)])


def test_a_kill_during_compiles_blames_nothing():
    assert after([]).blame([Suspect(A, "compile", None)]) == []


def test_a_death_with_no_known_cause_is_forgiven_after_a_while_but_only_once():
    killed = [Suspect(A, "launch", None)]
    first = after([]).blame(killed)
    assert after(first).objection(A)
    assert not after(first).fault(A)
    assert not after(first, PARDON_AFTER).objection(A)
    assert after(first, PARDON_AFTER).untried([A]) == [A]
    assert after(after(first, PARDON_AFTER).blame(killed), PARDON_AFTER).fault(A)


def test_a_fatal_signal_is_not_forgiven():
    assert after(after([]).blame([Suspect(A, "launch", "Aborted")]), PARDON_AFTER).fault(A)
