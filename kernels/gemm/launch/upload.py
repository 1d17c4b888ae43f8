"""Small tables, from the host to the device."""

from collections.abc import Sequence
from typing import Any

import torch

# A graph copies from the same host memory at every replay, so that memory must stay.
_captured_tables: list[torch.Tensor] = []


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """To the device, on the current stream, without waiting for it."""
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    host = torch.tensor(values, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return host
    pinned = host.pin_memory()
    if torch.cuda.is_current_stream_capturing():
        _captured_tables.append(pinned)
    return pinned.to(device, non_blocking=True)
