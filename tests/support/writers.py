"""Processes that write to a store. Run as: writers.py crowd|forever|full DATABASE."""

import itertools
import multiprocessing
import resource
import sys

from support.made_up import NEW, OLD, SCHEMA, failed, passed, study
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.records import Workload

WRITERS = 64
SHARED_SHAPES = 4


def _write(source, number, start):
    start.wait()
    with Store.open(source, wait_s=300) as store:
        shared = study(number % SHARED_SHAPES, environment=(OLD, NEW)[number // SHARED_SHAPES % 2])
        store.save_kernel(SCHEMA, "v1")
        store.note_device(shared.device, shared.environment)
        store.open_study(shared, Workload(f"writer {number}"))
        # Every writer of a study sends this trial, as retried tasks would.
        store.record(shared, [passed(0, uid=f"{shared.shape['n']} {shared.environment.triton}")])
        store.record(shared, [passed(number + 1), failed(number, "wrong")])
        store.record(study(1000 + number), [passed(number)])


def crowd(source):
    """They all start at the same moment, on a database that does not exist yet."""
    import alembic.command  # noqa: F401  (once, before the forks)
    import psycopg  # noqa: F401
    import sqlalchemy.dialects.postgresql  # noqa: F401

    context = multiprocessing.get_context("fork")
    start = context.Barrier(WRITERS)
    processes = [context.Process(target=_write, args=(source, number, start)) for number in range(WRITERS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


def forever(source):
    """Prints each winner's uid once `record` has returned."""
    with Store.open(source) as store:
        for block in itertools.count():
            winner = passed(block)
            store.record(study(), [failed(-1, detail="long " * 2000), winner])
            print(winner.uid, flush=True)


def full(source):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    try:
        forever(source)
    except StoreError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
