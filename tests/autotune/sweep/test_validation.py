"""Validation catches what a change broke or slowed, and keeps what it did not."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import pytest
import sqlalchemy as sa

from support.made_up import study
from tiletune.autotune.store import tables
from tiletune.autotune.store.store import Store
from tiletune.autotune.values import evidence
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Device, Environment, Phase, Status, Trial, Winner
from tiletune.autotune.values.verdicts import change, tuned_figure, verdict_for

STORE = "tl.store(out + places, result,"


@pytest.fixture
def shape(device):
    """On a GPU, 256 MiB of traffic: long enough to be timed to a percent."""
    return f"n={1 << 25 if device.type == 'cuda' else 3000}"


@pytest.fixture
def winner(desk, shape):
    return desk.result("tune", desk.scale, shape)["best"]["config"]


def break_blocks(desk, condition):
    desk.edit(STORE, f"tl.store(out + places, result + (1.0 if {condition} else 0.0),")


def copy_winner(desk, **changes):
    """Stores the winner again, as if it had been measured on another device or under other software."""
    with Store.open(desk.db) as store:
        (tuned,) = store.evidence()[0].winners
        study = dataclasses.replace(tuned.study, **changes)
        store.open_study(study, tuned.workload)
        store.record(study, [dataclasses.replace(tuned.trial, uid="0" * 32)])
        store.note_device(study.device, study.environment)


def test_with_nothing_changed_the_verdict_is_same(desk, shape, winner):
    result = desk.result("validate")
    assert (result["kernel"], result["config"], result["verdict"]) == ("scale", winner, "same")
    assert (result["error"], result["replacement"]) == (0.0, None)
    assert "1 same" in desk.run("validate", "scale").stdout
    assert desk.json("best", "scale", shape)["config"] == winner


def test_a_winner_that_is_the_default_stays_level_with_it(desk, shape):
    default = desk.result("bench", desk.scale, shape)["default"]["config"]
    desk.result("tune", desk.scale, shape, *(f"--set={knob}={value}" for knob, value in default.items()))
    latency_us = desk.result("validate")["latency_us"]
    with Store.open(desk.db) as store:
        (winner,) = store.evidence()[0].winners
        assert store.baselines(winner.study)["default"].latency_us == latency_us


def test_a_broken_winner_is_withdrawn_at_once_and_the_next_best_is_served(desk, shape, winner):
    break_blocks(desk, f"BLOCK == {winner['block']}")
    result = desk.result("validate", status=1)
    assert result["verdict"] == "broken"
    assert result["detail"].startswith("wrong: output:")
    served = desk.json("best", "scale", shape)
    assert served["config"] == result["replacement"] != winner
    assert not served["stale"]
    assert desk.result("validate")["config"] == served["config"]


def test_read_only_gives_the_verdict_and_the_versions_and_changes_nothing(desk, shape, winner):
    before = desk.db.read_bytes()
    break_blocks(desk, f"BLOCK == {winner['block']}")
    printed = desk.run("validate", "--read-only", status=1).stdout
    report = desk.json("validate", "--read-only", status=1)
    (result,) = report["results"]
    old, new = (result[side]["kernel_version"] for side in ("versions_before", "versions_now"))
    assert f"scale, 1 winner: kernel version {old} → {new}" in printed and "would be served" in printed
    assert (report["run"], result["verdict"]) == (None, "broken")
    assert desk.db.read_bytes() == before
    assert "cannot go with" in desk.run("validate", "--read-only", "--retune", status=2).stderr


def test_where_everything_broke_nothing_is_served_and_the_next_validation_fails_too(desk, shape, winner):
    break_blocks(desk, "BLOCK > 0")
    assert "nothing is served in its place" in desk.run("validate", status=1).stdout
    desk.run("best", "scale", shape, status=1)
    assert desk.result("validate", status=1)["verdict"] == "broken"
    desk.edit(" + (1.0 if BLOCK > 0 else 0.0)", "")
    assert desk.result("validate")["verdict"] == "same"
    assert desk.json("best", "scale", shape)["config"] == winner


def test_a_shape_where_nothing_ever_passed_fails_until_the_kernel_is_edited(desk, shape):
    break_blocks(desk, "n == 77")
    desk.run("tune", desk.scale, shape)
    desk.run("tune", desk.scale, "n=77", status=1)
    report = desk.folder / "report.xml"
    printed = desk.run("validate", "--junit", report, status=1).stdout
    assert re.search("n=77 +broken +nothing passed: ", printed) and "1 same, 1 broken" in printed
    report_of_run = json.loads(desk.run("validate", "--json", status=1).stdout)
    same, broken = report_of_run["results"]
    assert (broken["verdict"], broken["config"], list(broken)) == ("broken", None, list(same))
    assert desk.json("runs", report_of_run["run"])["results"] == [same, broken]
    assert len(ElementTree.parse(report).findall(".//failure")) == 1
    desk.edit("n == 77", "n == 0")
    desk.run("validate")


def test_a_default_that_was_timed_only_as_a_baseline_is_stored_where_it_is_wrong(desk, shape):
    break_blocks(desk, "BLOCK == 512")
    desk.run("tune", desk.scale, shape, "--set", "block=2048")
    assert [t["config"]["block"] for t in desk.trials("scale") if t["status"] == "wrong"] == [512]


def test_a_default_that_an_edit_broke_is_stored_and_fails_a_validation_that_stores_nothing(desk, shape):
    desk.edit('nearest=["n"],', "")
    desk.run("tune", desk.scale, shape, "--set", "block=2048")
    break_blocks(desk, "BLOCK == 512")
    assert "the default, block=512" in desk.result("validate", "--read-only", status=1)["detail"]
    assert desk.result("validate")["config"]["block"] == 2048
    assert [t["config"]["block"] for t in desk.trials("scale") if t["status"] == "wrong"] == [512]
    desk.run("validate", "--read-only")


def test_a_benchmark_that_finds_the_winner_broken_says_so_and_replaces_it(desk, shape, winner):
    break_blocks(desk, f"BLOCK == {winner['block']}")
    printed = desk.run("bench", "--json", status=1)
    (result,) = json.loads(printed.stdout)["results"]
    assert "the winner is broken and was withdrawn" in printed.stderr
    assert result["withdrawn"]
    assert desk.json("best", "scale", shape)["config"] == result["replacement"] != winner
    with Store.open(desk.db) as store, store._database.reading() as connection:
        assert connection.scalars(sa.select(tables.validations.c.verdict)).all() == ["broken"]


def test_a_benchmarks_short_limit_withdraws_nothing(desk, shape, winner):
    result = desk.result("bench", "--timeout", 0.001, status=1)
    assert (result["winner"]["status"], result["withdrawn"]) == ("timeout", False)
    assert desk.json("best", "scale", shape)["config"] == winner


def test_retune_searches_again_and_may_find_what_was_never_tried(desk, shape):
    desk.run("tune", desk.scale, shape, "--set", "block=512")
    break_blocks(desk, "BLOCK != 2048")
    result = desk.result("validate", "--retune", status=1)
    assert (result["verdict"], result["replacement"]["block"]) == ("broken", 2048)
    assert desk.json("best", "scale", shape)["config"]["block"] == 2048
    assert desk.result("validate")["verdict"] == "same"


def test_a_winner_that_passes_under_a_new_version_stops_being_stale(desk, shape, winner):
    desk.edit("tl.load(x + places, places < n) * factor", "factor * tl.load(x + places, places < n)")
    with Store.open(desk.db) as store:
        edited = desk.pool.load(desk.scale)
        store.save_kernel(edited.schema, edited.version)
    assert desk.json("best", "scale", shape)["stale"]
    assert desk.result("validate")["verdict"] == "same"
    served = desk.json("best", "scale", shape)
    assert (served["config"], served["stale"]) == (winner, False)


def test_a_winner_keeps_a_gain_over_the_default_under_a_new_version(desk, shape):
    default = desk.result("bench", desk.scale, shape)["default"]["config"]
    desk.run("tune", desk.scale, shape, f"--set=block={2048 if default['block'] != 2048 else 512}")
    desk.edit("tl.load(x + places, places < n) * factor", "factor * tl.load(x + places, places < n)")
    desk.run("validate")
    with Store.open(desk.db) as store:
        validated, tuned = store.evidence()[0].winners
        assert store.baselines(validated.study)["default"] != store.baselines(tuned.study)["default"]
        assert [trial.config for trial in store.study_trials(validated.study)] == [tuned.trial.config]


def test_a_winner_that_passes_under_a_new_triton_stops_being_stale(desk, shape, winner):
    with Store.open(desk.db) as store:
        (tuned,) = store.evidence()[0].winners
    desk.db = desk.folder / "older.db"
    older = dataclasses.replace(tuned.study, environment=Environment("3.1.0", "2.5.0"))
    with Store.open(desk.db) as store:
        store.save_kernel(desk.pool.load(desk.scale).schema, older.version)
        store.note_device(older.device, older.environment)
        store.open_study(older, tuned.workload)
        store.record(older, [tuned.trial])
    asked = "best", "scale", shape, "--triton", desk.pool.environment.triton
    assert desk.json(*asked)["stale"]
    assert desk.result("validate")["verdict"] == "same"
    assert not desk.json(*asked)["stale"]


def test_a_winner_is_carried_over_once_to_a_kernel_that_gained_a_field_and_a_knob(desk, shape, winner):
    desk.edit("lambda device, n:", "lambda device, n, factor=2.0:")
    desk.edit("x.numel()}", 'x.numel(), "factor": factor}')
    desk.edit('"num_warps": [4]', '"num_warps": [4], "stages": [2, 3]')
    desk.edit("num_warps):", "num_warps, stages):")
    assert desk.result("validate")["verdict"] == "same"
    assert desk.json("best", "scale", shape)["config"] == winner | {"stages": 2}
    result = desk.result("validate")
    assert (result["shape"]["factor"], result["verdict"]) == (2.0, "same")


def test_a_kernel_whose_file_is_gone_is_skipped_until_its_new_place_is_named(desk, shape, winner):
    moved = desk.file.rename(desk.folder / "moved.py")
    desk.pool.interrupt()
    result = desk.result("validate", status=1)
    assert result["verdict"] == "skipped"
    assert "my.py: no such file" in result["detail"]
    assert desk.json("best", "scale", shape)["config"] == winner
    assert desk.result("validate", f"{moved}:scale")["verdict"] == "same"
    assert desk.result("validate")["verdict"] == "same"


def test_a_kernel_that_no_longer_imports_fails_although_another_passes(desk, winner):
    desk.run("tune", "fill_random", "n=64", "--budget", 1)
    desk.edit("import tiletune", "import tiletune, gone_in_an_upgrade")
    report = desk.folder / "report.xml"
    assert "--allow-skips" in desk.run("validate", "--junit", report, status=1).stderr
    assert "gone_in_an_upgrade" in ElementTree.parse(report).find("testcase/failure").get("message")
    desk.run("validate", "--allow-skips")
    desk.edit(", gone_in_an_upgrade", "")
    desk.run("validate")


def test_the_working_directorys_own_copy_is_checked_and_named(desk, winner, monkeypatch):
    branch = desk.folder / "branch"
    (branch / ".git").mkdir(parents=True)
    (branch / "my.py").write_text(desk.file.read_text().replace("* factor\n", "* factor + 1\n"))
    monkeypatch.chdir(branch)
    assert str(branch / "my.py") in desk.run("validate", status=1).stderr
    monkeypatch.chdir(desk.folder)
    result = desk.result("validate")
    assert (result["file"], result["config"], result["verdict"]) == (str(desk.file), winner, "same")


def test_a_limit_that_is_merely_short_withdraws_nothing(desk, shape, winner):
    assert desk.result("validate", "--timeout", 0.001)["verdict"] == "same"
    assert desk.json("best", "scale", shape)["config"] == winner


def test_a_real_hang_withdraws_the_winner(desk, shape, monkeypatch):
    monkeypatch.setattr(evidence, "USUAL_TIMEOUT_S", 1.0)
    hung = desk.result("tune", desk.scale, shape, "--timeout", 6)["best"]["config"]
    desk.edit("    out = torch", f"    while block == {hung['block']}:\n        pass\n    out = torch")
    result = desk.result("validate", "--timeout", 0.5, status=1)
    assert (result["verdict"], result["detail"]) == ("broken", "timeout: no result within 6 s")
    assert desk.json("best", "scale", shape)["config"] == result["replacement"] != hung


def test_a_reference_that_now_raises_withdraws_nothing(desk, shape, winner):
    desk.edit("factor: x * factor", "factor: x.no_such_method()")
    result = desk.result("validate", status=1)
    assert result["verdict"] == "skipped"
    assert "`reference` of scale failed" in result["detail"]
    assert desk.json("best", "scale", shape)["config"] == winner


def test_the_junit_file_has_a_case_for_each_winner_and_another_devices_is_skipped(desk, winner):
    copy_winner(desk, device=Device("Card <&> 9", "sm_99", 1))
    report = desk.folder / "report.xml"

    def outcomes(status):
        desk.run("validate", "--junit", report, status=status)
        suite = ElementTree.parse(report).getroot()
        return [suite.get(count) for count in ("tests", "failures", "skipped")], suite

    counts, suite = outcomes(0)
    assert counts == ["2", "0", "1"]
    assert "this machine has no Card <&> 9" in suite.find("testcase/skipped").get("message")
    break_blocks(desk, f"BLOCK == {winner['block']}")
    counts, suite = outcomes(1)
    assert counts == ["2", "1", "1"]
    assert "now served: block=" in suite.find("testcase/failure").get("message")


def test_a_winner_keeps_the_longer_limit_that_it_was_tuned_under(desk, shape):
    desk.run("tune", desk.scale, shape, "--timeout", 300)
    desk.run("validate")
    desk.run("validate", "--timeout", 100)
    with Store.open(desk.db) as store:
        assert [item.trial.timeout_s for item in store.trials().items[-2:]] == [300, 100]


def test_an_imported_kernel_is_validated_once_its_file_is_named(desk, winner):
    other = "--db", desk.folder / "other.db"
    with Store.open(desk.db) as ours, Store.open(other[1]) as theirs:
        theirs.merge(ours.snapshot())
    assert "Name an imported tunable as file.py:name" in desk.result("validate", *other, status=1)["detail"]
    assert desk.result("validate", desk.scale, *other)["verdict"] == "same"


def test_an_empty_database_is_a_negative_answer(desk):
    Store.open(desk.db).close()
    assert "run `tiletune tune`" in desk.run("validate", status=1).stderr
    assert desk.json("validate", status=1)["results"] == []


@pytest.mark.gpu
def test_a_kernel_made_15_percent_slower_is_slower_until_it_is_retuned(desk, winner):
    desk.edit("PASSES = 1.0", "PASSES = 1.15")
    for options in ((), (), ("--retune",)):
        result = desk.result("validate", *options, status=1)
        assert result["verdict"] == "slower"
        assert 1.07 < result["ratio"] < 1.25
    assert desk.result("validate")["verdict"] == "same"
    desk.edit("PASSES = 1.15", "PASSES = 1.001")
    assert desk.result("validate")["verdict"] == "faster"


def timed(latency_us, yardstick_us=None, phase=Phase.FINAL):
    return Trial(Config(block=1), Status.OK, phase, latency_us, yardstick_us=yardstick_us)


@pytest.mark.parametrize(
    ("latency_us", "yardstick_us", "verdict"),
    [
        (106, 50, "same"),
        (94, 50, "same"),
        (108, 50, "slower"),
        (92, 50, "faster"),
        (115, None, "slower"),
        (115, 57.5, "same"),  # the whole card is slower
        (85, 42.5, "same"),
        (130, 55, "slower"),  # which explains only a part
        (100, 40, "same"),  # a yardstick that moves alone accuses nobody
        (100, 60, "same"),
    ],
)
def test_the_verdict_allows_for_the_state_of_the_card(latency_us, yardstick_us, verdict):
    assert verdict_for(change(timed(100, 50), timed(latency_us, yardstick_us))) == verdict


def test_small_slowdowns_add_up_since_each_is_held_against_the_tuned_figure():
    history = [timed(90, phase=Phase.SCREEN), timed(100), timed(105, phase=Phase.VALIDATION)]
    before = tuned_figure(Winner(study(), history[-1]), [(study(), trial) for trial in history])
    assert verdict_for(change(before, timed(110))) == "slower"
