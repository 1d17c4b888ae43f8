"""Who is alive. A process holds a lease by renewing it, so one that is killed needs nobody to clean up."""

import contextlib
import os
import socket
import threading
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import rows
from tiletune.autotune.store import tables as t
from tiletune.autotune.store.database import Database
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.runs import WorkerRecord

LEASE_S = 8.0
RENEW_S = 2.0
_UNIX_TIME = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
    "postgresql": "date_part('epoch', clock_timestamp())",
}


def process_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def clock(connection: sa.Connection) -> sa.ColumnElement[float]:
    """The database's time, since the machines that share it need not agree on theirs."""
    return sa.literal_column(_UNIX_TIME[connection.dialect.name], sa.Double())


def announce(connection: sa.Connection, worker: WorkerRecord) -> None:
    values = {**asdict(worker), "lease_until": clock(connection) + LEASE_S}
    save = rows.upsert(connection, t.workers).values(values)
    connection.execute(save.on_conflict_do_update(index_elements=["name"], set_=values))


def retire(connection: sa.Connection, name: str) -> None:
    """Forgets this worker, and those that died without a word."""
    gone = (t.workers.c.name == name) | (t.workers.c.lease_until < clock(connection))
    connection.execute(t.workers.delete().where(gone))


def live_workers(connection: sa.Connection) -> list[WorkerRecord]:
    query = sa.select(*t.workers.c["name", "devices", "triton", "kernels"]).order_by(t.workers.c.name)
    return [
        WorkerRecord(*row)
        for row in connection.execute(query.where(t.workers.c.lease_until >= clock(connection)))
    ]


def first_lease(connection: sa.Connection) -> dict[str, Any]:
    """The columns that make a run this process's."""
    return {"worker": process_name(), "lease_until": clock(connection) + LEASE_S}


def begin_own_run(database: Database, connection: sa.Connection, row: Mapping[str, Any]) -> int:
    """Adds a command's own run, and renews its lease until it ends or the database is closed."""
    add = t.runs.insert().values(**row, **first_lease(connection), kernel=row["request"].get("kernel"))
    run_id = connection.execute(add.returning(t.runs.c.id)).scalar_one()
    _keep_leased(database, run_id)
    return run_id


def _keep_leased(database: Database, run_id: int) -> None:
    ended = threading.Event()
    sa.event.listen(database.engine, "engine_disposed", lambda engine: ended.set())
    running = t.runs.update().filter_by(id=run_id, state="running")

    def renew() -> None:
        while not ended.wait(RENEW_S):
            # The command meets the same failure at its next write, and reports it.
            with contextlib.suppress(StoreError), database.writing() as connection:
                if not connection.execute(running.values(lease_until=clock(connection) + LEASE_S)).rowcount:
                    ended.set()

    threading.Thread(target=renew, name=f"lease of run {run_id}", daemon=True).start()
