"""Cosines and sines on the device: computed, or read from a table.

An angle stays in f64 until its whole half-turns are gone, so its error does not grow with the position as an
f32 angle's does. Computing needs no table, so there is nothing to upload, or to miss in the cache.
"""

import triton
import triton.language as tl


@triton.jit
def _f64(number: tl.tensor) -> tl.tensor:
    """The interpreter passes floats as Python's own, which a cast would round to f32 on the way."""
    return tl.full([], number, tl.float64)


@triton.jit
def half_turn_rates(pair: tl.tensor, first: tl.tensor, ratio: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """first·ratio^pair, by squaring. High bits go first, because a thread's pairs have those in common."""
    powers = (_f64(ratio),)
    for _ in tl.static_range(1, BITS):
        powers = (powers[0] * powers[0],) + powers  # type: ignore[assignment]  # noqa: RUF005
    rate = tl.full(pair.shape, first, tl.float64)
    for place in tl.static_range(BITS):
        rate *= tl.where((pair & (1 << (BITS - 1 - place))) != 0, powers[place], _f64(1.0))
    return rate


@triton.jit
def blend(rate: tl.tensor, pair: tl.tensor, ramp: tl.tuple) -> tl.tensor:
    """Slows each rate as yarn and llama3 do. `scaling.Frequencies` has the formula."""
    slowest, kept, per_pair, per_rate = _f64(ramp[0]), _f64(ramp[1]), _f64(ramp[2]), _f64(ramp[3])
    share = kept + per_pair * pair.to(tl.float64) + per_rate * rate
    share = tl.where(share < 0.0, 0.0, tl.where(share > 1.0, 1.0, share))
    return rate * (slowest + (1.0 - slowest) * share)


@triton.jit
def computed(half_turns: tl.tensor, amplitude: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """amplitude·cos and amplitude·sin of π·half_turns, to about 2e-7.

    Adding 1.5·2⁵² rounds an f64 to a whole number, whose parity is then the last bit. The polynomials are
    minimax fits on −½…½.
    """
    rounder = _f64(6755399441055744.0)
    shifted = half_turns + rounder
    r = (half_turns - (shifted - rounder)).to(tl.float32)
    odd = (shifted.to(tl.int64, bitcast=True).to(tl.int32) & 1) != 0
    signed = tl.where(odd, -amplitude, amplitude)
    u = r * r
    cos = (((0.220080286 * u - 1.33209372) * u + 4.05845118) * u - 4.93479538) * u + 1.0
    sin = ((((0.0772200301 * u - 0.598045111) * u + 2.55003142) * u - 5.16770697) * u + 3.1415925) * r
    return signed * cos, signed * sin


@triton.jit
def looked_up(
    table: tl.tuple, rows: tl.tensor, position: tl.tensor, pair: tl.tensor, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A position outside the table gives NaN: the host cannot see it to raise."""
    start, row_stride, stride = table
    inside = (position >= 0) & (position < rows) & (pair < PAIRS)
    cosines = start + position * row_stride + pair.to(tl.int64) * stride
    sines = start + position * row_stride + (pair + PAIRS).to(tl.int64) * stride
    return tl.load(cosines, inside, other=float("nan")), tl.load(sines, inside, other=float("nan"))
