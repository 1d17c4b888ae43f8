"""Checking a kernel's configurations from a test."""

import atexit
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Status, Trial
from tiletune.autotune.values.work import InputsKey, LoadedKernel, PreparerCalls
from tiletune.autotune.workers.device_worker import DeviceWorker
from tiletune.autotune.workers.pool import WorkerPool
from tiletune.tuning import load_in_workers

_REASONS_SHOWN = 20
_pools: dict[tuple[Any, ...], WorkerPool] = {}


def check(kernel: Any, /, *, configs: Iterable[Mapping[str, Any]] | None = None, **shape: Any) -> None:
    """Runs configurations through the tuner's check, and raises AssertionError with the reasons.

    With no `configs` it takes all that a search could try. Those that do not compile or fit are then only a
    warning, as long as the default does. Nothing is stored.
    """
    __tracebackhide__ = True
    if configs is not None:
        configs = list(configs) if isinstance(configs, Iterable) else []
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise InputError('configs must be a list of one or more mappings, such as [{"block": 64}]')
    pool = shared_pool()
    try:
        loaded = load_in_workers(pool, kernel)
        parsed = loaded.schema.parse(shape)
        for device in pool.devices:
            with pool.worker(device) as worker:
                chosen, required = _chosen(pool, worker, loaded, parsed, configs)
                inputs_key = InputsKey(loaded.schema.target, parsed, seed=0)
                trials = pool.check(worker, inputs_key, chosen, pool.timeout_s)
                trials = [pool.check_elsewhere(worker, inputs_key, trial, pool.timeout_s) for trial in trials]
            subject = f"{loaded.schema.name} {parsed} on {device.name}"
            failed = [trial for trial in trials if not trial.ok]
            if any(trial.status is not Status.UNFIT or trial.config in required for trial in failed):
                raise AssertionError(_reasons(subject, failed, len(trials)))
            if failed:
                warnings.warn(_reasons(subject, failed, len(trials)), RuntimeWarning, stacklevel=2)
    finally:
        pool.interrupt()  # frees the GPU, and the next check imports the kernel afresh


def shared_pool() -> WorkerPool:
    """Kept while what workers inherit stays the same, since starting one imports torch."""
    settings = sorted(item for item in os.environ.items() if item[0] != "PYTEST_CURRENT_TEST")
    inherited = os.getpid(), os.getcwd(), *sys.path, *settings  # noqa: PTH109
    if inherited not in _pools:
        _close_pools()
        _pools[inherited] = WorkerPool()
    return _pools[inherited]


@atexit.register
def _close_pools() -> None:
    while _pools:
        _pools.popitem()[1].close()


def _chosen(
    pool: WorkerPool,
    worker: DeviceWorker,
    kernel: LoadedKernel,
    shape: Shape,
    configs: Iterable[Mapping[str, Any]] | None,
) -> tuple[list[Config], list[Config]]:
    """The configurations to check, and those of them that must run."""
    schema, device = kernel.schema, worker.device
    if configs is None:
        plan = pool.prepare(PreparerCalls.plan, schema.target, shape, device, {}, may_sample=False)
        return list(dict.fromkeys([plan.default, *plan.candidates])), [plan.default]
    parsed = [Config({knob: schema.parse_knob(knob, value) for knob, value in c.items()}) for c in configs]
    whole = [pool.prepare(PreparerCalls.complete, schema.target, shape, device, config) for config in parsed]
    return list(dict.fromkeys(whole)), whole


def _reasons(subject: str, failed: Sequence[Trial], count: int) -> str:
    gravest_first = sorted(failed, key=lambda trial: trial.status is Status.UNFIT)
    lines = [f"  {trial.config}: {trial.status}: {trial.detail}" for trial in gravest_first[:_REASONS_SHOWN]]
    more = [f"  and {len(failed) - len(lines)} more"] if len(failed) > len(lines) else []
    return "\n".join([f"{subject}: {len(failed)} of {count} configurations failed", *lines, *more])
