import json
from dataclasses import replace

import pytest

from support.winners import H100, TODAY, crown, exported, withdraw
from tiletune.autotune.lookup import shipped
from tiletune.autotune.lookup.query import Query
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.store import Store
from tiletune.autotune.values import catalog

SCHEMA = catalog.builtin_schemas()["fast_divmod"]
OURS = {knob: values[0] for knob, values in SCHEMA.space.items()}
THEIRS = OURS | {"num_warps": SCHEMA.space["num_warps"][1]}
N = 2**20


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A user's empty database, beside a package that ships one winner."""
    (tmp_path / "winners").mkdir()
    with Store.open(tmp_path / "makers.db") as makers:
        crown(makers, SCHEMA, {"n": N}, OURS)
        (tmp_path / "winners" / "h100.json").write_text(json.dumps(exported(makers)))
    monkeypatch.setattr(catalog, "families", lambda: [tmp_path])
    shipped.load.cache_clear()
    with Store.open(tmp_path / "users.db") as opened:
        yield opened
    shipped.load.cache_clear()


def ask(store, n):
    answer = WinnerLookup(store).find(SCHEMA.name, {"n": n}, H100.name).answer
    return answer and (answer.match, answer.winner.shipped)


def test_shipped_winners_answer_within_a_factor_of_two(store):
    assert [ask(store, n) for n in (N, 2 * N, 3 * N)] == [("exact", True), ("nearest", True), None]


def test_shipped_winners_count_for_nothing_but_look_ups(store):
    lookup = WinnerLookup(store)
    assert lookup.find(SCHEMA.name, {"n": N}).answer is None
    assert lookup.evidence() == lookup.devices(SCHEMA.name) == []


def test_the_users_own_winner_is_preferred_unless_it_matches_worse(store):
    crown(store, SCHEMA, {"n": 2 * N}, THEIRS)
    assert [ask(store, n) for n in (N, N + 9, 2 * N - 9)] == [
        ("exact", True),
        ("nearest", True),
        ("nearest", False),
    ]
    crown(store, SCHEMA, {"n": N}, THEIRS)
    assert [ask(store, n) for n in (N, N + 9)] == [("exact", False), ("nearest", False)]


def test_a_withdrawal_bars_a_shipped_winner_for_its_neighbours_too(store):
    withdraw(store, crown(store, SCHEMA, {"n": N}, OURS), OURS)
    assert ask(store, N) is None and ask(store, N + 9) is None


def test_shipped_winners_can_be_left_out(store, monkeypatch):
    monkeypatch.setenv("TILETUNE_SHIPPED", "0")
    assert ask(store, N) is None


def test_under_another_driver_a_shipped_winner_is_stale_but_served(store):
    call = Query(SCHEMA, lambda: "v1", H100.name, TODAY, SCHEMA.parse({"n": N}))
    assert not WinnerLookup().find_for_call(call, exact_only=True).answer.stale
    upgraded = replace(call, environment=replace(TODAY, driver="590.1"))
    assert WinnerLookup().find_for_call(upgraded).answer.stale
    assert WinnerLookup().find_for_call(upgraded, exact_only=True).answer is None
