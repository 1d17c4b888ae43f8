"""The knobs, and one table of what each schedule allows. Free of torch."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from tiletune.autotune.values.dtypes import itemsize
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.formats.fields import Format, formats_in


class Knobs(NamedTuple):
    """A whole configuration. A list of GEMMs has neither of the last two, and a result [G,M,N] no `tma`."""

    block_m: int
    block_n: int
    block_k: int
    split_k: int
    num_warps: int
    num_stages: int
    band: int
    swap: bool
    tma: bool = False
    schedule: str = "tiled"


class Values(NamedTuple):
    members: Collection[int]
    in_words: str


def _powers_of_two(least: int, most: int) -> Values:
    powers = [1 << bit for bit in range(least.bit_length() - 1, most.bit_length())]
    return Values(powers, f"a power of two from {least} to {most}")


def _between(least: int, most: int) -> Values:
    return Values(range(least, most + 1), f"from {least} to {most}")


def _only(value: int) -> Values:
    return Values([value], str(value).lower())


class Schedule(NamedTuple):
    kernel: Literal["portable", "specialised", "rowwise", "direct", "staged"]
    splits: Literal["every tile", "the last wave", "nothing"]
    knobs: Mapping[str, Values] = {}  # where it takes other values than `_USUAL`
    tiles: tuple[tuple[int, int], ...] = ()  # where it does not take every pair of `block_m` and `block_n`
    needs_16_bits: bool = False
    needs_few_rows: bool = False
    needs_bf16: bool = False
    formats: tuple[str, ...] = ("plain",)  # of B


_USUAL = {
    **dict.fromkeys(("block_m", "block_n", "block_k"), _powers_of_two(16, 256)),
    "split_k": _between(1, 64),
    "num_warps": _powers_of_two(1, 16),
    "num_stages": _between(1, 16),
    "band": _powers_of_two(1, 64),
}
# Two warpgroups hold half of the tile each, in registers, and store it in two pieces or more.
_IN_WAVES = Schedule(
    "specialised",
    splits="the last wave",
    knobs={"num_stages": _between(2, 16), "tma": _only(True), "swap": _only(False)},
    tiles=((128, 64), (128, 128), (128, 256), (256, 64), (256, 128)),
    needs_16_bits=True,
    formats=("plain", "fp8"),
)
MOST_GROUPS = 512  # of a Gluon kernel, one of whose warps holds the offsets in its registers
FP8_STEP = 128  # Hopper's FP8 tensor cores keep about 14 bits of a sum, so longer ones are made in f32
_FP8_BLOCKS = {"block_m": _only(128), "block_n": _powers_of_two(128, 256), "block_k": _only(FP8_STEP)}
_EVERY_FORMAT = ("plain", "fp8", "mxfp4")
# In the Gluon kernel, `specialised` draws tiles from a counter and skips a half past the group's end. `dealt`
# gives each program every n-th tile and skips nothing, so programs read an operand together and share one
# read of L2. `lockstep` also waits for the other programs after each tile, so that they do not drift apart.
SCHEDULES = {
    "tiled": Schedule("portable", splits="every tile", formats=_EVERY_FORMAT),
    "persistent": Schedule("portable", splits="the last wave", formats=_EVERY_FORMAT),
    "specialised": _IN_WAVES._replace(splits="nothing"),
    "dealt": _IN_WAVES,
    "lockstep": _IN_WAVES,
    "paired": _IN_WAVES._replace(splits="nothing", tiles=((128, 256),), formats=("plain",)),
    "rowwise": Schedule(
        "rowwise",
        splits="nothing",
        knobs={
            "block_m": _only(1),
            "block_n": _powers_of_two(1, 8),
            "block_k": _powers_of_two(16, 8192),
            "tma": _only(False),
            "swap": _only(False),
        },
        needs_few_rows=True,
        formats=("plain", "fp8"),
    ),
    "direct": Schedule(
        "direct",
        splits="nothing",
        knobs={
            "block_m": _powers_of_two(8, 16),
            "block_n": _powers_of_two(16, 64),
            "block_k": _powers_of_two(64, 2048),
            "tma": _only(False),
        },
        needs_bf16=True,
        formats=("mxfp4",),
    ),
    "staged": Schedule(
        "staged",
        splits="the last wave",
        knobs={"block_k": _powers_of_two(64, 256), "num_stages": _between(2, 16), "tma": _only(True)},
        tiles=((256, 128), *((m, n) for m in (16, 32, 64, 128) for n in (128, 256))),
        needs_bf16=True,
        formats=("mxfp4",),
    ),
}
SPECIALISED = tuple(name for name, schedule in SCHEDULES.items() if schedule.kernel == "specialised")
MODELLED = tuple(name for name in SPECIALISED if name != "paired")  # which is tried beside `lockstep`
_UNSPLIT = {"split_k": _only(1)}


def suits_scaled(rows: Format, weights: Format) -> bool:
    """Whether both are FP8, and one scale holds for a row's step, and for 128 columns' or for all of K."""
    (_, a_k), (b_n, b_k) = rows.block, weights.block
    sides = (a_k, b_k, b_k and b_n)
    return rows.kind == weights.kind == "fp8" and all((side or 0) % FP8_STEP == 0 for side in sides)


def suits_rowwise(*formats: Format) -> bool:
    """Whether one scale holds for the 16 weights that a thread sums at a time."""
    return all((given.block[1] or 0) % 16 == 0 for given in formats)


def objection(knobs: Mapping[str, Any], shape: Shape | None = None) -> str | None:
    """Why no configuration can hold these knobs, which may be only some, or None where one can."""
    name = knobs.get("schedule", "tiled")
    if (schedule := SCHEDULES.get(name)) is None:
        return f"schedule must be one of {', '.join(SCHEDULES)}, not {name!r}"
    own = {**schedule.knobs, **(_UNSPLIT if schedule.splits == "nothing" else {})}
    rows, weights = formats_in(shape or {})
    if schedule.kernel == "specialised" and weights.kind == "fp8":
        if not suits_scaled(rows, weights):
            return f"schedule {name} needs FP8 rows with FP8 weights, in blocks that {FP8_STEP} divides"
        own |= _FP8_BLOCKS
    if name == "rowwise" and (shape is None or rows.kind == "fp8"):
        own["block_n"] = _powers_of_two(1, 32)
    for knob, values in (_USUAL | own).items():
        if knob in knobs and knobs[knob] not in values.members:
            needs = f"schedule {name} needs {knob} to be" if knob in own else f"{knob} must be"
            return f"{needs} {values.in_words}, not {str(knobs[knob]).lower()}"
    if schedule.tiles and not any(
        (knobs.get("block_m", m), knobs.get("block_n", n)) == (m, n) for m, n in schedule.tiles
    ):
        return f"schedule {name} needs one of the tiles {', '.join(f'{m}×{n}' for m, n in schedule.tiles)}"
    if shape is not None and weights.kind not in schedule.formats:
        return f"schedule {name} does not take {weights.kind} weights"
    if shape is not None and schedule.needs_16_bits and itemsize(shape["dtype"]) != 2:
        return f"schedule {name} needs 16-bit operands"
    if shape is not None and schedule.needs_bf16 and shape["dtype"] != "bf16":
        return f"schedule {name} needs rows of bf16"
    if shape is not None and schedule.needs_few_rows:
        # It reads the weights again for each row, 16 bytes at a time.
        most = shape.get("groups", 1) + 1
        if shape["m"] > most or shape["k"] * (1 if weights.kind == "fp8" else itemsize(shape["dtype"])) % 16:
            return f"schedule {name} needs at most {most} rows, and a K that is a multiple of 16 bytes"
        if not suits_rowwise(rows, weights):
            return f"schedule {name} needs scales for blocks whose length along K is a multiple of 16"
    return None


def is_legal(knobs: Mapping[str, Any], shape: Shape) -> bool:
    return objection(knobs, shape) is None


def check_knobs(knobs: Mapping[str, Any], shape: Shape | None = None) -> None:
    if reason := objection(knobs, shape):
        raise InputError(f"config: {reason}")


STACK_SCHEDULES = ("tiled", "specialised")


def stack_objection(knobs: Mapping[str, Any], shape: Shape | None = None) -> str | None:
    """As `objection`, for a result [G,M,N]."""
    if (name := knobs.get("schedule", "tiled")) not in STACK_SCHEDULES:
        return f"for a result [G,M,N], schedule must be {' or '.join(STACK_SCHEDULES)}, not {name!r}"
    return objection(knobs, shape)


def check_stack_knobs(knobs: Mapping[str, Any], shape: Shape | None = None) -> None:
    if reason := stack_objection(knobs, shape):
        raise InputError(f"config: {reason}")
