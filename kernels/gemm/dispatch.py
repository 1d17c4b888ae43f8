"""Which kernel a call gets, and that kernel's arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from tiletune.autotune.declare.runtime import describe
from tiletune.kernels.common.launching import multiprocessors
from tiletune.kernels.common.relaunch import TensorMaps
from tiletune.kernels.gemm.arguments import Call
from tiletune.kernels.gemm.counters import zeroed_counters
from tiletune.kernels.gemm.descriptors import Descriptor, NoDescriptor, can_describe, has_tma
from tiletune.kernels.gemm.device.grouped import grouped_kernel
from tiletune.kernels.gemm.device.prefetch import LINE_BYTES
from tiletune.kernels.gemm.device.rowwise import rowwise_kernel
from tiletune.kernels.gemm.device.specialised.kernel import STAGING_BYTES, specialised_kernel
from tiletune.kernels.gemm.schema import SPECIALISED
from tiletune.kernels.gemm.variants import (
    epilogue_arguments,
    factor_stride,
    make_variant,
    partial_sums,
    split_scratch,
    unit_dimension,
)

_MOST_SPECIALISED_GROUPS = 512  # the loader warp holds the offsets in its few registers
_MOST_PREFETCHED_BYTES = 2_400_000  # what memory delivers in one wait; more delays the loads themselves
# An H100 gives a grid's first programs to the multiprocessors left over from its clusters, and runs of the
# rest to those clusters. Where there is room, tiles keep to the runs, whose programs share their reads.
_IDLE_PROGRAMS = 8
_MOST_GRID_SIDE = 65_535  # but for the first
_ROWWISE_REGISTERS = 128  # with no limit given, ptxas saves registers by waiting for each load in turn


class Kernel:
    """The portable kernel, with the arguments that do not change from call to call."""

    function = grouped_kernel

    def __init__(self, call: Call, knobs: Mapping[str, Any]) -> None:
        (m, k), n = call.a.shape, call.b.shape[-1]
        self.split_k = max(1, min(knobs["split_k"], triton.cdiv(k, knobs["block_k"])))
        self.variant = v = make_variant([call], knobs, 0 if call.offs is None else call.groups, self.split_k)
        self.row_tiles = min(m, (m + call.groups * (v.block_m - 1)) // v.block_m)
        self.tiles = self.row_tiles * triton.cdiv(n, v.block_n)
        self.options = {"num_warps": knobs["num_warps"], "num_stages": knobs["num_stages"]}
        self.grid: tuple[int, int, int]
        self.pointer: Callable[[Any], Any] = lambda tensor: tensor
        self.descriptors: Sequence[Any] = ()  # in the order of the kernel's arguments
        own = self.prepare(call, knobs)
        bias = None if call.bias is None else call.bias if call.offs is not None else call.bias[None]
        self.fixed = (
            *(m, n, k, call.groups, *own),
            *(s for t in (call.out, call.read_source, bias) for s in ((0, 0) if t is None else t.stride())),
            0 if call.offs is None else call.offs.stride(0),
            *map(factor_stride, (call.alpha, call.beta)),
            self.variant.as_argument(),
        )

    def prepare(self, call: Call, knobs: Mapping[str, Any]) -> tuple[int, ...]:
        """Sets the descriptors and the grid. Returns the arguments that only this kernel has."""
        prefetched_k = _prefetched_k(call)
        self.variant = v = self.variant._replace(prefetch=prefetched_k > 0)
        weights = _weights(call)
        a_fits, b_fits = _takes_tma(call) if knobs["tma"] else (False, False)
        self.descriptors = (
            Descriptor(weights, v.b_unit, (v.block_k, v.block_n), False) if b_fits else NoDescriptor(),
            Descriptor(call.a, v.a_unit, (v.block_m, v.block_k), False) if a_fits else NoDescriptor(),
        )
        tiling = self.lay_out_tiles(call, knobs)
        spare = multiprocessors(call.a.device) - self.grid[0]
        idle = _IDLE_PROGRAMS if v.groups and v.schedule == "tiled" and spare >= _IDLE_PROGRAMS else 0
        self.grid = self.grid[0] + idle, 1, 1
        return *tiling, idle, prefetched_k, *call.a.stride(), *weights.stride()

    def lay_out_tiles(self, call: Call, knobs: Mapping[str, Any]) -> tuple[int, ...]:
        programs = self.tiles * self.split_k
        self.grid = (
            programs if self.variant.schedule == "tiled" else min(programs, multiprocessors(call.a.device)),
            1,
            1,
        )
        return self.row_tiles, knobs["band"], self.split_k

    def use_addresses(self, compiled: Any) -> None:
        """From now on `arguments` gives what a relaunch takes."""
        layouts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        self.pointer = torch.Tensor.data_ptr
        self.descriptors = [
            TensorMaps(d, next(layouts)) if isinstance(d, Descriptor) else d for d in self.descriptors
        ]

    def arguments(self, call: Call, out: torch.Tensor) -> tuple[Any, ...]:
        (b_tma, a_tma), pointer, programs = self.descriptors, self.pointer, self.grid[0]
        a, b, offs = pointer(call.a), pointer(call.b), None if call.offs is None else pointer(call.offs)
        epilogue = epilogue_arguments(call, pointer(out), pointer)
        scratch = split_scratch(out, min(self.tiles, programs), programs, self.variant)
        return *b_tma[b], *a_tma[a], a, b, *epilogue, offs, *scratch, *self.fixed


class SpecialisedKernel(Kernel):
    function = specialised_kernel

    def prepare(self, call: Call, knobs: Mapping[str, Any]) -> tuple[int, ...]:
        assert call.out is not None
        v, half = self.variant, self.variant.block_m // 2
        width = min(STAGING_BYTES // (half * call.out.itemsize), v.block_n // 2)
        self.descriptors = (
            Descriptor(call.a, 1, (half, v.block_k), True),
            Descriptor(_weights(call), v.b_unit, (v.block_k, v.block_n), True),
            Descriptor(call.out, 1, (half, width), True),
        )
        self.options = {"num_warps": 4}
        return self.lay_out_tiles(call, knobs)

    def arguments(self, call: Call, out: torch.Tensor) -> tuple[Any, ...]:
        (a_tma, b_tma, out_tma), pointer = self.descriptors, self.pointer
        epilogue = epilogue_arguments(call, pointer(out), pointer)
        maps = *a_tma[pointer(call.a)], *b_tma[pointer(call.b)], *out_tma[epilogue[0]]
        offs, programs = None if call.offs is None else pointer(call.offs), self.grid[0]
        counters = zeroed_counters(1 + programs if self.variant.pieces else 1, out.device)
        partials = partial_sums(out, programs, self.variant) if self.variant.pieces else counters
        return *epilogue, offs, *maps, partials, counters, *self.fixed


class RowwiseKernel(Kernel):
    function = rowwise_kernel

    def prepare(self, call: Call, knobs: Mapping[str, Any]) -> tuple[int, ...]:
        across = triton.cdiv(call.b.shape[-1], self.variant.block_n)
        layers = triton.cdiv(across, _MOST_GRID_SIDE)
        self.grid = call.a.shape[0], triton.cdiv(across, layers), layers
        self.options["num_stages"] = 1
        if describe(call.a.device).arch.startswith("sm_"):
            self.options["maxnreg"] = _ROWWISE_REGISTERS
        return *call.a.stride(), *_weights(call).stride()

    def arguments(self, call: Call, out: torch.Tensor) -> tuple[Any, ...]:
        pointer = self.pointer
        epilogue = epilogue_arguments(call, pointer(out), pointer)
        offs = None if call.offs is None else pointer(call.offs)
        return pointer(call.a), pointer(call.b), *epilogue, offs, *self.fixed


def _weights(call: Call) -> torch.Tensor:
    return call.b if call.offs is not None else call.b[None]


def _takes_tma(call: Call) -> tuple[bool, bool]:
    """For A and for B. A block must start on 16 bytes, which a group of a transposed A need not."""
    if not has_tma(describe(call.a.device)):
        return False, False
    weights = _weights(call)
    a_unit, b_unit = unit_dimension([call.a], 1), unit_dimension([weights], 0)
    return can_describe(call.a, a_unit) and (a_unit == 1 or call.offs is None), can_describe(weights, b_unit)


def _prefetched_k(call: Call) -> int:
    """How far along K the operands are fetched during the wait for the offsets."""
    device, (m, k), n = describe(call.a.device), call.a.shape, call.b.shape[-1]
    dense = all(t.is_contiguous() or t.mT.is_contiguous() for t in (call.a, call.b))
    # With fewer rows than groups, most of B goes unused. Short rows would ask for one line repeatedly.
    pays = m >= call.groups and k * call.a.itemsize >= LINE_BYTES.value
    if call.offs is None or not (pays and dense and has_tma(device)) or device.simulated:
        return 0
    lines = _MOST_PREFETCHED_BYTES // LINE_BYTES.value // (m + call.groups * n)
    return min(k, lines * LINE_BYTES.value // call.a.itemsize)


def _specialises(call: Call) -> bool:
    assert call.out is not None
    return (
        describe(call.a.device).arch == "sm_90"
        and call.a.stride(1) == 1
        and can_describe(call.out, 1)
        and call.out.shape[1] * call.out.itemsize % 16 == 0  # a TMA store writes whole runs of 16 bytes
        and call.groups <= _MOST_SPECIALISED_GROUPS
        and call.out.shape[0] * triton.cdiv(call.out.shape[1], 64) < 1 << 30  # tiles are counted in 32 bits
    )


def choose_kernel(call: Call, knobs: Mapping[str, Any]) -> Kernel:
    """The launcher has the last word: a winner may meet strides, or a device, that it was not tuned on."""
    if knobs["schedule"] == "rowwise":
        return RowwiseKernel(call, knobs)
    has_both = knobs["tma"] and all(_takes_tma(call))
    # Tiled needs no more shared memory than the winner did, but would split all tiles, not a last wave.
    tiled = {**knobs, "schedule": "tiled", "split_k": knobs["split_k"] if knobs["schedule"] == "tiled" else 1}
    if knobs["schedule"] in SPECIALISED:
        if has_both and _specialises(call):
            return SpecialisedKernel(call, knobs)
        return Kernel(call, tiled | {"num_warps": 8})
    return Kernel(call, tiled if knobs["tma"] and not has_both else knobs)
