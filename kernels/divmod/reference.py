"""`fast_divmod` in plain torch."""

import torch

_CHUNK = 1 << 24


def divmod_reference(x: torch.Tensor, divisor: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Divides in int64, since torch has no division of uint32."""
    bits = x.view(torch.int32).reshape(-1)
    quotients, remainders = torch.empty_like(bits), torch.empty_like(bits)
    for start in range(0, len(bits), _CHUNK):
        part = slice(start, start + _CHUNK)
        unsigned = bits[part].long() & 0xFFFFFFFF
        quotients[part], remainders[part] = unsigned // divisor, unsigned % divisor
    return quotients.view(x.dtype).view(x.shape), remainders.view(x.dtype).view(x.shape)
