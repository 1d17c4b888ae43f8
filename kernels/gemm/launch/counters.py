"""Counters through which the programs of one launch meet. A kernel finds them zero, and leaves them zero.

No protocol can start from memory that holds just anything, and clearing it costs a launch. So counters come
from a reserve that is cleared once and never given back. Launches share some only where they cannot overlap:

- Those of one stream share that stream's.
- A launch captured in a graph gets its own for good, since any two graphs may be replayed at once. CUDA never
  overlaps two replays of one graph.
- Any other, or one for which the reserve has no room, gets new counters and the launch that clears them.

A kernel that stops halfway leaves its counters dirty, but ends the process's use of the GPU too.
"""

import contextlib
import threading

import torch

_RESERVED = 1 << 21  # 8 MiB
_FOR_A_STREAM = 4096
_LINE = 32  # counters in 128 bytes
_PER_THREAD_STREAM = 2  # this one handle names another stream in each thread

_lock = threading.Lock()
_reserves: list[torch.Tensor] = []  # graphs hold only addresses
_unused: dict[int, torch.Tensor] = {}  # by device
_well_stocked: set[int] = set()
_of_stream: dict[tuple[int, int], torch.Tensor] = {}


def zeroed_counters(count: int, device: torch.device) -> torch.Tensor:
    """At least `count` of int32, for one launch on the current stream of `device`, the current device."""
    counters = None if device.index is None else _reserved(count, device.index)
    return torch.zeros(count, dtype=torch.int32, device=device) if counters is None else counters


def _reserved(count: int, device: int) -> torch.Tensor | None:
    if count > _FOR_A_STREAM:
        return None
    if torch.cuda.is_current_stream_capturing():
        with _lock:
            return _take(count, device)
    if device not in _well_stocked:
        # The calling thread may be allocating from a pool whose memory is later reused or dropped,
        # as under torch.compile's CUDA graphs.
        (thread := threading.Thread(target=_restock, args=(device,))).start()
        thread.join()
    stream = torch._C._cuda_getCurrentRawStream(device)
    counters = _of_stream.get((device, stream))
    if counters is None and stream != _PER_THREAD_STREAM:
        with _lock:
            if (counters := _take(_FOR_A_STREAM, device)) is not None:
                _of_stream[device, stream] = counters
    return counters


def _restock(device: int) -> None:
    with _lock, torch.cuda.device(device), contextlib.suppress(torch.OutOfMemoryError):
        if device not in _well_stocked:
            _reserves.append(torch.zeros(_RESERVED, dtype=torch.int32, device="cuda"))
            torch.cuda.current_stream().record_event().synchronize()  # any stream may be the first to use it
            _unused[device] = _reserves[-1]
            _well_stocked.add(device)


def _take(count: int, device: int) -> torch.Tensor | None:
    """A capture cannot restock, so the next call outside one does, while there is still room."""
    unused, count = _unused.get(device), -(-count // _LINE) * _LINE
    if unused is None or len(unused) < count:
        return None
    _unused[device] = unused[count:]
    if len(unused) < _RESERVED // 4:
        _well_stocked.discard(device)
    return unused[:count]
