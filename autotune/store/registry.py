"""Kernels, devices and environments. A function that returns a bool says whether it changed anything."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.records import Device, Environment, Limits
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.stored import StoredDevice, StoredKernel


def find_or_add(
    connection: sa.Connection, table: sa.Table, key: Mapping[str, Any], **rest: Any
) -> tuple[int, bool]:
    """The id of the row with this unique key, and whether it is new. Safe against another writer's adding."""
    find = sa.select(table.c.id).filter_by(**key)
    if found := connection.scalar(find):
        return found, False
    add = rows.upsert(connection, table).values(**key, **rest).on_conflict_do_nothing()
    if added := connection.scalar(add.returning(table.c.id)):
        return added, True
    return connection.execute(find).scalar_one(), False


def environment_id(connection: sa.Connection, environment: Environment) -> int:
    return find_or_add(connection, t.environments, asdict(environment))[0]


def save_kernel(connection: sa.Connection, kernel: StoredKernel) -> bool:
    name = kernel.schema.name
    known = kernels(connection, name).get(name)
    kernel = kernel.after(known) if known else kernel
    if known and _document(kernel) == _document(known) and kernel.schema.target == known.schema.target:
        return False
    schema = builtin_schemas().get(name, kernel.schema)
    values = {
        "version": kernel.version,
        "schema": _document(kernel),
        "target": kernel.schema.target,
        "nearest_space": json.dumps(dict(schema.space)) if schema.nearest else None,
    }
    save = rows.upsert(connection, t.kernels).values(name=name, **values)
    connection.execute(save.on_conflict_do_update(index_elements=["name"], set_=values))
    return True


def kernels(connection: sa.Connection, name: str | None = None) -> dict[str, StoredKernel]:
    query = sa.select(*t.kernels.c["name", "version", "schema", "target"])
    found = connection.execute(query if name is None else query.filter_by(name=name))
    return {row.name: _kernel(row) for row in sorted(found, key=lambda row: row.name)}


def _document(kernel: StoredKernel) -> str:
    earlier = [{**s.to_json(), "version": v, "target": s.target} for v, s in kernel.earlier.items()]
    return json.dumps({**kernel.schema.to_json(), "version": kernel.version, "earlier": earlier})


def _kernel(row: sa.Row) -> StoredKernel:
    data = json.loads(row.schema)
    earlier = {each["version"]: Schema.from_json(each, each["target"]) for each in data.get("earlier", ())}
    return StoredKernel(Schema.from_json(data, row.target), row.version, earlier)


def note_device(connection: sa.Connection, device: Device, environment: Environment) -> bool:
    seen = environment_id(connection, environment)
    device_id, added = find_or_add(connection, t.devices, asdict(device), environment_id=seen)
    outdated = t.devices.update().where(t.devices.c.id == device_id, t.devices.c.environment_id != seen)
    return added or connection.execute(outdated.values(environment_id=seen)).rowcount > 0


def record_limits(connection: sa.Connection, device: Device, limits: Limits) -> None:
    if not connection.execute(t.devices.update().filter_by(**asdict(device)), asdict(limits)).rowcount:
        raise StoreError(f"the device {device.name} must be noted before its limits are")


def devices(connection: sa.Connection) -> list[StoredDevice]:
    found = connection.execute(sa.select(t.devices, *rows.ENVIRONMENT).join(t.environments))
    return [
        StoredDevice(rows.device(row), rows.environment(row), _limits(row))
        for row in sorted(found, key=lambda row: (row.name, row.arch, row.multiprocessors))
    ]


def _limits(row: sa.Row) -> Limits | None:
    figures = (row.bytes_per_s, row.flops_per_s, row.launch_us)
    return None if None in figures else Limits(*figures)
