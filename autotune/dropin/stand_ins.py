"""Random data in the place of a call's own, for a call that changes nothing and so shows nothing.

That happens on dummy zeros, and where `torch.empty` hands back a block that still holds the right answer.
"""

from typing import Any

import torch

from tiletune.autotune.dropin.invocation import Invocation

MAX_BYTES = 1 << 30


def with_stand_ins(call: Invocation) -> Invocation | None:
    """Integers stay, as they may be addresses. None where there is nothing to replace, or too much."""
    storages = {_address(t): t.untyped_storage() for t in call.named.values() if _is_replaced(t)}
    if not 0 < sum(storage.nbytes() for storage in storages.values()) <= MAX_BYTES:
        return None
    # Whole storages are copied, so that views keep their alignment and their overlaps.
    copies = {address: storage.clone() for address, storage in storages.items()}
    generator = torch.Generator().manual_seed(0)

    def stand_in(value: Any) -> Any:
        if not _is_replaced(value):
            return value
        view = torch.empty(0, dtype=value.dtype, device=value.device)
        view.set_(copies[_address(value)], value.storage_offset(), value.shape, value.stride())
        return view.copy_(torch.rand(value.shape, generator=generator, device="cpu"))

    kwargs = {name: stand_in(value) for name, value in call.kwargs.items()}
    other = Invocation(call.tuner, tuple(map(stand_in, call.args)), kwargs)
    other.configs = call.configs
    return other


def _is_replaced(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.numel() > 0 and all(value.stride())


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
