"""An export as a source of look-ups: a file, the package's own winners, or a service's answer."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from tiletune.autotune.exchange.document import from_document, read_file
from tiletune.autotune.store.stored import Snapshot, Standing, StoredDevice, StoredKernel, StudyRecord
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device, Winner


class Winners(NamedTuple):
    """As `Store.kernels()`, `Store.devices()` and `Store.standings().items` give them."""

    kernels: dict[str, StoredKernel]
    devices: list[StoredDevice]
    standings: list[Standing]


def load_winners(document: Any) -> Winners:
    """Raises InputError where the document is damaged or newer."""
    return _winners(from_document(document))


def read_winners(path: str | Path) -> Winners:
    """From a file. `store.location.is_export` tells one from a database."""
    return _winners(read_file(path))


def _winners(snapshot: Snapshot) -> Winners:
    shapes: dict[tuple[str, Device, Shape], list[StudyRecord]] = defaultdict(list)
    for record in snapshot.studies:
        if record.winner or record.withdrawals:
            shapes[record.study.kernel, record.study.device, record.study.shape].append(record)
    return Winners(snapshot.kernels, snapshot.devices, [_standing(records) for records in shapes.values()])


def _standing(records: list[StudyRecord]) -> Standing:
    withdrawn = frozenset(trial.config for record in records for trial in record.withdrawals)
    # Two exports merged by git can hold both a winner and its withdrawal.
    winners = [
        Winner(r.study, r.winner, r.workload)
        for r in records
        if r.winner and r.winner.config not in withdrawn
    ]
    winners.sort(key=lambda winner: winner.trial.measured_at, reverse=True)
    study = records[0].study
    return Standing(study.kernel, study.device, study.shape, tuple(winners), withdrawn)
