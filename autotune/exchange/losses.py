"""What an earlier export holds that a new one would take away."""

import csv
import json
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tiletune.autotune.exchange import spreadsheet, t4
from tiletune.autotune.exchange.loading import read_export, read_json
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.records import Phase, Study, Trial
from tiletune.autotune.values.stored import StoredTrial


class HeldTrial(NamedTuple):
    """`needs_all` is true of a trial that only `--all` would have written."""

    key: Hashable
    needs_all: bool


@dataclass(frozen=True)
class Reader:
    """`key` gives a stored trial the key that `held` finds for it in a file."""

    opening: re.Pattern[bytes]
    held: Callable[[Path], Iterable[HeldTrial]]
    key: Callable[[Study, Trial], Hashable]


def loss(
    reader: Reader, written: Iterable[tuple[Study, Trial]], selection: Iterable[StoredTrial], path: Path
) -> str | None:
    """A trial that is selected and not written again is no loss: it is a winner that a later one replaced."""
    try:
        dropped = dict(reader.held(path))
    except InputError as error:
        return f"may hold results that would be lost ({error})"
    except (ValueError, LookupError, TypeError, RecursionError, csv.Error):
        return "is damaged or was edited, and may hold results that would be lost"
    for study, trial in written:
        dropped.pop(reader.key(study, trial), None)
    count = len(dropped)
    if any(dropped.values()):
        return f"was written with --all, and this export lacks {count} of its trials"
    for stored in selection if dropped else ():
        dropped.pop(reader.key(stored.study, stored.trial), None)
        if not dropped:
            break
    if dropped:
        return f"has results that the filter leaves out or the database lacks ({len(dropped)} of its trials)"
    return None


def _held_in_json(path: Path) -> Iterator[HeldTrial]:
    for record in read_export(path).studies:
        # Where a call may have to fall back, a trial that was only screened is evidence like any other.
        is_settled = bool(record.winner) and not record.withdrawals and record.workload.call_signature is None
        for trial in record.trials:
            is_spare = is_settled and trial.ok and trial.phase == Phase.SCREEN
            yield HeldTrial(trial.uid, is_spare or bool(record.searches))


def _held_in_csv(path: Path) -> Iterator[HeldTrial]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        for cells in csv.DictReader(file):
            yield HeldTrial(_csv_key(cells), cells["winner"] != "true")


def _csv_key(cells: dict[str, str]) -> int:
    """Without the two cells that may change for a stored trial. A column that a user added is part of it."""
    return hash(frozenset((n, cell) for n, cell in cells.items() if cell and n not in ("name", "winner")))


def _held_in_t4(path: Path) -> Iterator[HeldTrial]:
    for result in read_json(path)["results"]:
        could_win = result["correctness"] and result["tiletune"]["phase"] != Phase.SCREEN
        yield HeldTrial(_t4_key(result), not could_win)


def _t4_key(result: object) -> int:
    return hash(json.dumps(result, sort_keys=True))


JSON = Reader(
    # A tool that sorts keys puts the devices first.
    re.compile(rb'\s*\{\s*"(format"\s*:\s*"tiletune"|devices"\s*:\s*\[\s*\{\s*"checksum")'),
    _held_in_json,
    lambda study, trial: trial.uid,
)
CSV = Reader(
    re.compile(rb"kernel,device,name,.*\bwinner,status,phase,latency_us,"),
    _held_in_csv,
    lambda study, trial: _csv_key(spreadsheet.cells(study, trial)),
)
T4 = Reader(
    re.compile(rb'\s*\{\s*"schema_version".*("tiletune"\s*:|"results": \[\s*\]\})', re.DOTALL),
    _held_in_t4,
    lambda study, trial: _t4_key(t4.result(study, trial)),
)
