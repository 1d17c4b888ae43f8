"""`tiletune worker`"""

import os
import signal
import sys
import threading
import time
from typing import Annotated

import typer

from tiletune.autotune.cli.options import Database, Timeout
from tiletune.autotune.cli.output import notice
from tiletune.autotune.runs.worker import QueueWorker
from tiletune.autotune.store.store import Store
from tiletune.autotune.workers.pool import WorkerPool

Load = Annotated[
    list[str] | None,
    typer.Option(
        "--load", metavar="FILE_OR_MODULE", help="Let runs use the kernels that it declares. Repeatable."
    ),
]
_GRACE_S = 3.0


def command(
    load: Load = None,
    timeout: Timeout = None,
    db: Database = None,
    follow_stdin: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Take queued runs that this machine can run, until interrupted."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: threading.Thread(target=_end, args=[stop], daemon=True).start())
    if follow_stdin:
        threading.Thread(target=_end_with_stdin, args=[stop], daemon=True).start()
    with WorkerPool(timeout) as pool, Store.open(db) as store:
        QueueWorker(store, pool, load or [], stop, notice).work()


def _end_with_stdin(stop: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    _end(stop)


def _end(stop: threading.Event) -> None:
    """Gives the worker time to hand its run back. If it is stuck, the run's lease does the same later."""
    stop.set()
    time.sleep(_GRACE_S)
    os._exit(0)
