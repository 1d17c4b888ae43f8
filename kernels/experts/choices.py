"""A layer's default and its candidates.

The two GEMMs hardly affect each other. So the search tries a few whole layers, and then changes the leader's
first GEMM, its second, its switches and its bands, in turn. The GEMM's cost model ranks each GEMM's others.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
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
    gemm_fields,
    is_sorted,
    knobs_of,
    may_go_unsorted,
    objection,
    unsorted_schedule,
    weights_format,
)
from tiletune.kernels.gemm.schedules import FP8_STEP, SPECIALISED
from tiletune.kernels.gemm.schema import GROUPED
from tiletune.kernels.gemm.tuning import choices, mxfp4

Knobs = Mapping[str, Any]
_CANDIDATES = 12  # for each GEMM
# Gathering slows programs in lockstep by 7%. Past this many columns, copying the rows costs less.
_MOST_GATHERED_COLUMNS = 2048
# Skipping empty half tiles saves an expert 32 rows. With fewer than these, that beats keeping in step.
_FEW_ROWS = 768
_LONG_K = 8192  # beside which adding up a tile's slices costs little
_WIDEST = {"block_m": 128, "block_n": 256, "block_k": 64, "num_warps": 8, "num_stages": 4, "tma": True}
_IN_WAVES = [
    _WIDEST | {"schedule": schedule, "split_k": split_k, "band": 8}
    for schedule, split_k in (("specialised", 1), ("dealt", 1), ("lockstep", 1), ("lockstep", 4))
]
_BYTES_IN_FLIGHT = {"up": 96, "down": 40}  # the second launch loads a step ahead
_FP8_WARPS = {"up": 2, "down": 8}
_ROWWISE = {"schedule": "rowwise", "block_m": 1, "split_k": 1, "num_stages": 1, "band": 8, "tma": False}


def _gemm_shape(step: str, shape: Shape) -> Shape:
    hidden, width = shape["hidden"], shape["width"]
    n, k = (width * (1 + shape["gated"]), hidden) if step == "up" else (hidden, width)
    sizes = {"groups": shape["experts"], "m": shape["tokens"] * shape["top_k"], "n": n, "k": k}
    return GROUPED.parse(sizes | gemm_fields(step, shape))


def _named(step: str, knobs: Knobs) -> dict[str, Any]:
    return {f"{step}_{knob}": knobs[knob] for knob in GEMM_KNOBS}


def _rowwise(step: str, shape: Shape) -> list[Knobs]:
    """Best first: a thread has the right number of weights in flight, and few idle past the end of K."""
    if weights_format(step, shape).kind == "fp8":
        return _rowwise_fp8(step, shape)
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


def _rowwise_fp8(step: str, shape: Shape) -> list[Knobs]:
    """Best first. A thread takes one run of 16 in about eight rows, which share the quantising of theirs."""
    k = shape["hidden"] if step == "up" else shape["top_k"] * triton.cdiv(shape["width"], FP8_STEP) * FP8_STEP
    ranked = []
    for block_n, warps in itertools.product((2, 4, 8), (1, 2, 4, 8, 16)):
        steps, rows = triton.cdiv(k, 512 * warps), block_n * (1 + shape["gated"] if step == "up" else 1)
        misfit = abs(math.log2(rows / 8)) / 10 + abs(math.log2(warps / _FP8_WARPS[step])) / 2
        ranked.append((steps * 512 * warps / k + misfit, block_n, warps))
    return [
        _ROWWISE | {"block_n": n, "block_k": 512 * w, "num_warps": w, "num_stages": stages}
        for _, n, w in sorted(ranked)
        for stages in (1, 2)
    ]


def _unsorted(step: str, shape: Shape, device: Device) -> Sequence[Knobs]:
    """Best first."""
    if unsorted_schedule(shape) != "direct":
        return _rowwise(step, shape)
    ranked = mxfp4.ranked(_gemm_shape(step, shape), device, {"schedule": "direct", "block_m": 8})
    slots = triton.next_power_of_2(shape["top_k"]) if step == "down" else 1

    def fills_multiprocessor(knobs: Knobs) -> bool:
        """A program of the second launch has its warps for each choice."""
        depth = knobs["block_k"] // (64 * knobs["num_warps"])
        return mxfp4.direct_registers(knobs["block_n"] // 16, depth, 8) * knobs["num_warps"] * slots > 1024

    return sorted(ranked, key=fills_multiprocessor)


def _tiled(step: str, shape: Shape, device: Device, given: Knobs) -> Knobs:
    gemm = _gemm_shape(step, shape)
    knobs = choices.default(gemm, device, given)
    return (
        choices.default(gemm, device, {**given, "schedule": "tiled"})
        if knobs["schedule"] == "rowwise"
        else knobs
    )


def _first_in_waves(shape: Shape, device: Device) -> Knobs:
    """What changes where the first GEMM gets a Gluon schedule, as measured on an H200."""
    gemm = _gemm_shape("up", shape)
    # A step's rows take as long to gather whatever the tile's width.
    fills_device = triton.cdiv(gemm["m"], 128) * (gemm["n"] // 256) >= (device.multiprocessors or 1)
    widest: dict[str, Any] = {"up_block_m": 128, "up_block_n": 256, "up_block_k": 64, "up_num_stages": 4}
    if "a_format" in gemm:  # only the widest tile quantises its results, and its rows cost little to gather
        widest |= {"up_block_k": FP8_STEP, "up_schedule": "specialised", "up_split_k": 1}
        in_blocks = shape["gated"] and weights_format("up", shape).block[1] is not None
        cuts_blocks = in_blocks and (shape["interleaved"] or shape["width"] % FP8_STEP != 0)
        return (widest if fills_device else {}) | {"fuse": not cuts_blocks}
    is_busy = gemm["m"] >= 128 * gemm["groups"]
    return (widest if fills_device else {}) | {
        "up_split_k": 1,
        "gather": not (is_busy and gemm["n"] > _MOST_GATHERED_COLUMNS),
        # Only the portable kernel can pair gates and ups that lie in two runs of adjacent columns.
        "fuse": shape["layout"] == "nt" or shape["interleaved"] or not shape["gated"],
    }


def _has_plain_waves(step: str, shape: Shape, config: Knobs) -> bool:
    return config[f"{step}_schedule"] in SPECIALISED and weights_format(step, shape).kind == "plain"


def _for_busy_experts(step: str, shape: Shape, device: Device) -> Knobs:
    """The Gluon schedule where experts get a tile's rows or more, as measured on an H100 and an H200."""
    gemm = _gemm_shape(step, shape)
    rows = gemm["m"] / gemm["groups"]
    tiles = gemm["groups"] * (rows / 128 + 0.5) * (gemm["n"] // 256)
    if rows < 128 or tiles < (device.multiprocessors or 1):
        return {}
    if gemm["k"] >= _LONG_K:
        return _named(step, _IN_WAVES[-1])
    return _named(step, _IN_WAVES[0]) if rows < _FEW_ROWS else {}


def default(shape: Shape, device: Device, given: Knobs) -> Config:
    if reason := objection(given, shape):
        raise InputError(f"config: {reason}")
    sort = is_sorted(given)
    if not given.keys() - {"chain"} and shape["layout"] == "nt" and not device.simulated:
        seldom_shared = shape["tokens"] == 1 or 4 * shape["tokens"] * shape["top_k"] <= shape["experts"]
        has_kernels = unsorted_schedule(shape) != "direct" or device.arch == "sm_90"
        sort = not (seldom_shared and may_go_unsorted(shape) and has_kernels)
    config: dict[str, Any] = {"sort": sort, "gather": True, "fuse": True, "chain": True}
    for step in GEMMS:
        knobs = (
            _tiled(step, shape, device, knobs_of(step, given)) if sort else _unsorted(step, shape, device)[0]
        )
        config |= _named(step, knobs)
    if config["up_schedule"] in SPECIALISED and not knobs_of("up", given):
        config |= _first_in_waves(shape, device)
        config["chain"] = config["gather"]  # as measured on an H200
    if config["up_schedule"] == "staged":
        config["gather"] = False
    for step in GEMMS:
        if _has_plain_waves(step, shape, config) and not knobs_of(step, given):
            config |= _for_busy_experts(step, shape, device)
    return Config((knob, given.get(knob, config[knob])) for knob in SPACE)


def shortlist(shape: Shape, device: Device) -> list[Config]:
    """The default, and the other ways through the layer."""
    ways: tuple[Knobs, ...] = (
        {},
        {"sort": True},
        {"sort": False},
        {"gather": True},
        {"gather": False},
        {"fuse": False},
    )
    return list(dict.fromkeys(default(shape, device, way) for way in ways if not objection(way, shape)))


def _other_gemms(step: str, shape: Shape, device: Device, leader: Config) -> Iterable[Knobs]:
    if leader["sort"]:
        ranked = [
            c for c in choices.shortlist(_gemm_shape(step, shape), device) if c["schedule"] != "rowwise"
        ]
    else:
        ranked = [Config(knobs) for knobs in _unsorted(step, shape, device)]
    others = [*(_IN_WAVES if _has_plain_waves(step, shape, leader) else ()), *ranked]
    band = {"band": leader[f"{step}_band"]}  # which needs no compile, and is tried last
    return list(dict.fromkeys(Config(_named(step, {**knobs, **band})) for knobs in others))[:_CANDIDATES]


def _other_switches(shape: Shape, device: Device, leader: Config) -> Iterable[Knobs]:
    return [{switch: not leader[switch]} for switch in ("gather", "fuse", "chain")]


def _other_bands(shape: Shape, device: Device, leader: Config) -> Iterable[Knobs]:
    """Only an expert with many row tiles has an order to take them in."""
    steps = [
        s for s in GEMMS if shape["tokens"] * shape["top_k"] > 2 * shape["experts"] * leader[f"{s}_block_m"]
    ]
    bands = itertools.product((4, 8, 16), repeat=len(steps)) if leader["sort"] else ()
    return [{f"{step}_band": band for step, band in zip(steps, each, strict=True)} for each in bands]


REFINEMENTS: list[Refinement] = [
    *(functools.partial(_other_gemms, step) for step in GEMMS),
    _other_switches,
    _other_bands,
]
