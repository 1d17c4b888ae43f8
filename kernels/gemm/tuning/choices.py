"""A shape's candidates and its default, as the model ranks them."""

from collections.abc import Mapping
from typing import Any

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.gemm.schedules import SPECIALISED, check_knobs
from tiletune.kernels.gemm.tuning.model import ROWWISE, Tiling, Work

_SHORTLIST_WITHIN = 1.3
# What a call falls back on: few, so that choosing is quick and a model needs few compiles.
_DEFAULTS = (
    Tiling(16, 64, 64, 4, 7, swap=True),
    Tiling(16, 64, 128, 4, 5, swap=True),
    Tiling(16, 64, 128, 4, 10, swap=True),
    Tiling(16, 128, 128, 4, 3, swap=True),
    Tiling(32, 64, 128, 4, 4, swap=True),
    Tiling(32, 128, 64, 4, 5, swap=True),
    Tiling(64, 32, 128, 4, 9),
    Tiling(64, 64, 128, 4, 7),
    Tiling(64, 128, 128, 4, 4),
    Tiling(64, 128, 64, 4, 4),
    Tiling(128, 128, 64, 8, 3),
    Tiling(128, 128, 64, 8, 6, schedule="specialised"),
    Tiling(128, 128, 128, 8, 3, schedule="specialised"),
    *(Tiling(128, 256, 64, 8, 4, schedule=schedule) for schedule in SPECIALISED),
    Tiling(128, 128, 32, 8, 3),
    Tiling(64, 64, 32, 4, 3),
    Tiling(32, 32, 32, 4, 2),
)


def shortlist(shape: Shape, device: Device) -> list[Config]:
    """Best first."""
    work = Work(shape, device)
    if device.simulated:  # the interpreter is quickest with few, large tiles
        tilings = [Tiling(m, 128, 64, 4, 3, m < 64, tma=m != 64) for m in (128, 64, 32)]
        return [work.config(tiling, split) for split in (1, 2, 4) for tiling in tilings]
    ranked = work.ranked(work.tilings())
    # The limit follows the best tile, so that tiles are tried even where rowwise seems far ahead.
    limit_us = _SHORTLIST_WITHIN * min((us for us, t, _ in ranked if t not in ROWWISE), default=0.0)
    likely = [
        work.config(tiling, split, band)
        for estimate_us, tiling, split in ranked
        if estimate_us <= limit_us
        for band in ((8, 4, 16) if work.largest[0] > 4 * tiling.block_m else (8,))
    ]
    return list(dict.fromkeys([*likely, default(shape, device, {})]))


def _holding(t: Tiling, held: Mapping[str, Any], has_tma: bool) -> Tiling:
    """Swapping suits a base's own few rows, and not a taller tile."""
    if held.get("block_m", t.block_m) != t.block_m:
        t = t._replace(swap=held["block_m"] < 64)
    return t._replace(tma=has_tma)._replace(**held)


def default(shape: Shape, device: Device, given: Mapping[str, Any]) -> Config:
    """The best of a few tilings, each changed to hold the knobs `given`."""
    if device.simulated and not given:
        return shortlist(shape, device)[0]
    work = Work(shape, device)
    held = {knob: value for knob, value in given.items() if knob in Tiling._fields}
    schedule = given.get("schedule", "rowwise" if given.get("block_m") == 1 and not work.listed else "tiled")
    check_knobs({**given, "schedule": schedule}, shape)
    if schedule == "rowwise":
        return work.config(min((t._replace(**held) for t in ROWWISE), key=work.rowwise_us), 1)
    # Only the portable kernel takes every value of a knob, so it runs what names no schedule.
    is_free = not given.keys() - {"band"}
    bases = [t for t in _DEFAULTS if is_free or "schedule" in given or t.schedule not in SPECIALISED]
    tilings = [_holding(t, held, work.has_tma or device.simulated) for t in bases]
    shallow = [t._replace(block_k=32, num_stages=2)._replace(**held) for t in tilings]
    ranked = work.ranked([*tilings, *(ROWWISE if is_free else ())]) or work.ranked(shallow)
    return work.config(*ranked[0][1:]) if ranked else work.config(shallow[-1], 1)
