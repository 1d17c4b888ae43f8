"""Trials as CSV that a spreadsheet shows and never runs."""

import csv
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TextIO

from tiletune.autotune.values.mappings import spell
from tiletune.autotune.values.records import Study, Trial
from tiletune.autotune.values.stored import StudyRecord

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
    columns = [_cell(heading) for heading in (*_FIRST, *fields, *knobs, *_LAST)]
    file.write("\ufeff")  # without it Excel does not read UTF-8
    writer = csv.writer(file)
    writer.writerow(columns)
    for record, trial in rows:
        row = cells(record.study, trial)
        row |= {"name": _cell(record.workload.name), "winner": _cell(trial == record.winner)}
        writer.writerow(row.get(column, "") for column in columns)


def cells(study: Study, trial: Trial) -> dict[str, str]:
    """By heading, the cells that never change for a trial."""
    values = {
        "kernel": study.kernel,
        "device": study.device.name,
        **{f"shape.{name}": value for name, value in study.shape.items()},
        **{f"config.{name}": value for name, value in trial.config.items()},
        **{name: getattr(trial, name) for name in _LAST if hasattr(trial, name)},
        "simulated": study.device.simulated,
        "measured_at": f"{trial.measured_at:%Y-%m-%dT%H:%M:%SZ}",
        "kernel_version": study.version,
        **asdict(study.environment),
    }
    return {_cell(heading): _cell(value) for heading, value in values.items()}


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        value = f"[{spell(value)}]"  # a bare 167,183 would be read as one number
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", value)
    return "" if value is None else spell(value)
