"""What an upgrade or an edit changed, from the records alone."""

import json
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from support.cli import tiletune, tiletune_json
from support.made_up import GPU, NEW, OLD, OTHER_GPU, SCHEMA, failed, passed, study
from support.winners import SIMULATOR
from tiletune.autotune.exchange.diff import diff_setups, diff_snapshots
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field
from tiletune.service.app import create_app
from tiletune.service.models.diff import Diff

VERDICTS = {
    1: "broken",
    2: "broken",
    3: "slower",
    4: "faster",
    5: "same",
    6: "unchecked",
    7: "mended",
    8: "new",
}


def tune(store):
    store.save_kernel(SCHEMA, "v1")
    for n in range(1, 7):
        store.record(study(n), [passed(128, 12.0, "screen"), passed(64, 10.0, yardstick_us=50.0)])
    store.record(study(7), [failed(64)])


def upgrade(store, **setup):
    def record(n, *trials):
        store.record(study(n, **(setup or {"environment": NEW})), trials)

    record(1, failed(64, "wrong", "validation", "row 3 is off\nin detail"), passed(128, 12.0, "validation"))
    record(2, failed(64, "unfit", "validation"))
    record(3, passed(64, 12.5, "validation"))
    record(4, passed(128, 8.0))
    record(5, passed(64, 12.0, "validation", yardstick_us=60.0))
    record(7, passed(128))
    record(8, passed(64))


def verdicts(diff):
    return {each.study.shape["n"]: each.outcome for each in diff.changes}


def test_by_default_the_last_two_environments_are_compared_gravest_first(store):
    store.record(study(3, environment=replace(OLD, triton="3.5.0")), [passed(64, 99.0)])
    tune(store)
    upgrade(store)
    diff = diff_setups(store)
    assert verdicts(diff) == VERDICTS
    assert [(each.study.shape["n"], each.ratio) for each in diff.changes[2:4]] == [(3, 1.25), (4, 0.8)]
    assert diff.changes[0].detail.endswith("is wrong: row 3 is off; the winner is now block=128 num_warps=4")
    [comparison] = diff.to_json()["comparisons"]
    assert (comparison["differs"], comparison["shapes"]) == (["triton", "torch", "runtime", "driver"], 6)


@pytest.mark.parametrize(
    ("setup", "old", "new"),
    [
        ({"environment": NEW}, "3.6", "Triton = 3.8.0, driver=580"),
        ({"environment": NEW}, "torch=2.11", "cuda=13"),
        ({"version": "v2abc"}, "v1", "version=v2a"),
    ],
)
def test_sides_are_named_by_any_of_their_versions(store, setup, old, new):
    tune(store)
    upgrade(store, **setup)
    assert verdicts(diff_setups(store, old, new)) == VERDICTS
    assert verdicts(diff_setups(store, new, old))[3] == "faster"
    later, earlier = (use.setup.selector for use in store.setups())
    assert verdicts(diff_setups(store, earlier, later)) == VERDICTS


def test_like_is_compared_with_like_and_never_across_devices(store):
    store.record(study(1), [passed(64, 10.0)])
    store.record(study(1, version="v2"), [passed(64, 5.0)])
    store.record(study(1, device=OTHER_GPU), [passed(64, 2.0)])
    store.record(study(1, environment=NEW), [passed(64, 10.0)])
    [change] = diff_setups(store, "3.6", "3.8").changes
    assert (change.study.device, change.outcome, change.old.study.version) == (GPU, "same", "v1")


def test_the_interpreter_and_an_unfinished_search_say_nothing_of_speed(store):
    for environment, latency_us in ((OLD, 1.0), (NEW, 9.0)):
        store.record(study(1, device=SIMULATOR, environment=environment), [passed(64, latency_us)])
    store.record(study(2), [passed(64)])
    store.record(study(2, environment=NEW), [passed(64, 99.0, "screen"), failed(256, "unfit")])
    assert verdicts(diff_setups(store)) == {1: "same", 2: "unchecked"}


def test_a_shape_from_before_a_field_was_added_is_still_compared(store):
    store.record(study(1), [passed(64, 10.0)])
    store.save_kernel(replace(SCHEMA, fields=(*SCHEMA.fields, Field("rows", default=1))), "v2")
    store.record(study(1, version="v2", rows=1), [passed(64, 20.0)])
    assert verdicts(diff_setups(store)) == {1: "slower"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("3.6", None, "name both"),
        ("3.6", "3.9", "nothing was measured under '3.9'.*Triton 3.8.0"),
        ("tritn=3.6", "3.8", "did you mean 'triton'"),
        ("3.6", "torch=2.11", "the same versions"),
    ],
)
def test_a_slip_is_named(store, old, new, cause):
    tune(store)
    upgrade(store)
    with pytest.raises(InputError, match=cause):
        diff_setups(store, old, new)


def test_two_exports_show_a_withdrawal_under_unchanged_versions(store):
    tune(store)
    before = store.snapshot()
    store.record(study(1), [failed(64, "wrong", "validation")])
    found = verdicts(diff_snapshots(before, store.snapshot()))
    assert found == {1: "broken"} | dict.fromkeys(range(2, 8), "same")


def test_the_command_and_the_route_agree(tmp_path):
    db, old, new = tmp_path / "a.db", tmp_path / "old.json", tmp_path / "new.json"
    with Store.open(db) as store:
        tune(store)
        tiletune("export", old, "--db", db)
        assert "No shape has a result on both sides" in tiletune("diff", "--db", db, status=1).stderr
        upgrade(store)
        served = TestClient(create_app(store), "http://localhost").get("/v1/diff?kernel=scale&old=").json()
    assert Diff(**served).counts["broken"] == 2
    assert (
        json.loads(Diff(**served).model_dump_json()) == served == tiletune_json("diff", "--db", db, status=1)
    )
    text = tiletune("diff", old, db, status=1).stdout
    assert "scale on Test GPU: Triton 3.6.0 → 3.8.0, torch 2.11.0 → 2.14.0" in text
    assert "+25.0%" in text and "2 broken, 1 slower, 1 faster, 1 mended, 2 same, 1 new" in text
    assert tiletune("diff", old, old).stdout.endswith("7 same\n")
    assert "cannot read" in tiletune("diff", old, new, status=2).stderr
