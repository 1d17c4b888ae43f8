"""What a later process makes of the stored trials."""

import dataclasses
import re
import socket

import pytest
import torch
import triton
import triton.language as tl

import tiletune
from support.dropin import screened, statuses, tuned, winner
from support.servers import Service
from tiletune.autotune.dropin import best_effort_store, reporting

pytestmark = pytest.mark.filterwarnings("ignore:.*is on record as wrong")
WRONG, UNFIT = 100, 200


@triton.jit
def scale(x, out, n, factor, ID: tl.constexpr):
    tl.static_assert(ID != 200)
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(x + at) * (factor if ID == 100 else 2))


@pytest.fixture
def start(device):
    """A new start of a program with these configurations. Gives those that it launched, in order."""

    def start(ids, factor=3, **options):
        x, launches = torch.arange(8.0, device=device), []
        tuned(scale, "ID", ids, launches, **options)[(1,)](x, out := torch.zeros_like(x), 8, factor)
        assert torch.equal(out, 2 * x)
        return launches

    return start


def upgrade(monkeypatch):
    newer = dataclasses.replace(best_effort_store.environment(), torch="9.0")
    monkeypatch.setattr(best_effort_store, "environment", lambda: newer)


@pytest.mark.parametrize(("ids", "fastest"), [([0, 1, 2, 3], 3), ([3, 0, 1, 2], 2)])
def test_an_added_configuration_meets_only_the_winner(ids, fastest, start, db):
    start([0, 1, 2])
    assert set(start(ids)) == {2, 3}
    assert (winner(db).config["ID"], winner(db).check) == (fastest, "majority")
    assert start(ids) == [fastest]


def test_the_others_are_asked_when_an_added_one_disagrees(start, db):
    start([0, 1, 2])
    with pytest.warns(RuntimeWarning, match="differs from the result of 3 of 4"):
        assert start([0, 1, 2, WRONG])[-1] == 2
    assert statuses(db, "ID")[WRONG] == "wrong"


def test_an_added_one_that_is_unfit_leaves_the_winner_its_vote(start, db):
    start([0, 1, 2])
    start([0, 1, 2, UNFIT])
    assert (winner(db).config["ID"], winner(db).check) == (2, "majority")
    assert start([0, 1, 2, UNFIT]) == [2]


def test_dropping_a_loser_tunes_nothing_and_a_dropped_winner_is_not_launched(start):
    start([0, 1, 2])
    assert start([1, 2]) == [2]
    assert 2 not in start([0, 1])


def test_programs_whose_configurations_differ_keep_a_winner_each(start):
    start([0, 1])
    start([2, 3])
    assert (start([0, 1]), start([2, 3])) == ([1], [3])


def test_a_loser_is_warned_of_at_every_start(start):
    start([0, 1, WRONG])
    with pytest.warns(RuntimeWarning, match="ID=100 .* is on record as wrong"):
        assert start([0, 1, WRONG]) == [1]


def test_a_loser_stays_barred_in_another_environment(start, monkeypatch):
    start([0, 1, WRONG])
    upgrade(monkeypatch)
    assert set(start([0, 1, WRONG], factor=2)) == {0, 1}


def test_a_loser_is_refused_where_pruning_leaves_no_other(start):
    start([0, 1, WRONG])
    pruning = {"early_config_prune": lambda configs, args, **_: configs[-1:]}
    with pytest.raises(tiletune.TiletuneError, match=r"(?s)no configuration is left.*out differs"):
        start([0, 1, WRONG], prune_configs_by=pruning)


def test_a_failure_of_another_version_withdraws_nothing(start, monkeypatch):
    start([0, 1, WRONG], factor=2)
    with monkeypatch.context() as branch:
        branch.setattr(best_effort_store, "code_version", lambda *_: "a branch")
        assert start([0, 1, WRONG])[-1] == 1
    assert start([0, 1, WRONG], factor=2) == [WRONG]


def test_retuning_clears_the_record_of_one_that_now_passes(start, monkeypatch, recwarn):
    start([WRONG, 0, 1])
    with monkeypatch.context() as once:
        once.setenv("TILETUNE_RETUNE", "1")
        recwarn.clear()
        assert WRONG in start([WRONG, 0, 1], factor=2)
    assert start([WRONG, 0, 1], factor=2) == [1]
    assert not [warning for warning in recwarn if "on record" in str(warning.message)]


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Makes the next start a validation. Gives the file that `run --validate` would read."""

    def report():
        monkeypatch.setenv(reporting.VALIDATE_VARIABLE, "1")
        monkeypatch.setenv(reporting.REPORT_VARIABLE, str(tmp_path / "report"))
        return tmp_path / "report"

    return report


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_validation_withdraws_a_winner_that_is_now_outvoted(is_upgraded, start, report, monkeypatch):
    start([0, 1, WRONG], factor=2)
    with monkeypatch.context() as validation:
        file = report()
        if is_upgraded:
            upgrade(validation)
        assert start([0, 1, WRONG])[-1] == 1
    assert re.fullmatch(r"broken: .* ID=100 .*: out differs from the result of 2 of 3 .*\n", file.read_text())
    monkeypatch.delenv(reporting.VALIDATE_VARIABLE)
    assert WRONG not in start([0, 1, WRONG])


@pytest.mark.filterwarnings("ignore:.*no majority")
def test_validation_fails_for_as_long_as_no_majority_agrees(start, report):
    start([WRONG, 0], factor=2)
    file = report()
    for factor in (3, 3, 2):
        start([WRONG, 0], factor)
    assert [line.partition(":")[0] for line in file.read_text().splitlines()] == ["broken", "broken", "held"]


def test_validation_fails_where_nothing_runs_any_more(start, report):
    start([0, 1])
    file = report()
    with pytest.raises(ZeroDivisionError):
        start([0, 1], pre_hook=lambda *args, **kwargs: 1 / 0)
    assert re.match(r"broken: .*no vote could be held: ZeroDivisionError", file.read_text())


def test_a_services_winner_is_launched_and_its_loser_is_not(start, db, monkeypatch):
    start([0, 1, WRONG])
    monkeypatch.setenv("TILETUNE_DB", str(own := db.with_name("own.db")))
    with Service(db) as service:
        monkeypatch.setenv("TILETUNE_URL", service.url)
        with pytest.warns(RuntimeWarning, match="ID=100"):
            assert start([0, 1, WRONG]) == [1]
    assert not own.exists()


def test_a_service_that_is_down_costs_one_warning_and_the_database_still_serves(
    start, db, monkeypatch, caplog
):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("TILETUNE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        start([0, 1, 2])
        assert start([0, 1, 2]) == [2]
    assert (caplog.text.count("cannot reach the service"), screened(db)) == (1, 3)
