"""Random data in the place of a call's own, for a second vote where the first cannot be trusted."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from tiletune.autotune.dropin.arguments import TensorArgument
from tiletune.autotune.dropin.invocation import Invocation

MAX_BYTES = 1 << 28


def with_stand_ins(call: Invocation, outputs: Collection[TensorArgument]) -> Iterator[Invocation]:
    """First with random inputs alone, as the caller may have filled an output. Then with all floats random.

    Signs stay, as a kernel may take a logarithm or clamp at zero. So do integers, which may be indices,
    and a tensor that is too large.
    """
    floats = _replaceable(call)
    kept = {_address(output.bits) for output in outputs}
    inputs = [tensor for tensor in floats if _address(tensor) not in kept]
    if inputs:
        yield _replacing(call, inputs)
    if len(floats) > len(inputs):
        yield _replacing(call, floats)


def norm_of_inputs(call: Invocation, outputs: Collection[TensorArgument]) -> float:
    """The largest among the tensors that stand-ins replace at first."""
    kept = {_address(output.bits) for output in outputs}
    norms = (t.detach().float().norm().item() for t in _replaceable(call) if _address(t) not in kept)
    return max(filter(math.isfinite, norms), default=0.0)


def _replaceable(call: Invocation) -> list[torch.Tensor]:
    return [
        value
        for value in call.named.values()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel()
        if all(value.stride()) and value.untyped_storage().nbytes() <= MAX_BYTES
    ]


def _replacing(call: Invocation, tensors: list[torch.Tensor]) -> Invocation:
    # Whole storages are copied, so that views keep their alignment and their overlaps.
    storages = {_address(tensor): tensor.untyped_storage() for tensor in tensors}
    copies = {address: storage.clone() for address, storage in storages.items()}
    generator = torch.Generator(call.device).manual_seed(0)

    def stand_in(value: Any) -> Any:
        if not any(value is tensor for tensor in tensors):
            return value
        view = torch.empty(0, dtype=value.dtype, device=value.device)
        view.set_(copies[_address(value)], value.storage_offset(), value.shape, value.stride())
        sizes = torch.rand(value.shape, generator=generator, device=call.device)
        return view.copy_(sizes.copysign_(value.detach().to(sizes)))

    kwargs = {name: stand_in(value) for name, value in call.kwargs.items()}
    other = Invocation(call.tuner, tuple(map(stand_in, call.args)), kwargs)
    other.configs = call.configs
    return other


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
