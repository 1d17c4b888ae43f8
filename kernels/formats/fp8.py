"""FP8 values with a scale for each block."""

import itertools
from typing import Any, Self

import torch
from torch import Tensor

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_operand
from tiletune.kernels.common.operators import constant
from tiletune.kernels.formats.fields import MOST_BLOCK, Block, Format, count_blocks
from tiletune.kernels.formats.operand import Quantised, require_scales, require_tensor, working_dtype
from tiletune.kernels.formats.rows import E4M3, LARGEST, LEAST_SCALE, quantize_rows

_SCALES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


class FP8(Quantised):
    """An element is its `float8_e4m3fn` value times its block's scale.

    `block` is the sizes over the last two dimensions, and None is a whole side: `scales` may then leave that
    dimension out. A last block may be short. Scales of another dtype than f32 are copied to it.
    """

    def __init__(self, values: Tensor, scales: Tensor, block: Block) -> None:
        require_tensor("values", values, (E4M3,), 2)
        require_tensor("scales", scales, _SCALES)
        self.block = _checked(block)
        stack, counts = tuple(values.shape[:-2]), count_blocks(values.shape[-2:], self.block)
        sides = ([(count,)] if size else [(1,), ()] for count, size in zip(counts, self.block, strict=True))
        shapes = [stack + rows + columns for rows, columns in itertools.product(*sides)]
        of = f"values {list(values.shape)} in blocks of {self.block}"
        require_scales(scales, shapes, values, of)
        self.values, self.scales = values, scales.float().reshape(stack + counts)

    @classmethod
    def quantize(cls, x: Tensor, block: Block) -> Self:
        """A scale is its block's largest magnitude over 448, kept above 0. A NaN or infinity spoils it.

        Rows on a GPU, with a `block` of (1, any), take one launch. Weights are converted by torch.
        """
        require_tensor("x", x, FLOATS, 2)
        check_operand("x", x, None)
        rows, columns = block = _checked(block)
        if rows == 1 and (x.is_cuda or (INTERPRETING and x.is_cpu)):
            return cls(*quantize_rows(x, columns), block)
        return cls(*quantize_in_torch(x, block), block)

    @classmethod
    def of_parts(cls, values: Tensor, scales: Tensor, form: tuple[int, ...]) -> Self:
        made = object.__new__(cls)
        made.values, made.scales, made.block = values, scales, (form[0] or None, form[1] or None)
        return made

    def __getstate__(self) -> dict[str, Any]:
        """The values as bytes: torch cannot load a float8 tensor that `pickle` has dumped."""
        return vars(self) | {"values": self.values.view(torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, values=state["values"].view(E4M3))

    @property
    def form(self) -> tuple[int, ...]:
        return self.block[0] or 0, self.block[1] or 0

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def mT(self) -> Self:
        return self.of_parts(self.values.mT, self.scales.mT, self.form[::-1])

    @property
    def format(self) -> Format:
        return Format("fp8", self.block)

    @property
    def is_transposed(self) -> bool:
        return self.values.stride(-2) < self.values.stride(-1)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        wide = working_dtype(dtype)
        return (self.values.to(wide) * _spread(self.scales.to(wide), self.block, self.shape)).to(dtype)


def _checked(block: Any) -> Block:
    sides = [constant(side) for side in block] if isinstance(block, tuple | list) else []
    if len(sides) != 2 or not all(s is None or (type(s) is int and 0 < s <= MOST_BLOCK) for s in sides):
        raise InputError(f"block must be two sizes, each None or from 1 to {MOST_BLOCK}, not {block!r}")
    return sides[0], sides[1]


def _spread(scales: Tensor, block: Block, shape: torch.Size) -> Tensor:
    """So that they broadcast over the values."""
    for dim, size in zip((-2, -1), block, strict=True):
        if size not in (None, 1):
            scales = scales.index_select(dim, torch.arange(shape[dim], device=scales.device) // size)
    return scales


def quantize_in_torch(x: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """Values and scales, bit for bit as the kernel makes them."""
    largest = x.abs()
    for dim, size in zip((-2, -1), block, strict=True):
        runs = largest.movedim(dim, -1)
        size = size or max(runs.shape[-1], 1)
        padding = -runs.shape[-1] % size if block[dim] else size - runs.shape[-1]
        runs = torch.nn.functional.pad(runs, (0, padding)) if padding else runs
        largest = runs.unflatten(-1, (runs.shape[-1] // size, size)).amax(-1).movedim(-1, dim)
    # By a tensor: on a GPU, torch would multiply by a number's reciprocal.
    scales = (largest.float() / x.new_full((), LARGEST, dtype=torch.float32)).clamp_min(LEAST_SCALE)
    return (x.float() / _spread(scales, block, x.shape)).to(E4M3), scales.contiguous()
