"""Trials as CSV that a spreadsheet shows and never runs."""

import csv
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TextIO

from tiletune.autotune.store.stored import StudyRecord
from tiletune.autotune.values.mappings import spell
from tiletune.autotune.values.records import Trial

_FIRST = ("kernel", "device", "name")
_LAST = (
    *("winner", "status", "phase", "latency_us", "spread", "error", "check", "detail", "simulated"),
    *("measured_at", "kernel_version", "triton", "torch", "runtime", "driver"),
)
# Where a cell may begin. A spreadsheet set to semicolons or tabs starts cells in the middle of ours.
_FORMULA = re.compile(r'(^|[;\t\r\n])(?=[ "]*[=+\-@])')


def write(rows: Sequence[tuple[StudyRecord, Trial]], file: TextIO) -> None:
    """A row for each trial, with a column for each field and each knob."""
    fields = dict.fromkeys(f"shape.{name}" for record, _ in rows for name in record.study.shape)
    knobs = dict.fromkeys(f"config.{name}" for _, trial in rows for name in trial.config)
    columns = [*_FIRST, *fields, *knobs, *_LAST]
    file.write("\ufeff")  # without it Excel does not read UTF-8
    writer = csv.writer(file)
    writer.writerow(map(_cell, columns))
    for record, trial in rows:
        values = _values(record, trial)
        writer.writerow(_cell(values.get(column)) for column in columns)


def _values(record: StudyRecord, trial: Trial) -> dict[str, Any]:
    study = record.study
    return {
        "kernel": study.kernel,
        "device": study.device.name,
        "name": record.workload.name,
        **{f"shape.{name}": value for name, value in study.shape.items()},
        **{f"config.{name}": value for name, value in trial.config.items()},
        **{name: getattr(trial, name) for name in _LAST if hasattr(trial, name)},
        "winner": trial == record.winner,
        "simulated": study.device.simulated,
        "measured_at": f"{trial.measured_at:%Y-%m-%dT%H:%M:%SZ}",
        "kernel_version": study.version,
        **asdict(study.environment),
    }


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        value = f"[{spell(value)}]"  # a bare 167,183 would be read as one number
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", value)
    return "" if value is None else spell(value)
