"""Between rows and values."""

import functools
import itertools
import json
import sys
from collections import namedtuple
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import tables as t
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Phase, Status, Study, Trial, Workload

STUDIES = (
    t.studies.join(t.shapes)
    .join(t.devices)
    .join(t.environments, t.studies.c.environment_id == t.environments.c.id)
)
DEVICE = t.devices.c["name", "arch", "multiprocessors"]
ENVIRONMENT = t.environments.c["triton", "torch", "runtime", "driver"]
STUDY = (t.shapes.c.kernel, t.studies.c.version, t.shapes.c.shape, *DEVICE, *ENVIRONMENT)
WORKLOAD = (t.studies.c.name.label("shape_name"), *t.studies.c["flops", "bytes", "call_signature"])
TRIAL = tuple(c for c in t.trials.c if c.name not in ("id", "study_id", "kernel", "run_id"))
_ROWS_A_FETCH = 1000
_PLAIN = [column.name for column in TRIAL if column.name != "checked_by"]

# Many rows share these, and an index of ten thousand winners holds each only once.
_device = functools.lru_cache(256)(Device)
_environment = functools.lru_cache(256)(Environment)
_status, _phase = functools.cache(Status), functools.cache(Phase)


@functools.lru_cache(4096)
def config(text: str) -> Config:
    return Config.from_json(text)


@functools.lru_cache(256)
def shape(text: str) -> Shape:
    fields = json.loads(text)
    return Shape(zip(map(sys.intern, fields), fields.values(), strict=True))


@functools.lru_cache(1024)
def _shared(text: Any) -> Any:
    return text


def many(connection: sa.Connection, query: sa.Select) -> Iterator[Any]:
    """The rows as named tuples, whose columns are read twenty times as fast as a Row's."""
    result = connection.execute(query)
    in_batches = itertools.chain.from_iterable(result.partitions(_ROWS_A_FETCH))
    return map(_row_type(tuple(result.keys()))._make, in_batches)


@functools.cache
def _row_type(columns: tuple[str, ...]) -> Any:
    return namedtuple("NamedRow", columns)  # type: ignore[misc]


def device(row: sa.Row) -> Device:
    return _device(row.name, row.arch, row.multiprocessors)


def environment(row: sa.Row) -> Environment:
    return _environment(row.triton, row.torch, row.runtime, row.driver)


def study(row: sa.Row) -> Study:
    """From a row with the columns `STUDY`, selected from `STUDIES`."""
    kernel, version = sys.intern(row.kernel), sys.intern(row.version)
    return Study(kernel, version, shape(row.shape), device(row), environment(row))


def workload(row: sa.Row) -> Workload:
    return Workload(row.shape_name, row.flops, row.bytes, row.call_signature)


def trial(row: sa.Row) -> Trial:
    """From a row with the columns `TRIAL`."""
    return Trial(
        config=config(row.config),
        status=_status(row.status),
        phase=_phase(row.phase),
        latency_us=row.latency_us,
        spread=row.spread,
        error=row.error,
        detail=_shared(row.detail),
        check=_shared(row.checked_by),
        timer=_shared(row.timer),
        yardstick_us=row.yardstick_us,
        clock_mhz=row.clock_mhz,
        throttle=row.throttle,
        timeout_s=row.timeout_s,
        measured_at=row.measured_at,
        uid=row.uid,
    )


def from_trial(value: Trial) -> dict[str, Any]:
    plain = {name: getattr(value, name) for name in _PLAIN}
    return plain | {"config": value.config.to_json(), "checked_by": value.check}


def among(column: sa.ColumnElement[int], ids: Sequence[int]) -> sa.ColumnElement[bool]:
    """`column IN ids`, written into the statement: there may be more ids than a driver takes parameters."""
    return column.in_(sa.bindparam(None, list(ids), sa.BigInteger(), expanding=True, literal_execute=True))


def within(kernel: str | None, device: str | None) -> list[sa.ColumnElement[bool]]:
    """Conditions on the shapes table, in the form of its index. None is any kernel, or any device's name."""
    models = t.devices.alias()
    named = t.shapes.c.device_id.in_(sa.select(models.c.id).where(models.c.name == device))
    return [*([] if kernel is None else [t.shapes.c.kernel == kernel]), *([] if device is None else [named])]


def upsert(connection: sa.Connection, table: sa.Table) -> Any:
    """An INSERT with `on_conflict_do_nothing` and `on_conflict_do_update`, in the connection's dialect."""
    return getattr(sa.dialects, connection.dialect.name).insert(table)
