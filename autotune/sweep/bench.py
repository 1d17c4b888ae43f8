"""Benchmarking: what a call would use, the default and the baselines, in the same interleaved rounds."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tiletune.autotune.lookup.library import Library
from tiletune.autotune.lookup.query import Call
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.finals import FINAL_SEED
from tiletune.autotune.sweep.progress import Observer, Report, for_each
from tiletune.autotune.sweep.station import Request, Station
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
from tiletune.autotune.values.work import Problem
from tiletune.autotune.workers.rig import Rig


@dataclass(frozen=True)
class Benchmark:
    """`ours` holds the trials of "winner", "default" and "untuned" (what an empty database would give)."""

    request: Request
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
    store: Store, rig: Rig, requests: Sequence[Request], run: int | None, observer: Observer | None = None
) -> list[Benchmark]:
    limits: dict[Device, Limits | None] = {}
    for device in rig.devices:
        with rig.lane(device) as lane:
            limits[device] = lane.limits()
        if measured := limits[device]:
            store.note_device(device, rig.environment)
            store.record_limits(device, measured)
    libraries = Library(store), Library()

    def work(item: tuple[Request, Device], report: Report) -> Benchmark:
        with Station.open(store, rig, item[1], item[0], run) as station:
            return _bench(station, *libraries, limits[item[1]])

    return for_each(
        rig, [(request, device) for device in rig.devices for request in requests], work, observer
    )


def _bench(station: Station, library: Library, empty: Library, limits: Limits | None) -> Benchmark:
    study, kernel = station.study, station.request.kernel
    call = Call(kernel.schema, lambda: kernel.version, study.device.name, study.environment, study.shape)
    answer, shipped = library.find_for_call(call).answer, empty.find_for_call(call).answer
    given = {"default": Config(), "untuned": shipped.config if shipped else Config()}
    given |= {"winner": answer.config} if answer else {}
    configs = {role: station.ask("complete", study.device, config) for role, config in given.items()}
    with station.inputs(FINAL_SEED) as problem:
        checked = station.check(problem, list(dict.fromkeys(configs.values())), Phase.SCREEN)
        trials, race = station.race(problem, checked, thorough=True)
        by_config = {trial.config: trial for trial in trials}
        broken = None
        # A winner from another shape, or from the package, is only borrowed: it is not on trial here.
        if answer and not answer.winner.shipped and answer.winner.study.shape == study.shape:
            served = by_config[configs["winner"]]
            station.record([trial for trial in trials if trial is not served])
            broken = _judge(station, problem, answer.winner, served)
        else:
            station.record(trials)
    default = {"default": race.configs[configs["default"]]} if configs["default"] in race.configs else {}
    station.store.record_baselines(study, race.peers | default, station.run)
    ours = {role: by_config[config] for role, config in configs.items()}
    workload = station.ask("workload")
    return Benchmark(station.request, study, workload, answer, ours, race.peers, race.probes, limits, broken)


def _judge(station: Station, problem: Problem, winner: Winner, trial: Trial) -> Validation | None:
    """Stores the winner's trial. One that fails is withdrawn and replaced, as in a validation."""
    if trial.ok:
        # A stale winner stays stale until a validation has judged its speed.
        confirmed = (winner.study, winner.trial.config) == (station.study, trial.config)
        station.record([dataclasses.replace(trial, phase=Phase.VALIDATION) if confirmed else trial])
    elif trial.status is not Status.TIMEOUT:  # the benchmark's limit may be shorter than the tuner's was
        failure = dataclasses.replace(trial, phase=Phase.VALIDATION)
        station.record([failure])
        validation = replace_broken(station, problem, winner, failure)
        station.store.record_validation(validation, station.run)
        return validation
    return None
