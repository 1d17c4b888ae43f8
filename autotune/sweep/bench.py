"""Benchmarking: what a call would use, the default and the baselines, in the same interleaved rounds."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tiletune.autotune.lookup.query import Query
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.finals import FINAL_SEED
from tiletune.autotune.sweep.progress import Observer, Report, for_each
from tiletune.autotune.sweep.session import ShapeRequest, ShapeSession
from tiletune.autotune.sweep.validate import replace_broken
from tiletune.autotune.values.answer import Answer
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import (
    Device,
    Limits,
    Phase,
    Status,
    Study,
    Timing,
    Trial,
    Validation,
    Winner,
    Workload,
)
from tiletune.autotune.values.work import InputsKey
from tiletune.autotune.workers.pool import WorkerPool


@dataclass(frozen=True)
class Benchmark:
    """`ours` holds the trials of "winner", "default" and "untuned" (what an empty database would give)."""

    request: ShapeRequest
    study: Study
    workload: Workload
    answer: Answer | None
    ours: Mapping[str, Trial]
    peers: Mapping[str, Timing]
    probes: Mapping[str, Timing]
    limits: Limits | None
    broken: Validation | None = None

    @property
    def served(self) -> Trial:
        return self.ours.get("winner") or self.ours["default"]

    @property
    def share_of_limit(self) -> float | None:
        """The least time that the device's measured rates allow, launch included, over the time taken."""
        work, limits = self.workload, self.limits
        if not limits or not self.served.latency_us or not (work.flops or work.bytes):
            return None
        seconds = max((work.flops or 0) / limits.flops_per_s, (work.bytes or 0) / limits.bytes_per_s)
        return (limits.launch_us + 1e6 * seconds) / self.served.latency_us

    def to_json(self) -> dict[str, Any]:
        shown = ("config", "status", "latency_us", "spread", "detail", "clock_mhz", "throttle")
        return {
            "kernel": self.study.kernel,
            "name": self.request.name,
            "device": self.study.device.name,
            "environment": asdict(self.study.environment),
            "shape": self.study.shape,
            "flops": self.workload.flops,
            "bytes": self.workload.bytes,
            "match": self.answer.match if self.answer else None,
            **{role: {name: getattr(trial, name) for name in shown} for role, trial in self.ours.items()},
            "baselines": {name: asdict(timing) for name, timing in self.peers.items()},
            "probes": {name: asdict(timing) for name, timing in self.probes.items()},
            "share_of_limit": self.share_of_limit,
            "withdrawn": self.broken is not None,
            "replacement": self.broken.replacement if self.broken else None,
        }


def bench(
    store: Store,
    pool: WorkerPool,
    requests: Sequence[ShapeRequest],
    run: int | None,
    observer: Observer | None = None,
) -> list[Benchmark]:
    limits: dict[Device, Limits | None] = {}
    for device in pool.devices:
        with pool.worker(device) as worker:
            limits[device] = worker.limits()
        if measured := limits[device]:
            store.note_device(device, pool.environment)
            store.record_limits(device, measured)
    lookups = WinnerLookup(store), WinnerLookup()

    def work(item: tuple[ShapeRequest, Device], report: Report) -> Benchmark:
        with ShapeSession.open(store, pool, item[1], item[0], run) as session:
            return _bench(session, *lookups, limits[item[1]])

    return for_each(
        pool, [(request, device) for device in pool.devices for request in requests], work, observer
    )


def _bench(
    session: ShapeSession, lookup: WinnerLookup, empty: WinnerLookup, limits: Limits | None
) -> Benchmark:
    study, kernel = session.study, session.request.kernel
    query = Query(kernel.schema, lambda: kernel.version, study.device.name, study.environment, study.shape)
    answer, shipped = lookup.find_for_call(query).answer, empty.find_for_call(query).answer
    given = {"default": Config(), "untuned": shipped.config if shipped else Config()}
    given |= {"winner": answer.config} if answer else {}
    configs = {role: session.complete(config) for role, config in given.items()}
    with session.inputs(FINAL_SEED) as inputs_key:
        checked = session.check(inputs_key, list(dict.fromkeys(configs.values())), Phase.SCREEN)
        trials, race = session.race(inputs_key, checked, thorough=True)
        by_config = {trial.config: trial for trial in trials}
        broken = None
        # A winner from another shape, or from the package, is only borrowed: it is not on trial here.
        if answer and not answer.winner.shipped and answer.winner.study.shape == study.shape:
            served = by_config[configs["winner"]]
            session.record([trial for trial in trials if trial is not served])
            broken = _judge(session, inputs_key, answer.winner, served)
        else:
            session.record(trials)
    default = {"default": race.configs[configs["default"]]} if configs["default"] in race.configs else {}
    session.store.record_baselines(study, race.peers | default, session.run)
    ours = {role: by_config[config] for role, config in configs.items()}
    workload = session.workload()
    return Benchmark(session.request, study, workload, answer, ours, race.peers, race.probes, limits, broken)


def _judge(session: ShapeSession, inputs_key: InputsKey, winner: Winner, trial: Trial) -> Validation | None:
    """Stores the winner's trial. One that fails is withdrawn and replaced, as in a validation."""
    if trial.ok:
        # A stale winner stays stale until a validation has judged its speed.
        confirmed = (winner.study, winner.trial.config) == (session.study, trial.config)
        session.record([dataclasses.replace(trial, phase=Phase.VALIDATION) if confirmed else trial])
    elif trial.status is not Status.TIMEOUT:  # the benchmark's limit may be shorter than the tuner's was
        failure = dataclasses.replace(trial, phase=Phase.VALIDATION)
        session.record([failure])
        validation = replace_broken(session, inputs_key, winner, failure)
        session.store.record_validation(validation, session.run)
        return validation
    return None
