"""How many trials a second the store takes, beside bare INSERTs of the same rows in the same run.

    python benchmarks/write_rate.py                  # SQLite
    .ci/postgres python benchmarks/write_rate.py     # SQLite and PostgreSQL

Each writer is a process that tunes shapes of its own as a sweep does: it opens a study, commits 95
screened trials, then five finalists together. The peer commits the same rows in the same batches, and
derives nothing. It bounds what any store could do with these tables.
"""

import argparse
import itertools
import multiprocessing
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier

import sqlalchemy as sa

from tiletune.autotune.store import rows, tables
from tiletune.autotune.store.location import locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Phase, Status, Study, Trial, Workload

SCREENED, FINALISTS = 95, 5


def study(writer: int, number: int) -> Study:
    shape = Shape(m=number, n=writer, k=4096, dtype="bf16", layout="nt")
    return Study("gemm", "v1", shape, Device("Benchmark GPU", "sm_90", 132), Environment("3.6.0", "2.11.0"))


def trial(number: int, phase: Phase) -> Trial:
    config = Config(block_m=number, block_n=128, block_k=64, split_k=1, num_warps=4, num_stages=3)
    return Trial(config, Status.OK, phase, 10.0 + number, 0.01, 0.002, timer="graph")


def commits(writer: int, batch: int) -> Iterator[tuple[Study, list[Trial]]]:
    for number in itertools.count():
        studied = study(writer, number)
        for first in range(0, SCREENED, batch):
            yield studied, [trial(n, Phase.SCREEN) for n in range(first, min(first + batch, SCREENED))]
        yield studied, [trial(n, Phase.FINAL) for n in range(FINALISTS)]


def commit(store: Store, studied: Study, trials: list[Trial], bare: bool) -> None:
    if not bare:
        return store.record(studied, trials)
    with store._database.writing() as connection:
        values = [{"study_id": 1, "kernel": "gemm", **rows.from_trial(each)} for each in trials]
        connection.execute(tables.trials.insert(), values)


def write(
    url: str, writer: int, batch: int, bare: bool, seconds: float, start: Barrier, done: SimpleQueue
) -> None:
    with Store.open(url, wait_s=300) as store:
        work = commits(writer, batch)
        commit(store, *next(work), bare)  # compiles the statements
        start.wait()
        count, deadline = 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            studied, trials = next(work)
            commit(store, studied, trials, bare)
            count += len(trials)
        done.put((count, time.monotonic() - deadline + seconds))


def trials_per_second(url: str, writers: int, batch: int, bare: bool, seconds: float) -> float:
    with Store.open(url) as store:
        store.open_study(study(0, 0), Workload())
    context = multiprocessing.get_context("fork")
    start, done = context.Barrier(writers), context.SimpleQueue()
    jobs = [(url, writer, batch, bare, seconds, start, done) for writer in range(writers)]
    processes = [context.Process(target=write, args=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("a writer failed")
    counts, times = zip(*(done.get() for _ in processes), strict=True)
    return sum(counts) / max(times)


@contextmanager
def fresh_database(server: str | None) -> Iterator[str]:
    if server is None:
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/results.db"
        return
    url, name = locate(server).url, f"tiletune_{uuid.uuid4().hex}"
    with sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool).connect() as admin:
        admin.exec_driver_sql(f"CREATE DATABASE {name}")
        try:
            yield url.set(database=name).render_as_string(hide_password=False)
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each figure")
    parser.add_argument("--writers", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32], help="trials in a commit")
    options = parser.parse_args()
    postgres = os.environ.get("TILETUNE_TEST_POSTGRES")
    servers = {"SQLite": None} | ({"PostgreSQL": postgres} if postgres else {})
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f} at the start\n")
    print("| database | writers | trials a commit | trials/s | bare INSERTs/s |\n" + "| --- " * 5 + "|")
    for (name, server), writers, batch in itertools.product(
        servers.items(), options.writers, options.batches
    ):
        rates = []
        for bare in (False, True):
            with fresh_database(server) as url:
                rates.append(trials_per_second(url, writers, batch, bare, options.seconds))
        print(f"| {name} | {writers} | {batch} | {rates[0]:,.0f} | {rates[1]:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
