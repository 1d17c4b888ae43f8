"""Tuning: the way of a trial, from proposal to the database."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tiletune.autotune.search.space import USUAL_TRIALS
from tiletune.autotune.search.strategies import SearchSpace, Strategy, make_strategy
from tiletune.autotune.search.widening import Widening
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.finals import FINAL_SEED, hold_finals
from tiletune.autotune.sweep.priors import read_priors, refinement_space
from tiletune.autotune.sweep.progress import Observer, Report, for_each, shapes_at_once
from tiletune.autotune.sweep.session import ShapeRequest, ShapeSession
from tiletune.autotune.values.answer import Answer
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.evidence import trusted
from tiletune.autotune.values.mappings import Config, digest
from tiletune.autotune.values.records import Device, Phase, Status, Study, Timing, Trial
from tiletune.autotune.values.work import SearchPlan
from tiletune.autotune.workers.pool import WorkerPool

SCREEN_SEED = 0
# The interpreter's latencies say nothing of a GPU, so a long search there would be time lost.
INTERPRETER_BUDGET = 6
_SMALL_SPACE = 32
_BATCH = 8
_REFINING_TRIALS = 32


@dataclass(frozen=True)
class Options:
    """`fixed` holds the values that some knobs may take. `again` searches even where a search has ended.

    `retry_failed` measures stored failures again, since the machine may have been at fault.
    """

    budget: int | None = None
    strategy: str = "guided"
    fixed: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    again: bool = False
    retry_failed: bool = False

    def check(self, requests: Sequence[ShapeRequest]) -> None:
        """Refuses a knob that none of the kernels has, or a value that one of them cannot take."""
        schemas = [request.kernel.schema for request in requests]
        for knob, values in self.fixed.items():
            for schema in [schema for schema in schemas if knob in schema.space] or schemas:
                for value in values:
                    schema.parse_knob(knob, value)


@dataclass(frozen=True)
class Result:
    """`broken` is the failure of the winner that was stored before."""

    request: ShapeRequest
    study: Study
    best: Answer | None
    measured: int
    reused: int
    baselines: Mapping[str, Timing]
    failures: Sequence[Trial]
    broken: Trial | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.study.kernel,
            "name": self.request.name,
            "device": self.study.device.name,
            "shape": self.study.shape,
            "best": self.best.to_json() if self.best else None,
            "measured": self.measured,
            "reused": self.reused,
            "failed": len(self.failures),
            "baselines_us": {name: timing.latency_us for name, timing in self.baselines.items()},
        }


def tune(
    store: Store,
    pool: WorkerPool,
    requests: Sequence[ShapeRequest],
    options: Options,
    run: int | None,
    observer: Observer | None = None,
) -> list[Result]:
    """Tunes each shape on each model of device that the pool has. A shape listed twice is tuned once."""
    unique = {(r.kernel.schema.name, r.shape): r for r in reversed(requests)}
    items = [(request, device) for device in pool.devices for request in reversed(unique.values())]
    sweep = Sweep(
        options, batch=max(_BATCH, pool.compilers.count // min(len(items) or 1, shapes_at_once(pool)))
    )

    def work(item: tuple[ShapeRequest, Device], report: Report) -> Result:
        with ShapeSession.open(store, pool, item[1], item[0], run) as session:
            return sweep.tune_shape(session, report)

    results = {
        (r.study.kernel, r.study.shape, r.study.device): r for r in for_each(pool, items, work, observer)
    }
    return [results[r.kernel.schema.name, r.shape, device] for device in pool.devices for r in requests]


@dataclass
class Sweep:
    options: Options
    batch: int = _BATCH
    _compiled: defaultdict[str, set[Config]] = field(default_factory=lambda: defaultdict(set))

    def tune_shape(self, session: ShapeSession, report: Report) -> Result:
        store, study = session.store, session.study
        plan = self._plan(session)
        incumbent, broken = _check_incumbent(session, set(plan.candidates))
        every = store.study_trials(study)
        believed = trusted(every)
        budget = self._budget(study.device, len(plan.candidates))
        since = [believed[0].uid] if len(believed) < len(every) else []
        listed = sorted(config.to_json() for config in plan.candidates)
        search = digest(self.options.strategy, str(budget), *listed, *since)
        if plan.is_sample and believed:
            known = session.around(self._fixed(session), [trial.config for trial in believed])
            plan = replace(plan, candidates=[*plan.candidates, *known])
        legal = set(plan.candidates)
        if plan.refinements:
            fixed = self._fixed(session)
            legal.update(trial.config for trial in believed if trial.config.is_among(fixed))
        latest = {t.config: t for t in believed if t.config in legal}
        again = [c for c, t in latest.items() if self._is_worth_another_try(t, session.pool.timeout_s)]
        stored = latest.keys() - again
        finished = store.search_finished(study, search) and not again and not self.options.again
        if not finished:
            expected = min(len(legal), budget or (len(legal) if self._is_exhaustive else USUAL_TRIALS))
            for strategy in self._strategies(session, plan, budget, latest, again):
                self._search(
                    session, strategy, latest, lambda n, note: report(0.9 * min(n / expected, 1), note)
                )
        if len(latest) > len(stored) or not finished or incumbent is None:
            hold_finals(session, latest, incumbent, {"default": plan.default, **plan.rivals})
            store.finish_search(study, search)
        else:
            store.save_kernel(session.request.kernel.schema, study.version)
            store.note_device(study.device, study.environment)
        winner = store.winner(study)
        final = {
            t.config: t for t in trusted(store.study_trials(study)) if t.config in legal or t.config in latest
        }
        return Result(
            session.request,
            study,
            Answer(study.shape, winner) if winner else None,
            measured=len(latest) - len(stored),
            reused=len(stored),
            baselines=store.baselines(study) if winner else {},
            failures=[trial for trial in final.values() if not trial.ok],
            broken=broken,
        )

    def _search(
        self, session: ShapeSession, strategy: Strategy, latest: dict[Config, Trial], report: Report
    ) -> None:
        """The way of a trial: propose, compile, check, time, store."""
        batch = self.batch * (8 if self._is_exhaustive else 1)
        with session.inputs(SCREEN_SEED) as inputs_key:
            while configs := strategy.propose(batch):
                self._compiled[session.study.kernel].update(configs)
                for ready in session.pool.compiled(
                    session.worker, inputs_key, configs, session.pool.timeout_s
                ):
                    best_us = min((t.latency_us or math.inf for t in latest.values()), default=math.inf)
                    trial = (
                        session.worker.trial(inputs_key, ready, session.pool.timeout_s, best_us)
                        if isinstance(ready, Config)
                        else ready
                    )
                    session.record([trial])
                    strategy.observe(trial.config, trial.latency_us)
                    latest[trial.config] = trial
                    report(len(latest), session.request.name or session.study.kernel)

    @property
    def _is_exhaustive(self) -> bool:
        return self.options.strategy == "exhaustive"

    def _is_worth_another_try(self, trial: Trial, timeout_s: float) -> bool:
        cut_short = trial.status is Status.TIMEOUT and (trial.timeout_s or 0.0) < timeout_s
        return cut_short or (self.options.retry_failed and not trial.ok)

    def _fixed(self, session: ShapeSession) -> dict[str, list[Any]]:
        schema = session.request.kernel.schema
        return {
            knob: list(dict.fromkeys(schema.parse_knob(knob, value) for value in values))
            for knob, values in self.options.fixed.items()
            if knob in schema.space
        }

    def _plan(self, session: ShapeSession) -> SearchPlan:
        schema, fixed = session.request.kernel.schema, self._fixed(session)
        plan = session.plan(fixed, may_sample=not self._is_exhaustive)
        if not plan.candidates:
            held = f" with {Config(fixed)}" if fixed else ""
            raise InputError(f"no configuration of {schema.name}{held} is legal for {session.request.shape}")
        return plan

    def _budget(self, device: Device, size: int) -> int | None:
        simulated_search = device.simulated and not self._is_exhaustive and size > _SMALL_SPACE
        return self.options.budget or (INTERPRETER_BUDGET if simulated_search else None)

    def _strategies(
        self,
        session: ShapeSession,
        plan: SearchPlan,
        budget: int | None,
        latest: Mapping[Config, Trial],
        again: list[Config],
    ) -> Iterator[Strategy]:
        """The search, and then each of the kernel's refinements of the fastest in `latest` by then."""
        priors = read_priors(session.store, session.request.kernel.schema, session.study)
        compiled, fixed = self._compiled[session.study.kernel], self._fixed(session)
        compiled.update(priors.compiled)
        share = _REFINING_TRIALS if budget is None else budget // max(2 * plan.refinements, 1)
        space = SearchSpace(
            plan.candidates,
            budget and budget - share * plan.refinements,
            first=[*again, plan.default, *plan.rivals.values()],
            priors=priors.latencies,
            ranking=plan.candidates if plan.ranked else (),
            is_compiled=compiled.__contains__,
        )
        make = functools.partial(make_strategy, self.options.strategy)
        around = functools.partial(session.around, fixed)
        strategy = Widening(space, make, around) if plan.is_sample else make(space)
        yield _informed(strategy, (trial for config, trial in latest.items() if config not in again))
        for step in range(plan.refinements):
            room = share if budget is None else min(share, budget - len(latest))
            leader = min(
                (t for t in latest.values() if t.ok), key=lambda t: t.latency_us or 0.0, default=None
            )
            if room > 0 and leader and (configs := session.refined(fixed, step, leader.config)):
                known = [latest[config] for config in configs if config in latest]
                yield _informed(make(refinement_space(configs, room + len(known), priors, compiled)), known)


def _informed(strategy: Strategy, trials: Iterable[Trial]) -> Strategy:
    for trial in trials:
        strategy.observe(trial.config, trial.latency_us)
    return strategy


def _check_incumbent(session: ShapeSession, candidates: set[Config]) -> tuple[Config | None, Trial | None]:
    """The study's winner if it passes a check now, or else its failure. It may lie outside today's search.

    A version cannot see everything. So a winner that fails, or a withdrawn one that passes, is stored, and
    ends the trust in the study's earlier trials.
    """
    evidence = session.store.shape_evidence(session.study)
    leader = next((w for w in (*evidence.winners, *evidence.withdrawn) if w.study == session.study), None)
    if leader is None:
        return None, None
    config, stands = leader.trial.config, leader in evidence.winners
    try:
        config = config if config in candidates else session.complete(config)
    except InputError:  # `where` has come to forbid it
        return None, None
    with session.inputs(FINAL_SEED) as inputs_key:
        trial = session.check_winner(inputs_key, config, Phase.FINAL, leader.trial)
        if trial.ok != stands:
            (trial,), _ = session.race(inputs_key, [trial])
            session.record([trial])
            if stands and not trial.ok:
                session.record_broken(leader, trial)
    return (config, None) if trial.ok else (None, trial if stands else None)
