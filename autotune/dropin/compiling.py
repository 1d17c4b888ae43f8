"""Compiles a call's configurations on all cores."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.dropin.crash_journal import CrashJournal
from tiletune.autotune.dropin.invocation import Invocation
from tiletune.autotune.dropin.options import IS_TESTED_TRITON
from tiletune.autotune.values.mappings import Config

# Part of each compile holds the GIL, so more threads than this only add memory.
MAX_THREADS = 32


class _CompileThreads(ThreadPoolExecutor):
    """Queues nothing, so that Ctrl-C waits only for the compiles under way."""

    config: Config

    def __init__(self, journal: CrashJournal) -> None:
        threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
        super().__init__(threads, "tiletune-compile")
        self._free = threading.Semaphore(threads)
        self._journal = journal
        self.futures: list[Future] = []

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        self._free.acquire()
        self.futures.append(super().submit(self._noted, self.config, lambda: fn(*args, **kwargs)))
        return self.futures[-1]

    def _noted(self, config: Config, compile: Callable[[], Any]) -> Any:
        try:
            with self._journal.about("compile", config):
                return compile()
        finally:
            self._free.release()


def compile_all(
    call: Invocation, configs: Sequence[Config], journal: CrashJournal, prepare: Callable[[Config], None]
) -> None:
    """Only fills Triton's caches. What fails here fails again, and is reported, when it is next used."""
    if INTERPRETING or not IS_TESTED_TRITON:
        return
    try:
        contextvars.copy_context().run(_compile, call, configs, journal, prepare)
    finally:
        _forget_failures(call)


def _compile(
    call: Invocation, configs: Sequence[Config], journal: CrashJournal, prepare: Callable[[Config], None]
) -> None:
    from triton.runtime._async_compile import AsyncCompileMode, active_mode

    active_mode.set(None)  # Triton refuses to nest these, and the program may have one of its own
    with _CompileThreads(journal) as compilers, AsyncCompileMode(compilers, ignore_errors=True):
        for config in configs:
            compilers.config = config
            with contextlib.suppress(Exception):
                with journal.about("launch", config):
                    prepare(config)
                call.compile(config)
    for future in compilers.futures:
        if error := future.exception():
            error.__traceback__ = None  # a cycle, which leads on to the caller's tensors


def _forget_failures(call: Invocation) -> None:
    """From Triton 3.7 a failed compile stays in the cache, as a future."""
    from triton.runtime._async_compile import FutureKernel

    *_, jitted = call.layers()
    for kernels, *_ in getattr(jitted, "device_caches", {}).values():
        for key in [key for key, kernel in kernels.items() if isinstance(kernel, FutureKernel)]:
            del kernels[key]
