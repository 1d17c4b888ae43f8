"""Running one piece of work for each shape, several at once, with progress."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from tiletune.autotune.workers.pool import WorkerPool
from tiletune.autotune.workers.process import Cancelled as Cancelled

T = TypeVar("T")
R = TypeVar("R")
Report = Callable[[float, str], None]
# While one shape waits for its compiles, the others keep the GPU and the cores busy.
_SHAPES_A_GPU = 4


class Observer:
    def advance(self, done: float, total: int, note: str) -> None:
        """Called from any thread after each trial. `done` counts shapes. Raise Cancelled to stop."""


def shapes_at_once(pool: WorkerPool) -> int:
    return len(pool.workers) * (1 if pool.workers[0].device.simulated else _SHAPES_A_GPU)


def for_each(
    pool: WorkerPool, items: Sequence[T], work: Callable[[T, Report], R], observer: Observer | None
) -> list[R]:
    """`work` reports the share that it has done. The first failure, or Ctrl-C, stops all."""
    shares = [0.0] * len(items)
    stopping = threading.Event()

    def run(index: int) -> R:
        def report(share: float, note: str) -> None:
            if stopping.is_set():
                raise Cancelled
            shares[index] = max(shares[index], min(share, 1.0))
            if observer:
                observer.advance(sum(shares), len(items), note)

        report(0.0, "")
        result = work(items[index], report)
        report(1.0, "")
        return result

    with ThreadPoolExecutor(shapes_at_once(pool)) as threads:
        futures = [threads.submit(run, index) for index in range(len(items))]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            stopping.set()
            while wait(futures, timeout=0.05).not_done:
                pool.interrupt()
            raise
    return [future.result() for future in futures]
