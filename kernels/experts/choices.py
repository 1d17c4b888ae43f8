"""A layer's default and its candidates.

The two GEMMs hardly affect each other. So the search tries a few whole layers, and then changes the leader's
first GEMM, its second, and its switches, in turn. The GEMM's cost model ranks the candidates of each.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import triton

from tiletune.autotune.declare.tunable import Refinement
from tiletune.autotune.values.dtypes import itemsize
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.experts.schema import (
    GEMM_KNOBS,
    GEMMS,
    SPACE,
    is_sorted,
    knobs_of,
    objection,
    pays_unsorted,
)
from tiletune.kernels.gemm.schedules import SPECIALISED
from tiletune.kernels.gemm.schema import GROUPED
from tiletune.kernels.gemm.tuning import choices

Knobs = Mapping[str, Any]
_CANDIDATES = 12  # for each GEMM
_BYTES_IN_FLIGHT = {"up": 96, "down": 48}  # the second launch loads a step ahead
_ROWWISE = {"schedule": "rowwise", "block_m": 1, "split_k": 1, "num_stages": 1, "band": 8, "tma": False}


def _gemm_shape(step: str, shape: Shape) -> Shape:
    hidden, width = shape["hidden"], shape["width"]
    n, k = (width * (1 + shape["gated"]), hidden) if step == "up" else (hidden, width)
    sizes = {"groups": shape["experts"], "m": shape["tokens"] * shape["top_k"], "n": n, "k": k}
    return GROUPED.parse(sizes | {name: shape[name] for name in ("dtype", "layout", "tf32")})


def _named(step: str, knobs: Knobs) -> dict[str, Any]:
    return {f"{step}_{knob}": knobs[knob] for knob in GEMM_KNOBS}


def _rowwise(step: str, shape: Shape) -> list[Knobs]:
    """Best first: a thread has the right number of weights in flight, and few idle past the end of K."""
    k, size = shape["hidden" if step == "up" else "width"], itemsize(shape["dtype"])
    rows = 1 + shape["gated"] if step == "up" else triton.next_power_of_2(shape["top_k"])
    ranked = []
    for block_n, block_k, warps in itertools.product((1, 2, 4), (256, 512, 1024, 2048, 4096), (1, 2, 4, 8)):
        # Warps that outnumber the runs of 512 bytes in the other operand pass it through shared memory.
        if 512 * warps <= block_k * size * (1 if step == "up" else rows):
            steps, in_flight = triton.cdiv(k, block_k), rows * block_n * block_k * size / (32 * warps)
            misfit = abs(math.log2(in_flight / _BYTES_IN_FLIGHT[step])) / 10 + abs(math.log2(warps / 4)) / 40
            ranked.append(
                (steps * block_k / k + misfit + steps / 50 + block_n / 100, block_n, block_k, warps)
            )
    return [_ROWWISE | {"block_n": n, "block_k": k, "num_warps": w} for _, n, k, w in sorted(ranked)]


def _tiled(step: str, shape: Shape, device: Device, given: Knobs) -> Knobs:
    gemm = _gemm_shape(step, shape)
    knobs = choices.default(gemm, device, given)
    return (
        choices.default(gemm, device, {**given, "schedule": "tiled"})
        if knobs["schedule"] == "rowwise"
        else knobs
    )


def default(shape: Shape, device: Device, given: Knobs) -> Config:
    if reason := objection(given, shape):
        raise InputError(f"config: {reason}")
    is_free = not given.keys() - {"chain"} and shape["layout"] == "nt" and not device.simulated
    sort = not pays_unsorted(shape) if is_free else is_sorted(given)
    config = {"sort": sort, "gather": True, "fuse": True, "chain": True}
    for step in GEMMS:
        config |= _named(
            step, _tiled(step, shape, device, knobs_of(step, given)) if sort else _rowwise(step, shape)[0]
        )
    # Only the portable kernel can pair gates and ups that lie in two runs of adjacent columns.
    in_two_runs = shape["layout"] == "nn" and shape["gated"] and not shape["interleaved"]
    config["fuse"] = not (in_two_runs and config["up_schedule"] in SPECIALISED)
    return Config((knob, given.get(knob, config[knob])) for knob in SPACE)


def shortlist(shape: Shape, device: Device) -> list[Config]:
    """The default, and the other ways through the layer."""
    ways: tuple[Knobs, ...] = {}, {"sort": True}, {"sort": False}, {"gather": False}, {"fuse": False}
    return list(dict.fromkeys(default(shape, device, way) for way in ways if not objection(way, shape)))


def _other_gemms(step: str, shape: Shape, device: Device, leader: Config) -> Iterable[Knobs]:
    if leader["sort"]:
        ranked = [
            c for c in choices.shortlist(_gemm_shape(step, shape), device) if c["schedule"] != "rowwise"
        ]
    else:
        ranked = [Config(knobs) for knobs in _rowwise(step, shape)]
    return list(dict.fromkeys(Config(_named(step, knobs)) for knobs in ranked))[:_CANDIDATES]


def _other_switches(shape: Shape, device: Device, leader: Config) -> Iterable[Knobs]:
    return [{switch: not leader[switch]} for switch in ("gather", "fuse", "chain")]


REFINEMENTS: list[Refinement] = [*(functools.partial(_other_gemms, step) for step in GEMMS), _other_switches]
