"""Refusing work that the memory cannot hold. Linux would end the process instead, with no word of why."""

import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tiletune.autotune.values.errors import InputError


def require_memory(needed_bytes: int, work: str, advice: str) -> None:
    """`work` begins the message, as in "reading winners.json"."""
    free_bytes = max(0, min(_allowances(), default=needed_bytes))
    if needed_bytes > free_bytes:
        raise InputError(
            f"{work} needs about {needed_bytes / 2**20:,.0f} MiB of memory, "
            f"and {free_bytes / 2**20:,.0f} MiB are free: {advice}"
        )


def _allowances() -> Iterator[int]:
    """The bytes left under each limit: the machine's, `ulimit`'s, and a container's or a batch job's."""
    with suppress(FileNotFoundError):
        machine, process = _sizes("/proc/meminfo"), _sizes("/proc/self/status")
        yield machine["MemAvailable"] + machine["SwapFree"]
        for limit, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
            if (limit_bytes := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                yield limit_bytes - process[used]
        for file in _group_limits():
            with suppress(OSError, ValueError):  # a group with no limit has no such file, or says "max"
                yield int(file.read_text()) - process["VmRSS"]


def _sizes(file: str) -> dict[str, int]:
    found = re.findall(rb"^(\w+):\s+(\d+) kB", Path(file).read_bytes(), re.MULTILINE)
    return {name.decode(): int(kib) * 1024 for name, kib in found}


def _group_limits() -> Iterator[Path]:
    """Of this process's control group and those above it, in both of Linux's layouts."""
    for name in re.findall(r"^\d+:(?:memory)?:/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
        for group in (Path(name), *Path(name).parents):
            yield Path("/sys/fs/cgroup", group, "memory.max")
            yield Path("/sys/fs/cgroup/memory", group, "memory.limit_in_bytes")
