"""MXFP4: four-bit codes, with a power of two for every 32 along a row."""

from typing import Self

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_operand
from tiletune.kernels.formats import mxfp4_layout
from tiletune.kernels.formats.fields import MXFP4_BLOCK, Format
from tiletune.kernels.formats.operand import Quantised, require_scales, require_tensor, working_dtype

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BIAS, _NAN = 127, 255
_AT_ONCE = 1 << 22  # blocks that are converted together, which bounds the memory for intermediates


class MXFP4(Quantised):
    """`blocks` is uint8 [..., N, K/32, 16], the low nibble first, and `scales` uint8 [..., N, K/32].

    It stands for [..., N, K]. An element is its code's value times 2^(scale − 127); a scale of 255 is NaN.
    Both are copied once, into the order that the kernels read.
    """

    def __init__(self, blocks: Tensor, scales: Tensor) -> None:
        require_tensor("blocks", blocks, (torch.uint8,), 3)
        require_tensor("scales", scales, (torch.uint8, torch.float8_e8m0fnu))
        if blocks.shape[-1] != MXFP4_BLOCK // 2:
            raise InputError(f"blocks has shape {list(blocks.shape)}; it must be [..., N, K/32, 16]")
        require_scales(scales, [tuple(blocks.shape[:-1])], blocks, f"blocks {list(blocks.shape)}")
        self.values, self.scales = mxfp4_layout.pack(blocks, scales.view(torch.uint8))
        self._transposed, self._n, self._k = False, scales.shape[-2], scales.shape[-1] * MXFP4_BLOCK

    @classmethod
    def quantize(cls, x: Tensor) -> Self:
        """Along the last dimension, by torch. A scale is the least under which nothing is clipped.

        A tie goes to the even code. A NaN or infinity makes its block NaN.
        """
        require_tensor("x", x, FLOATS, 2)
        check_operand("x", x, None)
        if x.shape[-1] % MXFP4_BLOCK:
            raise InputError(
                f"x has shape {list(x.shape)}; its last side must be a multiple of {MXFP4_BLOCK}"
            )
        pieces = [_quantize(piece.float()) for piece in x.reshape(-1, MXFP4_BLOCK).split(_AT_ONCE)]
        blocks, scales = (torch.cat(part) for part in zip(*pieces, strict=True))
        counts = *x.shape[:-1], x.shape[-1] // MXFP4_BLOCK
        return cls(blocks.view(*counts, MXFP4_BLOCK // 2), scales.view(counts))

    @classmethod
    def of_parts(cls, values: Tensor, scales: Tensor, form: tuple[int, ...]) -> Self:
        made = object.__new__(cls)
        made.values, made.scales, made._transposed = values, scales, bool(form[0])
        made._n, made._k = form[1:]
        return made

    @property
    def form(self) -> tuple[int, ...]:
        return int(self._transposed), self._n, self._k

    @property
    def shape(self) -> torch.Size:
        sides = (self._k, self._n) if self._transposed else (self._n, self._k)
        return torch.Size((*self.values.shape[:-2], *sides))

    @property
    def mT(self) -> Self:
        return self.of_parts(self.values, self.scales, (not self._transposed, self._n, self._k))

    @property
    def format(self) -> Format:
        return Format("mxfp4")

    @property
    def is_transposed(self) -> bool:
        return self._transposed

    def unpack(self) -> tuple[Tensor, Tensor]:
        """`blocks` and `scales` in a checkpoint's layout again, to save them."""
        return mxfp4_layout.unpack(self.values, self.scales, self._n, self._k)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        wide = working_dtype(dtype)
        table = torch.tensor([*_MAGNITUDES, *(-m for m in _MAGNITUDES)], dtype=wide, device=self.device)
        pieces, (blocks, exponents) = [], self.unpack()
        runs = blocks.reshape(-1, MXFP4_BLOCK // 2)
        for pairs, scales in zip(runs.split(_AT_ONCE), exponents.flatten().split(_AT_ONCE), strict=True):
            codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).int()
            pieces.append((table[codes] * scales.view(torch.float8_e8m0fnu).to(wide)[:, None]).to(dtype))
        values = torch.cat(pieces).view(*exponents.shape[:-1], self._k)
        return values.mT if self._transposed else values


def _quantize(runs: Tensor) -> tuple[Tensor, Tensor]:
    """From f32 [count, 32]."""
    largest = runs.abs().amax(1)
    fraction, exponent = torch.frexp(largest)  # 6 is 0.75 · 2³
    scales = torch.where(largest > 0, exponent - 3 + (fraction > 0.75) + _BIAS, 0).clamp(0, _NAN - 1)
    scales = torch.where(largest.isfinite(), scales, _NAN).to(torch.uint8)
    sizes = runs.abs() / scales.view(torch.float8_e8m0fnu).float()[:, None]
    codes = runs.signbit().to(torch.uint8) << 3
    for code in range(1, len(_MAGNITUDES)):
        middle = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
        codes += sizes > middle if code % 2 else sizes >= middle
    return codes[:, ::2] | codes[:, 1::2] << 4, scales
