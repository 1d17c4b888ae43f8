"""What only speed depends on: which rows a tile gets, and which lines are prefetched."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.kernels.gemm.device import prefetch
from tiletune.kernels.gemm.device.schedule import locate, read_groups

pytestmark = pytest.mark.skipif(not INTERPRETING, reason="looks inside the interpreter")


@triton.jit
def heights_kernel(offs, heights, m, V: tl.constexpr):
    table = read_groups(offs, 1, tl.arange(0, 32), 2, m, V)
    tile = locate(tl.program_id(0), table, m, 1, 8, V)
    tl.store(heights + tl.program_id(0), tl.minimum(tile.end - tile.row, V.block_m))


@pytest.mark.parametrize(
    ("schedule", "wanted"), [("tiled", [33, 32, 53, 53, 53, 51]), ("specialised", [64, 1, 64, 64, 64, 18])]
)
def test_a_groups_rows_are_spread_over_its_tiles(schedule, wanted):
    variant = SimpleNamespace(block_m=64, block_n=64, groups=32, lanes=32, schedule=schedule, per_output=1)
    heights = torch.zeros(6, dtype=torch.int32)
    heights_kernel[(6,)](torch.tensor([65, 275], dtype=torch.int32), heights, 275, variant)
    assert heights.tolist() == wanted


@triton.jit
def prefetch_kernel(b, groups, n, k, depth, K_IS_UNIT: tl.constexpr):
    prefetch.prefetch_start(b, groups, n, k, depth, tl.program_id(0), K_IS_UNIT)


@pytest.mark.parametrize("k_is_unit", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_start_of_k_is_prefetched_and_nothing_else(monkeypatch, dtype, k_is_unit):
    asked = set()
    monkeypatch.setattr(prefetch, "num_threads", lambda: 32)
    monkeypatch.setattr(tl, "inline_asm_elementwise", lambda _, __, of, *___: asked.update(of[0].handle.data))
    b = torch.empty(3, 7, 320, dtype=dtype)
    prefetch_kernel[(2,)](b, 3, 7, 320, 128, k_is_unit)
    offsets = torch.arange(0, b.nbytes, b.itemsize)
    start = offsets.view(3, 7, 320)[:, :, :128] if k_is_unit else offsets.view(3, 320, 7)[:, :128]
    assert asked == set((b.data_ptr() + start[start % 128 == 0]).tolist())
