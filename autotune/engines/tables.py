"""Which winners may go into an engine's files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tiletune.autotune.engines.counts import layer_of, served_ranges
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.evidence import ShapeEvidence
from tiletune.autotune.values.mappings import Config, Shape, spell
from tiletune.autotune.values.records import Device, Winner


@dataclass(frozen=True)
class LayerEvidence:
    """One layer on one model of device, at all the token counts on record."""

    layer: Shape
    device: Device
    shapes: Sequence[ShapeEvidence]

    def table(self, version: str, triton: str) -> dict[int, Config]:
        """Each entry was right under this version and Triton, at both ends of what it will serve."""
        winners = [winner for shape in self.shapes for winner in shape.winners]
        fresh = [w for w in winners if (w.study.version, w.study.environment.triton) == (version, triton)]
        if not winners:
            raise InputError("no winner stands: tune it")
        if not fresh:
            raise InputError(
                "its winners are stale, since the engine, Triton or tiletune has changed: "
                "`tiletune validate` checks them and brings them back"
            )
        ranges, table = served_ranges(winner.study.shape["tokens"] for winner in fresh), {}
        for count, (fewest, most) in ranges.items():
            fit = [w for w in fresh if w.study.shape["tokens"] == count and self._may_serve(w, fewest, most)]
            if not fit:
                tried = sorted({shape.shape["tokens"] for shape in self.shapes})
                raise InputError(
                    f"the entry for {count} would serve {fewest} to {most} tokens, and no winner was seen to "
                    "be right on all of those: tune it again, at the usual counts or with "
                    f"--tokens {spell(tried)}"
                )
            table[count] = max(fit, key=lambda winner: winner.trial.measured_at).trial.config
        return table

    def _may_serve(self, winner: Winner, fewest: int, most: int) -> bool:
        checked_from, checked_to = winner.study.shape["serves"]
        has_failed = any(
            (failure.study.version, failure.trial.config) == (winner.study.version, winner.trial.config)
            for shape in self.shapes
            if shape.shape != winner.study.shape and fewest <= shape.shape["tokens"] <= most
            for failure in shape.failures
        )
        return checked_from <= fewest and most <= checked_to and not has_failed


def by_layer(shapes: Iterable[ShapeEvidence]) -> list[LayerEvidence]:
    """Leaves out a layer that has never had a winner, as one that was only audited."""
    groups: defaultdict[tuple[Shape, Device], list[ShapeEvidence]] = defaultdict(list)
    for shape in shapes:
        groups[layer_of(shape.shape), shape.device].append(shape)
    return [
        LayerEvidence(layer, device, group)
        for (layer, device), group in groups.items()
        if any(shape.winners or shape.withdrawn for shape in group)
    ]
