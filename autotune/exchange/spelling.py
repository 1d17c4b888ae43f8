"""A study's entry as JSON, in its two spellings at once. A service writes thousands for one reply.

With the `json` module, the checksum's spelling would take a second parsing and writing of each.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from json.encoder import encode_basestring_ascii as quoted
from operator import attrgetter, itemgetter
from typing import Any

from tiletune.autotune.exchange import entries
from tiletune.autotune.values.stored import Baseline, StudyRecord

_STUDY_KEYS, _BASELINE_KEYS = (
    tuple(entries.StudyEntry.model_fields),
    tuple(entries.BaselineEntry.model_fields),
)


@dataclass(slots=True)
class Spelling:
    """`plain` is what a file holds. `canonical` has sorted keys, no spaces, and every number as a float."""

    plain: str
    canonical: str


def spell_study(record: StudyRecord) -> Spelling:
    """With a line for each trial, and no checksum."""
    study, trials = record.study, list(map(_trial, record.trials))
    lines = ",\n".join([f"  {trial.plain}" for trial in trials])
    values = (
        study.kernel,
        study.version,
        study.shape,
        _device(study.device),
        _environment(study.environment),
        _workload(record.workload),
        record.winner.uid if record.winner else None,
        [trial.uid for trial in record.withdrawals],
        {name: _baseline(each) for name, each in sorted(record.baselines.items())},
        record.searches,
        Spelling(f"[\n{lines}\n]", f"[{','.join([trial.canonical for trial in trials])}]"),
    )
    return _object(_STUDY_KEYS, values)


def _baseline(each: Baseline) -> Spelling:
    timing = each.timing
    return _object(_BASELINE_KEYS, (timing.latency_us, timing.spread, timing.timer, each.measured_at))


def _as_entry(kind: type[entries.ExportEntry]) -> Callable[[Any], Spelling]:
    """For a value whose attributes have the names of the entry's keys."""
    keys = tuple(kind.model_fields)
    values = attrgetter(*keys)
    return lambda value: _object(keys, values(value))


_trial, _workload = _as_entry(entries.TrialEntry), _as_entry(entries.WorkloadEntry)
_device = functools.lru_cache(256)(_as_entry(entries.ModelEntry))
_environment = functools.lru_cache(256)(_as_entry(entries.EnvironmentEntry))


def _object(keys: tuple[str, ...], values: Iterable[Any]) -> Spelling:
    plain_form, canonical_form, sort = _forms(keys)
    plain, canonical = _each(values)
    return Spelling(plain_form % tuple(plain), canonical_form % sort(canonical))


@functools.lru_cache(256)
def _forms(keys: tuple[str, ...]) -> tuple[str, str, Callable[[list[str]], Any]]:
    """An object's two spellings with `%s` for each value, and what puts the values in the second's order."""
    names = [quoted(key).replace("%", "%%") for key in keys]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    plain, canonical = ", ".join(f"{name}: %s" for name in names), ",".join(f"{names[i]}:%s" for i in order)
    return f"{{{plain}}}", f"{{{canonical}}}", itemgetter(*order) if order else tuple


def _each(values: Iterable[Any]) -> tuple[list[str], list[str]]:
    """The plain and the canonical spellings. The commonest types come first."""
    plains, canonicals = [], []
    for value in values:
        kind = type(value)
        if kind is float and math.isfinite(value):
            plain = canonical = repr(value)
        elif isinstance(value, str):
            plain = canonical = quoted(value)
        elif value is None:
            plain = canonical = "null"
        elif kind is int and abs(value) < 2**53:
            plain = repr(value)
            canonical = f"{plain}.0"
        elif kind is bool:
            plain = canonical = "true" if value else "false"
        elif kind is datetime:
            plain = canonical = f'"{value.isoformat().replace("+00:00", "Z")}"'
        else:
            spelling = value if kind is Spelling else _other(value)
            plain, canonical = spelling.plain, spelling.canonical
        plains.append(plain)
        canonicals.append(canonical)
    return plains, canonicals


def _other(value: Any) -> Spelling:
    if isinstance(value, dict):
        return _object(tuple(value), value.values())
    if isinstance(value, list | tuple):
        plain, canonical = _each(value)
        return Spelling(f"[{', '.join(plain)}]", f"[{','.join(canonical)}]")
    number = json.dumps(value)
    return Spelling(number, json.dumps(float(number)))
