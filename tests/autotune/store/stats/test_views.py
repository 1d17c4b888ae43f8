import re

import pytest
import sqlalchemy as sa

from support.cli import ROOT
from support.results import SECOND, key, one_in_each_state, tune, validate

MANUAL = (ROOT / "docs" / "database.md").read_text()


def query(store, sql):
    with store._database.reading() as connection:
        return [tuple(row) for row in connection.exec_driver_sql(sql)]


def test_winners_come_with_their_gains(store):
    tune(store, 10, gain=3)
    columns = "kernel, shape, latency_us, gain_over_default, torch_name, gain_over_torch, stale, simulated"
    assert query(store, f"SELECT {columns} FROM v_winners") == [
        ("matmul", '{"m":10,"dtype":"bf16"}', 10, 3, "torch.mm", 1.5, False, False)
    ]


def test_only_a_shape_with_no_present_winner_is_stale(store):
    stale = one_in_each_state(store)["stale"]
    assert query(store, "SELECT shape_key, triton, present_triton FROM v_stale") == [
        (key(stale), "3.6.0", "3.8.0")
    ]


def test_history_spans_environments(store):
    slower = key(one_in_each_state(store)["slower"])
    sql = f"SELECT triton, phase, latency_us FROM v_history WHERE shape_key = '{slower}' ORDER BY trial_id"
    assert query(store, sql) == [("3.6.0", "final", 30), ("3.8.0", "validation", 37.5)]


def test_failures_are_grouped_by_their_first_line(store):
    tune(store, 10), tune(store, 10)
    assert query(store, "SELECT status, cause, trials, shapes FROM v_failures") == [
        ("unfit", "needs 10000 bytes of shared memory", 2, 1)
    ]


def test_knob_effects_spell_values_alike_in_both_databases(store):
    tune(store, 10)
    sql = "SELECT knob, value, failures, slowdown FROM v_knob_effects WHERE knob <> 'block_m' ORDER BY 1, 2"
    assert query(store, sql) == [
        ("block_n", "16", 0, 1),
        ("block_n", "32", 1, None),
        ("split_k", "1", 0, 1.5),
        ("split_k", "2", 1, 1),
        ("swap", "false", 1, 1),
        ("swap", "true", 0, 3),
    ]


def test_knob_effects_leave_out_finals_and_what_was_withdrawn(store):
    validate(store, tune(store, 100, second=2), "broken", replacement=SECOND)
    sql = "SELECT value, best_us, slowdown FROM v_knob_effects WHERE knob = 'split_k' ORDER BY 1"
    assert query(store, sql) == [("1", 200, 1), ("2", 300, 1.5)]


def test_the_manual_lists_every_view_with_exactly_its_columns(store):
    def named(text):
        return set(re.findall(r"`(\w+)`", text))

    groups = {name: named(text) for name, text in re.findall(r"^- \*(\w+)\*: (.+(?:\n  .+)*)", MANUAL, re.M)}
    listed = {
        view: named(text).union(*(groups[name] for name in re.findall(r"\*(\w+)\*", text)))
        for view, text in re.findall(r"^\| `(v_\w+)` \|.*\|(.*)\|$", MANUAL, re.M)
    }
    with store._database.reading() as connection:
        views = sa.inspect(connection).get_view_names()
        assert listed == {v: set(connection.exec_driver_sql(f"SELECT * FROM {v}").keys()) for v in views}


@pytest.mark.parametrize("sql", re.findall(r"```sql\n(.*?)```", MANUAL, re.S), ids=lambda sql: sql[3:20])
def test_the_manuals_queries_find_something(store, sql):
    one_in_each_state(store)
    assert query(store, sql)
