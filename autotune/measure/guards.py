"""Poison and guard zones: they show what a kernel left unwritten, and what it wrote out of bounds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

GUARD_BYTES = 65_536
_PATTERN = 0xA5
_EMPTY = {
    *(torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted),
    *(torch.Tensor.new_empty, torch.Tensor.new_empty_strided),
}
_FILLED = {
    *(
        torch.zeros,
        torch.zeros_like,
        torch.Tensor.new_zeros,
        torch.ones,
        torch.ones_like,
        torch.Tensor.new_ones,
    ),
    *(torch.full, torch.full_like, torch.Tensor.new_full, torch.clone, torch.Tensor.clone),
}
# Any arithmetic changes a signalling NaN, so even `x[i] += 1` past the end shows.
_SIGNALLING_NAN = {
    torch.float16: 0x7C01,
    torch.bfloat16: 0x7F81,
    torch.float32: 0x7F800001,
    torch.float64: 0x7FF0000000000001,
}
# Where there is a choice, not the NaN that a GPU's conversion gives, for the same reason.
_FP8_NAN = {
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu), 0xFF),
    **dict.fromkeys((torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), 0x80),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, in which a NaN equals itself."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_BITS[tensor.element_size()])


def guarded_copy(flat: torch.Tensor, number: int = 0) -> torch.Tensor:
    """`flat` between two guard zones, which read as NaN where it holds floats.

    Their bits depend on `number`, so that a copy from one tensor's zone to another's shows.
    """
    margin, dtype = GUARD_BYTES // flat.element_size(), flat.dtype.to_real()
    buffer = flat.new_empty(flat.numel() + 2 * margin)
    for zone in (buffer[:margin], buffer[-margin:]):
        if dtype in _SIGNALLING_NAN:
            bits(zone).fill_(_SIGNALLING_NAN[dtype] + number % 32)
        else:
            zone.view(torch.uint8).fill_(_FP8_NAN.get(dtype, 0x7B - number % 32))
    buffer[margin:-margin].copy_(flat)
    return buffer


def _poison(tensor: torch.Tensor) -> None:
    if tensor.dtype in _FP8_NAN:
        bits(tensor).fill_(_FP8_NAN[tensor.dtype])
    elif tensor.dtype.to_real() in _SIGNALLING_NAN:
        tensor.fill_(math.nan)
    else:
        size = tensor.element_size()
        bits(tensor).fill_(int.from_bytes(bytes([_PATTERN]) * size, signed=size > 1))


def _custom_operator(func: Any) -> OpOverload | None:
    """An operator from `torch.library`, whose Python code may allocate a launcher's outputs."""
    if isinstance(func, OpOverloadPacket) and func.overloads() == ["default"]:
        func = func.default
    is_custom = isinstance(func, OpOverload) and func.namespace != "aten" and func._defined_in_python
    return func if is_custom else None


class Poisoning(TorchFunctionMode):
    """Within it, new tensors on `device` hold poison, and with `guard` lie between guard zones.

    Without it, a block that the caching allocator reuses often holds the last configuration's right answer.
    """

    def __init__(self, device: torch.device, guard: bool = True) -> None:
        super().__init__()
        self._device, self._guard = device, guard
        self._buffers: list[tuple[torch.Tensor, torch.Size]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if operator := _custom_operator(func):
            # torch turns a mode off while it handles a call, and `func` would only come back here.
            with self:
                return torch._C._dispatch_call_boxed(operator._handle, *args, **(kwargs or {}))
        made = func(*args, **(kwargs or {}))
        if func not in _EMPTY and func not in _FILLED:
            return made
        if made.device != self._device or not made.numel() or made.requires_grad or "out" in (kwargs or ()):
            return made
        tensor = self._between_guards(made) if self._guard else made
        if func in _EMPTY:
            _poison(tensor)
        elif tensor is not made:
            tensor.copy_(made)
        return tensor

    def _between_guards(self, like: torch.Tensor) -> torch.Tensor:
        size = like.untyped_storage().nbytes() + 2 * GUARD_BYTES
        buffer = torch.full((size,), _PATTERN, dtype=torch.uint8, device=like.device)
        self._buffers.append((buffer, like.shape))
        return buffer[GUARD_BYTES:-GUARD_BYTES].view(like.dtype).as_strided(like.shape, like.stride())

    def breach(self) -> str | None:
        """Says where a guard zone was written, if one was."""
        for buffer, shape in self._buffers:
            for side, zone in (
                ("past the end", buffer[-GUARD_BYTES:]),
                ("before the start", buffer[:GUARD_BYTES]),
            ):
                if count := int((zone != _PATTERN).sum()):
                    return f"wrote out of bounds: {count} bytes {side} of a new tensor of shape {list(shape)}"
        return None
