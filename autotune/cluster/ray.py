"""A sweep on a Ray cluster: one task a shape. Ray places the tasks, and retries those of a lost node."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tiletune.autotune.cluster import node
from tiletune.autotune.cluster.source_bundle import SourceBundle
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.progress import Observer
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.tune import Options, Result
from tiletune.autotune.values.errors import InputError, TiletuneError

try:
    import ray
except ImportError:
    raise TiletuneError("--ray needs Ray: pip install 'tiletune[ray]'") from None

# A task that is tried again goes on from its stored trials, so a retry costs little.
RETRIES = 5
_CONNECT_S = 5.0
_log = logging.getLogger("tiletune")


def tune_on_ray(
    address: str,
    store: Store,
    requests: Sequence[ShapeRequest],
    options: Options,
    run: int | None,
    timeout_s: float | None = None,
    observer: Observer | None = None,
) -> list[Result]:
    """Tunes each shape on each type of GPU in the cluster. The nodes write to `store` themselves."""
    unique = list({(r.kernel.schema.name, r.shape): r for r in requests}.values())
    bundles = {target: SourceBundle.of(target) for target in {r.kernel.schema.target for r in unique}}
    with _connected(address):
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if not gpus:
            _log.warning(
                "The cluster has no GPU: using Triton's interpreter, whose latencies say nothing of one."
            )
        settings = node.SweepSettings(
            store.url, node.identify(store.url), options, run, timeout_s, interpret=not gpus
        )
        shared = {target: ray.put(bundle) for target, bundle in bundles.items()}
        # Without max_calls=0, Ray ends a GPU task's process after each task, and the pool with it.
        task = ray.remote(max_calls=0, max_retries=RETRIES, retry_exceptions=True)(node.tune_shape)
        rounds = [
            {
                (r.kernel.schema.name, r.shape): task.options(**needs).remote(
                    settings, shared[r.kernel.schema.target], r
                )
                for r in unique
            }
            for needs in (_gpu_types() if gpus else [{"num_cpus": 1}])
        ]
        done = _gather(
            [reference for tasks in rounds for reference in tasks.values()], observer or Observer()
        )
        return [
            replace(done[tasks[r.kernel.schema.name, r.shape]], request=r)
            for tasks in rounds
            for r in requests
        ]


def _gpu_types() -> list[dict[str, Any]]:
    """What a task must ask for, to get one GPU of each type that Ray tells apart."""
    types = sorted(name for name in ray.cluster_resources() if name.startswith("accelerator_type:"))
    return [{"num_gpus": 1, "resources": {name: 0.001}} for name in types] or [{"num_gpus": 1}]


def _gather(pending: list[Any], observer: Observer) -> dict[Any, Result]:
    done: dict[Any, Result] = {}
    total = len(pending)
    while pending:
        ready, pending = ray.wait(pending, num_returns=len(pending), timeout=0.5)
        for reference in ready:
            done[reference] = _result(reference)
        observer.advance(len(done), total, "")
    return done


def _result(reference: Any) -> Result:
    try:
        outcome = ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = str(getattr(error, "cause", error)).strip().rpartition("\n")[2]
        raise TiletuneError(f"Ray gave up on a shape: {cause}. The trials so far are stored") from None
    if isinstance(outcome, TiletuneError):
        raise outcome
    return outcome


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """Leaving ends the job, and with it whatever tasks are left."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices where --json has its document
        try:
            if address not in ("auto", "local"):
                _knock(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself goes on trying a dead address for many minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("expected HOST:PORT, ray://HOST:PORT, auto or local")
    socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
