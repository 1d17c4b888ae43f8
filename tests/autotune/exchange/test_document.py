"""The export file: what it holds, and what is refused."""

import json

import pytest

from support.made_up import NEW, SCHEMA, failed, passed, study
from support.winners import exported
from tiletune.autotune.exchange.document import checksum, from_document, study_text, to_text
from tiletune.autotune.exchange.entries import StudyEntry
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.exchange.winners_file import load_winners
from tiletune.autotune.values.errors import InputError


def text(store, **options):
    return "".join(to_text(store.snapshot(**options)))


def test_the_winners_file_gives_the_shapes_that_the_store_gives(tuned):
    kernels, devices, shapes = load_winners(json.loads(json.dumps(exported(tuned))))
    assert shapes == tuned.evidence()
    assert devices == tuned.devices()
    assert kernels["scale"].schema.to_json() == SCHEMA.to_json()


def test_only_the_evidence_travels_unless_all_is_asked_for(tuned):
    assert (text(tuned).count('"uid"'), text(tuned, everything=True).count('"uid"')) == (7, 9)
    assert json.loads(text(tuned)) == exported(tuned)
    assert from_document(json.loads(text(tuned, everything=True))) == tuned.snapshot(everything=True)


def test_a_study_is_written_as_the_model_that_reads_it_would_write_it(tuned):
    for record in tuned.snapshot(everything=True).studies:
        written = json.loads(study_text(record))
        content = StudyEntry.model_validate(written).model_dump(mode="json")
        assert json.dumps(written) == json.dumps({"checksum": checksum(content), **content})


def test_a_filter_leaves_out_other_kernels_and_devices(tuned):
    tuned.record(study(kernel="other"), [passed(64)])
    assert [entry["kernel"] for entry in exported(tuned, "other")["studies"]] == ["other"]
    assert exported(tuned, device="Other GPU")["studies"] == []


def test_a_kernels_place_on_this_machine_neither_leaves_nor_arrives(tuned):
    document = exported(tuned)
    assert "my.py" not in json.dumps(document)
    kernel = document["kernels"][0] | {"target": "theirs.py:scale"}
    document["kernels"] = [kernel | {"checksum": checksum(kernel)}]
    assert load_winners(document).kernels["scale"].schema.target == ""


def test_the_text_does_not_depend_on_the_order_of_storing(source, store):
    rounds = [(study(n), [passed(64), failed(128)]) for n in (5, 30, 200)]
    for each, order in ((source, rounds), (store, rounds[::-1])):
        for studied, trials in order:
            each.record(studied, trials)
    assert text(source, everything=True) == text(store, everything=True)


def test_a_new_winner_changes_only_its_own_lines(tuned):
    before = set(text(tuned).splitlines())
    tuned.record(study(2000, ms=(167, 183)), [passed(128)])
    assert len(set(text(tuned).splitlines()) - before) == 2


def test_a_file_that_another_tool_has_laid_out_again_is_still_read(tuned, tmp_path):
    relaid = json.dumps(exported(tuned), indent=4, sort_keys=True).replace(".0,\n", ",\n")
    (tmp_path / "a.json").write_text(relaid, encoding="utf-8-sig", newline="\r\n")
    assert read_export(tmp_path / "a.json") == tuned.snapshot()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[: len(text) // 2], "damaged.*line"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: "[]", "not an export"),
        (lambda text: "{}", "not a file that `tiletune export` wrote"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer release"),
        (lambda text: text.replace('"studies"', '"studys"'), "no list of studies"),
        (
            lambda text: text.replace('"block": 256', '"block": 257'),
            r"studies\[1\] does not match its checksum",
        ),
        (lambda text: text.replace('"latency_us": 9.0', '"latency_us": NaN'), r"studies\[1\].*latency_us"),
        (lambda text: text.replace('"block": 256', '"block": {}'), r"studies\[1\].*config"),
        (lambda text: text.replace('"final"', '"screen"'), "not a trial that passed the final check"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_with_the_place(tuned, tmp_path, damage, cause):
    (tmp_path / "a.json").write_text(damage("".join(to_text(tuned.snapshot()))))
    with pytest.raises(InputError, match=cause):
        read_export(tmp_path / "a.json")


def test_a_winner_is_not_served_beside_its_withdrawal(source):
    source.record(study(), [passed(64)])
    before = json.loads("".join(to_text(source.snapshot())))
    source.record(study(environment=NEW), [failed(64, "wrong")])
    before["studies"] += json.loads("".join(to_text(source.snapshot())))["studies"]
    assert [evidence.winners for evidence in load_winners(before).evidence] == [()]
