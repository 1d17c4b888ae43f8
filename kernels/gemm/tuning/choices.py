"""A shape's candidates and its default, as the model ranks them."""

from collections.abc import Mapping
from typing import Any

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.formats.fields import formats_in
from tiletune.kernels.gemm.schedules import SPECIALISED, check_knobs, is_legal
from tiletune.kernels.gemm.tuning import mxfp4
from tiletune.kernels.gemm.tuning.fp8 import Fp8Work
from tiletune.kernels.gemm.tuning.model import Tiling, Work

_SHORTLIST_WITHIN = 1.3


def _work(shape: Shape, device: Device) -> Work:
    return (Fp8Work if formats_in(shape)[1].kind == "fp8" else Work)(shape, device)


def shortlist(shape: Shape, device: Device) -> list[Config]:
    """Best first."""
    if decoding := mxfp4.ranked(shape, device, {}):
        return decoding
    work = _work(shape, device)
    if device.simulated:  # the interpreter is quickest with few, large tiles
        tilings = [Tiling(m, 128, 64, 4, 3, m < 64, tma=m != 64) for m in (128, 64, 32)]
        return [work.config(tiling, split) for split in (1, 2, 4) for tiling in tilings]
    ranked = work.ranked(work.tilings())
    # The limit follows the best tile, so that tiles are tried even where rowwise seems far ahead.
    limit_us = _SHORTLIST_WITHIN * min((us for us, t, _ in ranked if t.schedule != "rowwise"), default=0.0)
    likely = [
        work.config(tiling, split, band)
        for estimate_us, tiling, split in ranked
        if estimate_us <= limit_us
        for band in ((8, 4, 16) if work.largest[0] > 4 * tiling.block_m else (8,))
    ]
    twins = [each for config in likely for each in (*_paired(config, shape), config)]
    return list(dict.fromkeys([*twins, default(shape, device, {})]))


def _paired(config: Config, shape: Shape) -> list[Config]:
    """What may beat a configuration in lockstep, where N leaves its last tiles half empty."""
    if config.get("schedule") != "lockstep":
        return []
    twin, (whole, rest) = config.replace({"schedule": "paired"}), divmod(shape["n"], config["block_n"])
    return [twin] if whole and 0 < 2 * rest <= config["block_n"] and is_legal(twin, shape) else []


def _holding(t: Tiling, held: Mapping[str, Any], has_tma: bool) -> Tiling:
    """Swapping suits a base's own few rows, and not a taller tile."""
    if held.get("block_m", t.block_m) != t.block_m:
        t = t._replace(swap=held["block_m"] < 64)
    return t._replace(tma=has_tma)._replace(**held)


def default(shape: Shape, device: Device, given: Mapping[str, Any]) -> Config:
    """The best of a few tilings, each changed to hold the knobs `given`."""
    if decoding := mxfp4.ranked(shape, device, given):
        return decoding[0]
    if device.simulated and not given:
        return shortlist(shape, device)[0]
    work = _work(shape, device)
    held = {knob: value for knob, value in given.items() if knob in Tiling._fields}
    schedule = given.get("schedule", "rowwise" if given.get("block_m") == 1 and not work.listed else "tiled")
    check_knobs({**given, "schedule": schedule}, shape)
    if schedule == "rowwise":
        return work.config(min((t._replace(**held) for t in work.rowwise), key=work.rowwise_us), 1)
    # Only the portable kernel takes every value of a knob, so it runs what names no schedule.
    is_free = not given.keys() - {"band"}
    bases = [t for t in work.defaults if is_free or "schedule" in given or t.schedule not in SPECIALISED]
    tilings = [_holding(t, held, work.has_tma or device.simulated) for t in bases]
    shallow = [t._replace(block_k=32, num_stages=2)._replace(**held) for t in tilings]
    ranked = work.ranked([*tilings, *(work.rowwise if is_free else ())]) or work.ranked(shallow)
    return work.config(*ranked[0][1:]) if ranked else work.config(shallow[-1], 1)
