"""An export as a source of look-ups: a file, the package's own winners, or a service's answer."""

from collections import defaultdict
from typing import Any, NamedTuple

from tiletune.autotune.exchange.document import from_document
from tiletune.autotune.values.evidence import ShapeEvidence, StudyTrials, fold
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Device, Study
from tiletune.autotune.values.stored import StoredDevice, StoredKernel


class Winners(NamedTuple):
    """As `Store.kernels()`, `Store.devices()` and `Store.evidence()` give them."""

    kernels: dict[str, StoredKernel]
    devices: list[StoredDevice]
    evidence: list[ShapeEvidence]


def load_winners(document: Any) -> Winners:
    """Raises InputError where the document is damaged or newer."""
    snapshot = from_document(document)
    shapes: dict[tuple[str, Device, Shape], dict[Study, StudyTrials]] = defaultdict(dict)
    for record in snapshot.studies:
        study = record.study
        studies = shapes[study.kernel, study.device, study.shape]
        before = studies[study].trials if study in studies else ()  # two exports merged by git
        studies[study] = StudyTrials(study, (*before, *record.trials), record.workload)
    return Winners(snapshot.kernels, snapshot.devices, [fold(list(s.values())) for s in shapes.values()])
