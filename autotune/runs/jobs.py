"""The work of each kind of run. Both go on from what earlier claims stored."""

import copy
from dataclasses import dataclass, field
from typing import Any

from tiletune.autotune.lookup.library import Library
from tiletune.autotune.runs.kernels import Permitted
from tiletune.autotune.runs.order import Order
from tiletune.autotune.runs.watch import Watch
from tiletune.autotune.store import run_winners
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.subjects import winners_to_check
from tiletune.autotune.sweep.tune import Options, Request, tune
from tiletune.autotune.sweep.validate import validate, validation_json
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.records import Validation, Verdict, Winner
from tiletune.autotune.values.work import Loaded
from tiletune.autotune.workers.rig import Rig


@dataclass
class Job:
    store: Store
    rig: Rig
    permitted: Permitted
    run: int
    order: Order
    _loaded: dict[str, Loaded] = field(default_factory=dict)

    def carry_out(self, watch: Watch) -> list[dict[str, Any]]:
        return self._tune(watch) if self.order.kind == "tune" else self._validate(watch)

    def results_so_far(self) -> list[dict[str, Any]]:
        """The verdicts of a validation. A sweep that is cut short leaves only its trials and winners."""
        return [validation_json(v) for v in run_winners.planned(self.store, self.run).values() if v]

    def _load(self, name: str) -> Loaded:
        if name not in self._loaded:
            self._loaded[name] = self.permitted.load(self.rig, name)
        return self._loaded[name]

    def _tune(self, watch: Watch) -> list[dict[str, Any]]:
        order, kernel = self.order, self._load(self.order.kernel or "")
        rig = copy.copy(self.rig)  # a machine may have other models of card than the one asked for
        rig.lanes = [lane for lane in rig.lanes if order.device in (None, lane.device.name)]
        requests = [Request(kernel, kernel.schema.parse(shape)) for shape in order.shapes]
        options = Options(order.budget, order.strategy or Options.strategy)
        watch.start_at(0, len(requests) * len(rig.devices))
        return [result.to_json() for result in tune(self.store, rig, requests, options, self.run, watch)]

    def _validate(self, watch: Watch) -> list[dict[str, Any]]:
        if not (planned := run_winners.planned(self.store, self.run)):
            run_winners.plan(self.store, self.run, self._winners())
            planned = run_winners.planned(self.store, self.run)
        left = [winner for winner, validation in planned.items() if not _is_settled(validation)]
        watch.start_at(len(planned) - len(left), len(planned))
        retune = self.order.retune
        validate(self.store, self.rig, left, self.run, self._load, retune=retune, observer=watch)
        untuned = [s for s in self.order.shapes if not any(_is_for(winner, s) for winner in planned)]
        skipped = {"kernel": self.order.kernel, "verdict": Verdict.SKIPPED, "detail": "it has no winner"}
        return self.results_so_far() + [skipped | {"shape": shape} for shape in untuned]

    def _winners(self) -> list[Winner]:
        order = self.order
        winners = winners_to_check(Library(self.store), self.rig, self._load, order.kernel, order.device)
        return [w for w in winners if not order.shapes or any(_is_for(w, shape) for shape in order.shapes)]


def _is_settled(validation: Validation | None) -> bool:
    """An earlier claim may have ended while it sought a broken winner's successor."""
    return validation is not None and (
        validation.verdict is not Verdict.BROKEN or validation.replacement is not None
    )


def _is_for(winner: Winner, shape: Shape) -> bool:
    """A shape given without its hidden fields stands for every tuned one that a call cannot tell from it."""
    return shape.items() <= winner.study.shape.items()
