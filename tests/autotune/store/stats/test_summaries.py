import pytest

from support.results import BEST, MATMUL, SECOND, UPGRADED, begin, key, one_in_each_state, tune, validate
from support.winners import A100, H100, TODAY
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.stats import summaries
from tiletune.autotune.values.records import Timing, Validation, Verdict


def shapes(of, **filters):
    return {row.shape_key: row for row in summaries.select(of.groups(), **filters)}


def test_a_summary_counts_states_and_takes_geometric_means(store):
    tune(store, 10, gain=2), tune(store, 20, gain=8), tune(store, 10, gain=100, device=A100)
    begin(store, MATMUL, {"m": 30})
    (group,) = store.stats.summaries().groups("matmul", H100.name)
    assert (group.summary.shapes, group.summary.tuned, group.summary.untuned) == (3, 2, 1)
    assert group.summary.gain_over_default == pytest.approx(4)
    assert group.summary.gain_over_torch == pytest.approx(2)


def test_each_shape_shows_its_state_and_the_winner_that_a_look_up_gives(store):
    studies = one_in_each_state(store)
    rows, lookup = shapes(store.stats.summaries()), WinnerLookup(store)
    for state, study in studies.items():
        row = rows[key(study)]
        assert row.state == ("current" if state == "simulated" else state)
        assert row.simulated is (state == "simulated")
        if state != "untuned":
            answer = lookup.find("matmul", study.shape, study.device.name).answer
            assert (row.config, row.stale, row.measured_at) == (
                answer.config,
                answer.stale,
                answer.winner.trial.measured_at,
            )
    assert rows[key(studies["broken"])].config == SECOND


def test_a_board_follows_every_kind_of_change(store):
    following = store.stats.summaries()
    study = begin(store, MATMUL, {"m": 10})

    def row():
        assert shapes(following) == shapes(store.stats.summaries())
        return shapes(following)[key(study)]

    assert row().state == "untuned"
    tune(store, 10)
    assert (row().state, row().config) == ("current", BEST)
    store.record_baselines(study, {"default": Timing(70.0)})
    assert row().gain_over_default == 7
    store.note_device(H100, UPGRADED)
    assert row().state == "stale"
    store.note_device(H100, TODAY)
    assert row().state == "current"
    store.record_validation(Validation(store.winner(study), Verdict.SLOWER, "", study), None)
    assert row().state == "slower"
    store.record_validation(Validation(store.winner(study), Verdict.SKIPPED), None)
    assert row().state == "slower"
    store.save_kernel(MATMUL, "v2")
    assert row().state == "stale"
    store.save_kernel(MATMUL, "v1")
    assert row().state == "slower"
    validate(store, study, "broken")
    assert (row().state, row().config) == ("broken", None)
    tune(store, 10)
    assert row().state == "current"


def test_a_winner_that_could_not_be_run_is_unchecked_until_one_is(store):
    study, following = tune(store, 10), store.stats.summaries()

    def after_skip(excused):
        store.record_validation(Validation(store.winner(study), Verdict.SKIPPED, excused=excused), None)
        return shapes(following)[key(study)].state

    assert [after_skip(excused) for excused in (True, False, True)] == ["current", "unchecked", "unchecked"]
    assert (following.groups()[0].summary.unchecked, shapes(following)[key(study)].config) == (1, BEST)
    validate(store, study, "same")
    assert shapes(following)[key(study)].state == "current"


def test_going_back_to_an_older_environment_shows_its_winner_again(store):
    study = tune(store, 10)
    validate(store, study, "slower", environment=UPGRADED)
    assert shapes(store.stats.summaries())[key(study)].latency_us == 12.5
    store.note_device(H100, TODAY)
    assert shapes(store.stats.summaries())[key(study)].latency_us == 10


def test_shapes_without_the_figure_come_last_in_either_order(store):
    begin(store, MATMUL, {"m": 5}), tune(store, 20), tune(store, 10)
    rows = summaries.select(store.stats.summaries().groups())
    assert [row.shape["m"] for row in summaries.ordered(rows, "latency")] == [10, 20, 5]
    assert [row.shape["m"] for row in summaries.ordered(rows, "-latency")] == [20, 10, 5]


def test_an_even_sample_keeps_both_ends():
    assert summaries.evenly(range(101), 5) == [0, 25, 50, 75, 100]
    assert summaries.evenly(range(3), 5) == [0, 1, 2]
