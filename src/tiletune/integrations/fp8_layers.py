"""The library's FP8 modules, as they are in a model that was loaded for our back end."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from transformers.integrations import finegrained_fp8 as library

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.training import readable, wants_gradient
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.gemm.api import gemm
from tiletune.kernels.gemm.autograd import multiply
from tiletune.kernels.gemm.problem import Problem

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def weights_of(module: Any, name: str) -> FP8:
    """A view of the parameter and its scales. It is made for each call, so that it follows them."""
    values, scales = getattr(module, name).detach(), getattr(module, f"{name}_scale_inv").detach()
    if values.dtype != torch.float8_e4m3fn:
        kind = "FP4" if values.dtype == torch.int8 else values.dtype
        raise InputError(
            f"{name} holds {kind}, but tiletune runs this module in FP8 alone. Load the model again: "
            "with no cast afterwards, or with quantization_config=FineGrainedFP8Config(dequantize=True)"
        )
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    rows, columns = module.block_size or (None, None)
    if name == "gate_up_proj":
        scales, rows = _across_halves(scales, values.shape[1] // 2, rows)
    if module.block_size is None:
        scales = scales.reshape(*values.shape[:-2], -1, 1)
    return FP8(values, scales, (rows, columns))


def _across_halves(scales: Tensor, width: int, rows: int | None) -> tuple[Tensor, int | None]:
    """A checkpoint quantises the gate and the up matrix apart, so each starts a block."""
    if rows is None:
        return scales, None if scales.numel() == len(scales) else width
    each = -(-width // rows)
    if width % rows == 0 or scales.shape[1] != 2 * each:
        return scales, rows
    if 2 * each == -(-2 * width // rows):
        raise InputError(
            f"blocks of {rows} rows do not divide the experts' width of {width}, so the scales do not tell "
            "where the up matrix's blocks start"
        )
    common = math.gcd(width, rows)
    halves = scales.float().unflatten(1, (2, each)).repeat_interleave(rows // common, 2)
    return halves[:, :, : width // common].flatten(1, 2), common


class _Frozen(torch.nn.Module):
    """`model.to(dtype)` would part FP8 values from their scales, and round those. Here it only moves them."""

    def freeze(self) -> None:
        """Biases stay trainable, and so do weights that the checkpoint has left wide."""
        for name, tensor in self.named_parameters(recurse=False):
            if tensor.itemsize == 1 or "scale" in name:
                tensor.requires_grad_(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        kept = {id(tensor) for name, tensor in self.named_parameters(recurse=False) if name != "bias"}

        def sparing(tensor: Tensor) -> Tensor:
            if id(tensor) not in kept:
                return fn(tensor)
            bits = tensor.view(_INTEGERS[tensor.itemsize])
            if (moved := fn(bits)).dtype != bits.dtype:
                raise InputError("FP8 weights and their scales cannot be cast: load the model dequantised")
            return moved.view(tensor.dtype)

        return super()._apply(sparing, recurse)


class Fp8Experts(_Frozen, library.FP8Experts):
    pass


def _project(rows: Tensor, weights: FP8, bias: Tensor | None) -> Tensor:
    return gemm(FP8.quantize(rows, (1, weights.block[1])), weights.mT, bias=bias, out_dtype=rows.dtype)


class _StraightThrough(torch.autograd.Function):
    """Rows are quantised with gradients on too, so that a recomputed layer gives what the first pass did."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: FP8, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weights.values, weights.scales)
        ctx.form = weights.form
        return _project(rows, weights, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, scales = ctx.saved_tensors
        of_bias = gradient.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        problem = Problem(readable(gradient).contiguous(), FP8.of_parts(values, scales, ctx.form))
        return multiply(problem), None, of_bias


class Fp8Linear(_Frozen, library.FP8Linear):
    """The library's kernel has to be fetched from the Hub."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.itemsize > 1:  # the checkpoint has left it as it was
            return super().forward(input)
        rows = input.reshape(-1, input.shape[-1])
        project = _StraightThrough.apply if wants_gradient(rows) else _project
        out = project(rows, weights_of(self, "weight"), self.bias)
        return out.view(*input.shape[:-1], out.shape[1])
