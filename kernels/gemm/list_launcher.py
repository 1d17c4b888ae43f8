"""Launching a list of GEMMs: their addresses and sizes go to the device as one table."""

from collections.abc import Sequence
from typing import Any

import torch
import triton

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.launching import mark_written, on_device
from tiletune.kernels.gemm.arguments import Call, check_apart, split_list
from tiletune.kernels.gemm.device.listed import Row, listed_kernel
from tiletune.kernels.gemm.launcher import part_options
from tiletune.kernels.gemm.upload import upload
from tiletune.kernels.gemm.variants import (
    check_knobs,
    epilogue_arguments,
    factor_stride,
    make_variant,
    split_scratch,
)

Tensors = Sequence[torch.Tensor]


def grouped_gemm_list(a_list: Tensors, b_list: Tensors, **options: Any) -> list[torch.Tensor]:
    """`options` are the epilogue's arguments and every knob."""
    epilogue, knobs = part_options(options)
    calls = split_list(a_list, b_list, **epilogue)
    check_knobs(knobs)
    for call in calls:
        check_apart(call)
    outs = []
    for call in calls:
        if call.out is not None:
            mark_written(call.out)
        shape = call.a.shape[0], call.b.shape[1]
        outs.append(call.a.new_empty(shape, dtype=call.result_dtype) if call.out is None else call.out)
    work = {
        i: call._replace(out=out)
        for i, (call, out) in enumerate(zip(calls, outs, strict=True))
        if out.numel()
    }
    if work:
        with on_device(calls[0].a.device):
            _launch(work, knobs)
    return outs


def _words(tensor: torch.Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return 0, 0, 0
    return tensor.data_ptr(), *(tensor.stride() if tensor.ndim == 2 else (0, tensor.stride(0)))


def _launch(work: dict[int, Call], knobs: dict[str, Any]) -> None:
    first, split_k = next(iter(work.values())), knobs["split_k"]
    assert first.out is not None
    variant = make_variant(list(work.values()), knobs, len(work), split_k)
    table, tiles = [], 0
    # The longest sums start first, so that the short ones fill the last wave.
    for index, call in sorted(work.items(), key=lambda item: -item[1].a.shape[1]):
        (m, k), n = call.a.shape, call.b.shape[1]
        end = tiles + triton.cdiv(m, variant.block_m) * triton.cdiv(n, variant.block_n)
        matrices = map(_words, (call.a, call.b, call.out, call.read_source, call.bias))
        table += [word for words in Row((tiles, end), (index, m, n, k), *matrices) for word in words]
        tiles = end
    try:
        listed_kernel[tiles * split_k,](
            upload(table, torch.int64, first.a.device),
            *(first.a, *epilogue_arguments(first, first.out)),
            *split_scratch(first.a, tiles, tiles * split_k, variant),
            *(len(work), knobs["band"], split_k, factor_stride(first.alpha), factor_stride(first.beta)),
            variant.as_argument(),
            num_warps=knobs["num_warps"],
            num_stages=knobs["num_stages"],
        )
    except triton.OutOfResources as error:
        raise InputError(f"config does not fit the device: {error}") from None
