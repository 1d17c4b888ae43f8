"""When an export may take the place of an earlier one."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.made_up import OTHER_GPU, failed, passed, study
from tiletune.autotune.cli.export import command
from tiletune.autotune.exchange.writing import Format
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError

every_format = pytest.mark.parametrize("form", Format)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "out"


def export(store, file, form=None, **options):
    command(str(file), db=store.name, form_name=form, **options)
    return file.read_bytes()


def takes_force(store, file, why, **options):
    old = file.read_bytes()
    with pytest.raises(InputError, match=f"{why}.*--force"):
        export(store, file, **options)
    assert file.read_bytes() == old
    assert export(store, file, force=True, **options) != old


@every_format
@pytest.mark.parametrize("everything", [False, True])
def test_exporting_again_after_more_tuning_needs_no_force(tuned, file, form, everything):
    seen = {export(tuned, file, form=form, everything=everything)}
    assert export(tuned, file, form=form, everything=everything) in seen
    for trial in (
        passed(256, 8.0),
        passed(256, 8.1, "validation"),
        failed(256, "wrong", "validation"),
        passed(64),
    ):
        tuned.record(study(), [trial])
        seen.add(export(tuned, file, form=form, everything=everything))
    assert len(seen) == 5


@every_format
@pytest.mark.parametrize(
    "narrow", [{"kernel": "scale"}, {"kernel": "scale", "fields": ["n=1000"]}, {"device": OTHER_GPU.name}]
)
def test_a_filtered_export_does_not_replace_a_fuller_one(tuned, file, form, narrow):
    tuned.record(study(kernel="other", device=OTHER_GPU), [passed(64)])
    full = export(tuned, file, form=form)
    takes_force(tuned, file, "the filter leaves out", form=form, **narrow)
    assert export(tuned, file, form=form) == full


@every_format
def test_winners_alone_do_not_replace_every_trial(tuned, file, form):
    export(tuned, file, form=form)
    export(tuned, file, form=form, everything=True)
    takes_force(tuned, file, "was written with --all", form=form)


@every_format
def test_another_databases_results_are_kept_until_they_are_imported(tuned, file, form, tmp_path):
    old = export(tuned, file, form=form)
    with Store.open(tmp_path / "other.db") as other:
        other.record(study(), [passed(64, 1.0)])
        takes_force(other, file, "the database lacks", form=form)
        file.write_bytes(old)
        other.merge(tuned.snapshot())
        assert export(other, file, form=form) != old


@every_format
def test_a_damaged_export_is_kept(tuned, file, form):
    file.write_bytes(export(tuned, file, form=form)[:-40])
    takes_force(tuned, file, "", form=form)


def test_so_is_a_spreadsheet_with_notes_added(tuned, file):
    head, first, *rest = export(tuned, file, form=Format.CSV).splitlines()
    file.write_bytes(b"\r\n".join([head + b",notes", first + b",ask about this one", *rest]))
    takes_force(tuned, file, "1 of its trials", form=Format.CSV)


def test_an_export_that_was_indented_and_sorted_is_still_one(tuned, file):
    old = export(tuned, file)
    file.write_text(json.dumps(json.loads(old), indent=2, sort_keys=True))
    assert export(tuned, file) == old


def test_a_released_export_that_serves_as_the_database_is_held_to_the_same_rule(file):
    for released in sorted((Path(__file__).parents[2] / "fixtures").glob("*/export.json")):
        file.write_bytes(released.read_bytes())
        command(str(file), db=str(file), everything=True)
        takes_force(SimpleNamespace(name=str(file)), file, "--all")
    assert file.exists()
