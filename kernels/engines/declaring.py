"""What the two engines' tunables share."""

from collections.abc import Callable, Sequence
from typing import Any

from tiletune.autotune.declare.tunable import Refinement, Tunable, tunable
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.engines import candidates, layer
from tiletune.kernels.engines.loader import Loader

_GROUP, _USUAL_GROUP = "GROUP_SIZE_M", 16


def range_ends(shape: Shape) -> list[dict[str, Any]]:
    """An entry also serves these counts. The lower is mostly odd, for which Triton compiles other code."""
    return [{"tokens": tokens} for tokens in shape["serves"]]


def declare(
    launch: Callable[..., layer.Results],
    inputs: Callable[..., tuple[layer.Layer]],
    loader: Loader,
    tma_choices: Callable[[Shape, Device], Sequence[dict[str, bool]]],
    refinements: Sequence[Refinement],
    also_check: Callable[[Shape], list[dict[str, Any]]],
    release: str,
) -> Tunable:
    def shared_tiles(shape: Shape, device: Device) -> list[dict[str, Any]]:
        gemms, choices = (
            (candidates.up_sides(shape), candidates.down_sides(shape)),
            tma_choices(shape, device),
        )
        tiles = candidates.tiles(shape, device, gemms, candidates.heights(shape))
        return [{"BLOCK_SIZE_M": tile.m, **tile.knobs(), **tma} for tile in tiles for tma in choices]

    def shortlist(shape: Shape, device: Device) -> list[Config]:
        """One tile for both GEMMs, at one group size: another costs a compile, and mostly gains little."""
        default = loader.default(shape, device)
        usual = (knobs for knobs in shared_tiles(shape, device) if knobs[_GROUP] == _USUAL_GROUP)
        return [*map(default.replace, usual), default]

    def around(shape: Shape, device: Device, leader: Config) -> list[dict[str, Any]]:
        """The leader's tile and those one knob away, at every group size."""

        def changes(knobs: dict[str, Any]) -> int:
            return sum(knobs[knob] != leader[knob] for knob in knobs if knob not in (_GROUP, "down_USE_TMA"))

        return sorted((knobs for knobs in shared_tiles(shape, device) if changes(knobs) <= 1), key=changes)

    return tunable(
        schema=loader.engine.schema,
        inputs=inputs,
        reference=layer.reference,
        key=lambda operands: operands.shape,
        unpack=layer.unpack,
        tolerance=layer.tolerance,
        flops=layer.flops,
        bytes=layer.moved_bytes,
        default=loader.default,
        rivals=loader.rivals,
        shortlist=shortlist,
        refinements=[around, *refinements],
        also_check=also_check,
        release=release,
    )(launch)
