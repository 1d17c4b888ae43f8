"""Candidates, the default and the work of a shape whose result is [G,M,N].

The portable kernel does for each group what the list's does for each problem, so it takes the list's ranking.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tiletune.autotune.values.dtypes import itemsize
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.gemm.schedules import check_stack_knobs
from tiletune.kernels.gemm.schema import LIST_SPACE, STACK_SPACE
from tiletune.kernels.gemm.tuning import choices, model, reference
from tiletune.kernels.gemm.tuning.routing import deal_rows

_SPECIALISED = {"split_k": 1, "num_warps": 8, "band": 8, "swap": False, "schedule": "specialised"}
_SLOWNESS = {(128, 256): 1.0, (256, 128): 1.02, (128, 128): 1.2}  # of the Gluon kernel's tiles, by area
_ALL_STAGES_BYTES, _FEWER_STAGES_BYTES = 196_608, 147_456  # the second leaves room to store a tile at once
_TILED_RIVALS = 8


def _depths(shape: Shape) -> Sequence[int]:
    if "gather" not in shape:
        return [shape["k"]] * shape["groups"]
    return shape.get("ks") or deal_rows(shape["groups"], shape["k"])


def _as_list(shape: Shape) -> Shape:
    """A ragged K is read in whole runs of 16 bytes, whatever its length."""
    ks = tuple(-(-k // 8) * 8 if "gather" in shape else k for k in _depths(shape))
    sides = {"ms": (shape["m"],) * len(ks), "ns": (shape["n"],) * len(ks), "ks": ks}
    return Shape({name: value for name, value in shape.items() if name not in ("m", "n", "k")} | sides)


def flops(shape: Shape) -> float:
    return 2.0 * shape["m"] * shape["n"] * sum(_depths(shape))


def bytes_moved(shape: Shape) -> float:
    return model.bytes_of(shape, [(shape["m"], shape["n"], k) for k in _depths(shape)])


def tolerance(shape: Shape) -> float:
    return reference.tolerance(_as_list(shape))


def _specialises(shape: Shape, device: Device) -> bool:
    """Whether the Gluon kernel can run it, and has tiles enough."""
    m, n, (a, b) = shape["m"], shape["n"], shape["layout"]
    runs = (n, m if a == "t" else shape["k"], n if b == "n" else shape["k"])
    tiles = shape["groups"] * math.ceil(m / 128) * math.ceil(n / 128)
    return (
        device.arch == "sm_90"
        and itemsize(shape["dtype"]) == 2
        and ("gather" not in shape or shape["layout"] == "tn")
        and all(run % 8 == 0 for run in runs)
        and min(m, n) > 64
        and 2 * tiles >= (device.multiprocessors or 1)
    )


def _cost(shape: Shape, device: Device, tile: tuple[int, int]) -> float:
    """The area that the busiest multiprocessor multiplies. A tile's empty lower half is skipped."""
    (height, width), programs = tile, device.multiprocessors or 1
    tiles = shape["groups"] * math.ceil(2 * shape["m"] / height) / 2 * math.ceil(shape["n"] / width)
    return math.ceil(tiles / programs) * height * width * _SLOWNESS[tile]


def _specialised(tile: tuple[int, int], block_k: int, stages_bytes: int) -> Config:
    stage_bytes = sum(tile) * block_k * 2
    stages = max((s for s in STACK_SPACE["num_stages"] if s * stage_bytes <= stages_bytes), default=2)
    knobs = {**_SPECIALISED, "block_m": tile[0], "block_n": tile[1], "block_k": block_k, "num_stages": stages}
    return Config((knob, knobs[knob]) for knob in STACK_SPACE)


def _tiled(config: Config) -> Config:
    return Config({**config, "schedule": "tiled"})


def default(shape: Shape, device: Device, given: Mapping[str, Any]) -> Config:
    check_stack_knobs(given, shape)
    is_free = not given.keys() - {"band"}
    if (
        given.get("schedule", "specialised" if is_free and _specialises(shape, device) else "tiled")
        == "tiled"
    ):
        held = {knob: value for knob, value in given.items() if knob in LIST_SPACE}
        return _tiled(choices.default(_as_list(shape), device, held))
    height, width = min(_SLOWNESS, key=lambda tile: _cost(shape, device, tile))
    width = given.get("block_n", 128 if given.get("block_m") == 256 else width)
    height = given.get("block_m", 128 if width == 256 else height)
    # Short steps waste less at a group's end, but a loader that gathers cannot keep up with them.
    is_short = shape.get("gather") == "none" and height != width
    block_k, stages_bytes = (32, _FEWER_STAGES_BYTES) if is_short else (64, _ALL_STAGES_BYTES)
    return _specialised((height, width), given.get("block_k", block_k), stages_bytes).replace(given)


def shortlist(shape: Shape, device: Device) -> list[Config]:
    """Best first."""
    usual, tiled = default(shape, device, {}), list(map(_tiled, choices.shortlist(_as_list(shape), device)))
    if not _specialises(shape, device):
        return list(dict.fromkeys([*tiled, usual]))
    specialised = [
        _specialised(tile, block_k, stages_bytes).replace({"band": band})
        for band in (8, 16, 4, 2)
        for tile in sorted(_SLOWNESS, key=lambda tile: _cost(shape, device, tile))
        for block_k in (32, 64)
        for stages_bytes in (_FEWER_STAGES_BYTES, _ALL_STAGES_BYTES)
    ]
    return list(dict.fromkeys([usual, *specialised, *tiled[:_TILED_RIVALS]]))
