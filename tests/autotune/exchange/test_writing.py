"""CSV, T4, and what an export may overwrite."""

import csv
import importlib.util
import json
import re
from pathlib import Path

import jsonschema
import pytest

from support.made_up import failed, study
from tiletune.autotune.exchange.writing import Format, export
from tiletune.autotune.values.errors import InputError


def written(store, path, form, everything=False):
    export(store.snapshot(everything=everything), str(path), form, everything)
    return path.read_text(encoding="utf-8-sig")


def test_csv_has_a_row_for_each_winner_and_a_column_for_each_field_and_knob(tuned, tmp_path):
    rows = list(csv.DictReader(written(tuned, tmp_path / "a", Format.CSV).splitlines()))
    assert [(row["shape.n"], row["shape.ms"], row["config.block"], row["latency_us"]) for row in rows] == [
        ("1000", "", "128", "11.0"),
        ("1000", "", "256", "9.0"),
        ("2000", "[167,183]", "64", "10.0"),
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "a;=1", 'a;"=1', "a\n=1"])
def test_no_cell_of_a_csv_is_a_formula_whatever_it_is_split_on(source, tmp_path, text):
    source.record(study(kernel=text, tag=text, shift=-3), [failed(64, detail=text)])
    lines = written(source, tmp_path / "a", Format.CSV, everything=True).splitlines(keepends=True)
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(lines, delimiter=delimiter) for cell in row]
        assert [cell for cell in cells if re.match(r"\s*[=+\-@]", cell) and cell != "-3"] == []
    [row] = csv.DictReader(lines)
    assert (row["detail"].replace("'", ""), row["shape.shift"]) == (text, "-3")


def test_t4_names_each_kind_of_failure_and_gives_times_in_milliseconds(tuned, tmp_path):
    document = json.loads(written(tuned, tmp_path / "a", Format.T4, everything=True))
    results = document["results"][:5]
    assert document["schema_version"] == "1.0.0"
    assert [r["invalidity"] for r in results] == ["correctness", "compile", "runtime", "timeout", "correct"]
    assert [json.dumps(r["correctness"]) for r in results] == ["0", "0", "0", "0", "1"]
    assert [r["times"]["runtimes"] for r in results] == [[], [], [], [], [0.0125]]
    assert results[4]["configuration"] == {"block": 64, "num_warps": 4}
    assert results[4]["measurements"] == [{"name": "time", "value": 0.0125, "unit": "ms"}]


def test_t4_meets_the_schema_that_kernel_tuner_ships(tuned, tmp_path):
    if not (package := importlib.util.find_spec("kernel_tuner")):
        pytest.skip("needs `pip install --no-deps kernel_tuner`")
    schema = Path(package.origin).parent / "schema/T4/1.0.0/results-schema.json"
    validator = jsonschema.Draft202012Validator(json.loads(schema.read_bytes()))
    document = json.loads(written(tuned, tmp_path / "a", Format.T4, everything=True))
    validator.validate(document)
    document["results"][0]["invalidity"] = "wrong"
    assert not validator.is_valid(document)


@pytest.mark.parametrize("form", Format)
@pytest.mark.parametrize(
    "text", ['{"hidden_size": 64}', "kernel,device,name\ngemm,a,b\n", '{"schema_version": "1"}']
)
def test_a_file_of_another_kind_is_kept(tuned, tmp_path, form, text):
    (tmp_path / "a").write_text(text)
    with pytest.raises(InputError, match=f"is not a {form.upper()} export.*--force"):
        written(tuned, tmp_path / "a", form)
    assert (tmp_path / "a").read_text() == text


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tuned, tmp_path, monkeypatch):
    def run_out(rows, file):
        file.write("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "out").mkdir()
    old = written(tuned, tmp_path / "out/a", Format.T4)
    monkeypatch.setattr("tiletune.autotune.exchange.t4.write", run_out)
    with pytest.raises(InputError, match="No space left"):
        written(tuned, tmp_path / "out/a", Format.T4)
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == [old]
