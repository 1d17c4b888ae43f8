"""`tiletune serve`"""

import contextlib
import gc
import signal
import socket
import sys
from typing import Annotated

import typer
import uvicorn

from tiletune.autotune.cli.options import Database, Timeout
from tiletune.autotune.cli.output import notice
from tiletune.autotune.cli.worker import Load
from tiletune.autotune.exchange.browsing import follow_export
from tiletune.autotune.runs.kernels import PermittedKernels
from tiletune.autotune.runs.local import LocalWorker
from tiletune.autotune.store.location import MissingStoreError, UnwritableStoreError, is_export
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.tokens import read_token
from tiletune.autotune.workers.pool import WorkerPool
from tiletune.service.guard import is_loopback

_LAST_REQUESTS_S = 3


def command(
    host: Annotated[str, typer.Option(help="Any address but loopback needs TILETUNE_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    load: Load = None,
    worker: Annotated[bool, typer.Option(help="Start a worker on this machine.")] = True,
    public_reads: Annotated[
        bool,
        typer.Option("--public-reads", help="Let anyone read, with no TILETUNE_TOKEN. Runs still need it."),
    ] = False,
    timeout: Timeout = None,
    db: Database = None,
) -> None:
    """Serve winners, runs and the dashboard. --db may also be an export, which is served read-only."""
    token = read_token()
    if token is None and not is_loopback(host):
        raise InputError(
            f"other machines could reach {host!r}: set TILETUNE_TOKEN, which requests will then need"
        )
    # uvicorn raises the signal again when it has stopped, and the default action would skip the clean-up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    export = db if db and is_export(db) else None
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port))
        store = stack.enter_context(follow_export(export, notice) if export else _open(db))
        read_only = bool(export) or store.read_only
        if load and not store.read_only:
            with WorkerPool() as pool:
                PermittedKernels(store, pool, load)
        local = None
        if worker and not read_only:
            local = stack.enter_context(LocalWorker(store.url, load or [], timeout, notice))
        from tiletune.service.app import create_app  # last, so that the worker starts meanwhile

        app = create_app(
            store,
            token=token,
            public_reads=public_reads,
            read_only=read_only,
            worker_fault=lambda: local.fault if local else None,
        )
        address = f"[{host}]" if ":" in host else host
        source = f"{export or store.name} (read-only)" if read_only else store.name
        notice(f"serving {source} at http://{address}:{listener.getsockname()[1]}")
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_LAST_REQUESTS_S)
        gc.freeze()  # or a large reply would have the collector walk every imported module, many times
        uvicorn.Server(config).run([listener])


def _open(db: str | None) -> Store:
    try:
        return Store.open(db)
    except UnwritableStoreError as error:
        try:
            store = Store.open(db, read_only=True)
        except MissingStoreError:
            raise error from None
        notice(f"{error}. No runs are taken until the service is started again")
        return store


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        raise InputError(f"cannot listen on {host} port {port}: {error}; see --host and --port") from None
    # asyncio sets this only on sockets that it made. Without it, each reply waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
