"""Checking and timing the entries that an engine would load now, with no search."""

import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from tiletune.autotune.engines.counts import shapes_at
from tiletune.autotune.engines.engine import Engine, LoadedFiles
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.finals import FINAL_SEED
from tiletune.autotune.sweep.progress import Observer, Report, for_each
from tiletune.autotune.sweep.session import ShapeRequest, ShapeSession
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Phase, Status, Verdict
from tiletune.autotune.values.work import PreparerCalls, Race
from tiletune.autotune.workers.pool import WorkerPool

# Two configurations that are timed in the same rounds are told apart to about half of this.
SLOWER_FROM = 1.02


@dataclass(frozen=True)
class AuditedEntry:
    """The interpreter gives no latencies."""

    kernel: str
    device: str
    shape: Shape
    config: Config | None
    status: Status
    detail: str = ""
    latency_us: float | None = None
    default_us: float | None = None

    @property
    def verdict(self) -> str:
        if self.status is not Status.OK:
            return Verdict.BROKEN
        is_slower = self.latency_us and self.default_us and self.latency_us / self.default_us > SLOWER_FROM
        return Verdict.SLOWER if is_slower else Status.OK

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "tokens": self.shape["tokens"], "verdict": self.verdict}


def loaded_files(pool: WorkerPool, engine: Engine, layer: Shape) -> dict[Device, LoadedFiles]:
    asks = {device: functools.partial(engine.loaded, layer, device) for device in pool.devices}
    return {
        device: pool.prepare(PreparerCalls.run, engine.schema.target, ask) for device, ask in asks.items()
    }


def audit(
    store: Store,
    pool: WorkerPool,
    engine: Engine,
    layer: Shape,
    loaded: dict[Device, LoadedFiles],
    only: Collection[int] | None,
    run: int | None,
    observer: Observer | None = None,
) -> list[AuditedEntry]:
    """Stores the entries' trials, so that one that fails is on record. `only` picks some token counts."""
    kernel = pool.load(engine.schema.target)
    items = [
        (device, engine.schema.parse(shape))
        for device, files in loaded.items()
        if files.paths
        for shape in shapes_at(layer, [*files.configs, *files.refused])
        if only is None or shape["tokens"] in only
    ]

    def work(item: tuple[Device, Shape], report: Report) -> AuditedEntry:
        device, shape = item
        files, tokens = loaded[device], shape["tokens"]
        if tokens in files.refused:
            return AuditedEntry(
                kernel.schema.name, device.name, shape, None, Status.UNFIT, files.refused[tokens]
            )
        with ShapeSession.open(store, pool, device, ShapeRequest(kernel, shape), run) as session:
            return _audit_entry(session, files.configs[tokens])

    return for_each(pool, items, work, observer)


def _audit_entry(session: ShapeSession, config: Config) -> AuditedEntry:
    device, default = session.worker.device, session.complete(Config())
    outcome = functools.partial(AuditedEntry, session.study.kernel, device.name, session.study.shape, config)
    entrants = [config] if device.simulated else list(dict.fromkeys([config, default]))

    def ratio(race: Race) -> float:
        timed = race.configs
        return (
            timed[config].latency_us / timed[default].latency_us if {config, default} <= timed.keys() else 0.0
        )

    with session.inputs(FINAL_SEED) as inputs:
        checked = session.check(inputs, entrants, Phase.SCREEN)
        checked[0] = session.check_elsewhere(inputs, checked[0])
        trials, race = session.race(inputs, checked)
        if ratio(race) > SLOWER_FROM:  # it must show twice
            trials, race = min((trials, race), session.race(inputs, checked), key=lambda r: ratio(r[1]))
        session.record(trials)
    if not (trial := trials[0]).ok or device.simulated:
        return outcome(trial.status, trial.detail)
    default_us = race.configs[default].latency_us if default in race.configs else None
    return outcome(Status.OK, "", trial.latency_us, default_us)
