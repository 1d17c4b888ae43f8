"""Compiling a launcher's kernels in other processes, into Triton's cache on disk.

The launcher is run once with launches switched off, to learn exactly what it would compile. That needs its
tensors. The compile itself needs no GPU, so every core can take one. On a Triton release that this was not
tested on there are no jobs, and each trial compiles its own kernels.
"""

from collections.abc import Callable
from typing import Any

import triton

from tiletune.autotune.values.releases import is_tested_triton

_IS_TESTED = is_tested_triton(triton.__version__)
if _IS_TESTED:
    from tiletune.autotune.measure import compile_jobs


def pending_compiles(launch: Callable[[], Any]) -> list[bytes]:
    """A job for each kernel that `launch` would have to compile. Launches no Triton kernel."""
    return compile_jobs.collect(launch) if _IS_TESTED else []


def compile_job(job: bytes) -> None:
    """Raises what the compiler raises. A kernel that this process cannot find is left to the trial."""
    compile_jobs.build(job)
