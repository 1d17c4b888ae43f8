"""The work of each kind of run. Both go on from what earlier claims stored."""

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.runs.heartbeat import Heartbeat
from tiletune.autotune.runs.kernels import PermittedKernels
from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.subjects import shapes_where_nothing_passed, winners_to_check
from tiletune.autotune.sweep.tune import Options, tune
from tiletune.autotune.sweep.validate import nothing_passed_json, validate, validation_json
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Validation, Verdict, Winner
from tiletune.autotune.values.work import LoadedKernel
from tiletune.autotune.workers.pool import WorkerPool


@dataclass
class ClaimedRun:
    store: Store
    pool: WorkerPool
    permitted: PermittedKernels
    run: int
    request: RunRequest
    _loaded: dict[str, LoadedKernel] = field(default_factory=dict)

    def carry_out(self, heartbeat: Heartbeat) -> list[dict[str, Any]]:
        return self._tune(heartbeat) if self.request.kind == "tune" else self._validate(heartbeat)

    def results_so_far(self) -> list[dict[str, Any]]:
        """The verdicts of a validation. A sweep that is cut short leaves only its trials and winners."""
        return [validation_json(v) for v in self.store.planned_validations(self.run).values() if v]

    def _load(self, name: str) -> LoadedKernel:
        if name not in self._loaded:
            self._loaded[name] = self.permitted.load(self.pool, name)
        return self._loaded[name]

    def _tune(self, heartbeat: Heartbeat) -> list[dict[str, Any]]:
        request, kernel = self.request, self._load(self.request.kernel or "")
        pool = copy.copy(self.pool)  # a machine may have other models of card than the one asked for
        pool.workers = [worker for worker in pool.workers if request.device in (None, worker.device.name)]
        requests = [ShapeRequest(kernel, kernel.schema.parse(shape)) for shape in request.shapes]
        options = Options(request.budget, request.strategy or Options.strategy)
        heartbeat.start_at(0, len(requests) * len(pool.devices))
        return [result.to_json() for result in tune(self.store, pool, requests, options, self.run, heartbeat)]

    def _validate(self, heartbeat: Heartbeat) -> list[dict[str, Any]]:
        if not (planned := self.store.planned_validations(self.run)):
            self.store.plan_validation(self.run, self._winners())
            planned = self.store.planned_validations(self.run)
        retune = self.request.retune
        left = [winner for winner, validation in planned.items() if not _is_settled(validation, retune)]
        heartbeat.start_at(len(planned) - len(left), len(planned))
        validate(self.store, self.pool, left, self.run, self._load, retune=retune, observer=heartbeat)
        found = {shape for shapes in self._asked_for(planned).values() for shape in shapes}
        kernel, device, asked = self.request.kernel, self.request.device, self.request.shapes
        all_wrong = [
            fault
            for fault in shapes_where_nothing_passed(WinnerLookup(self.store), self.pool, self._load, kernel)
            if device in (None, fault.study.device.name) and (not asked or fault.study.shape in asked)
        ]
        found |= {fault.study.shape for fault in all_wrong}
        skipped = {"kernel": kernel, "verdict": Verdict.SKIPPED, "detail": "it has no winner"}
        untuned = [skipped | {"shape": shape} for shape in asked if shape not in found]
        return [*self.results_so_far(), *map(nothing_passed_json, all_wrong), *untuned]

    def _winners(self) -> list[Winner]:
        request = self.request
        winners = winners_to_check(
            WinnerLookup(self.store), self.pool, self._load, request.kernel, request.device
        )
        return list(self._asked_for(winners)) if request.shapes else winners

    def _asked_for(self, winners: Iterable[Winner]) -> dict[Winner, set[Shape]]:
        """Those that the request names, each with the shapes that name it.

        A shape given without its hidden fields stands for every tuned one that a call cannot tell from it.
        """
        if not (asked := set(self.request.shapes)):
            return {}
        schema, forms = WinnerLookup(self.store).schema(self.request.kernel or ""), set(map(tuple, asked))
        found = {}
        for winner in winners:
            shape = winner.study.shape
            with contextlib.suppress(InputError):  # it may have been stored before a field was added
                shape = schema.parse(shape)
            if named := asked & {Shape((name, shape.get(name)) for name in form) for form in forms}:
                found[winner] = named
        return found


def _is_settled(validation: Validation | None, retune: bool) -> bool:
    """An earlier claim may have ended while it sought a successor, or searched again."""
    if validation is None:
        return False
    if validation.verdict is Verdict.BROKEN:
        return validation.replacement is not None and not retune
    return not (retune and validation.verdict is Verdict.SLOWER and validation.replacement is None)
