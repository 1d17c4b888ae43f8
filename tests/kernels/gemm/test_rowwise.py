import pytest
import torch

import tiletune
from support.gemm import DTYPES, LAYOUTS, assert_equal, expected, integers, operands
from tiletune.autotune.measure.case import Case
from tiletune.kernels.gemm.launch import rowwise
from tiletune.kernels.gemm.tunable import GROUPED_GEMM
from tiletune.kernels.gemm.tuning import model, reference

ROWWISE = {"schedule": "rowwise", "block_n": 8, "block_k": 256}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_awkward_empty_groups_and_spare_rows(device, dtype, layout):
    a, b, offs = operands([0, 2, 0, 1, 0], 16, 264, device, DTYPES[dtype], layout, spare_rows=1)
    out = torch.full((4, 16), torch.nan, device=device, dtype=a.dtype)
    assert_equal(tiletune.grouped_gemm(a, b, offs, out=out, config=ROWWISE), expected(a, b, offs))


@pytest.mark.parametrize("groups", [3, 200, 1100])
def test_awkward_epilogue_in_place_on_odd_sizes(device, groups):
    a, b, offs = operands([1, *[0] * (groups - 3), 1, 1], 11, 41, device, spare_rows=1)
    a, b = a[:, 1:], b[:, 1:]
    source = integers(4, 11, device=device, dtype=torch.float32)
    epilogue = {"bias": integers(groups, 11, device=device), "source": source, "beta": 2.0}
    epilogue |= {"alpha": integers(groups, device=device), "activation": "relu", "out_dtype": torch.float32}
    wanted = expected(a, b, offs, **epilogue)
    assert_equal(tiletune.grouped_gemm(a, b, offs, **epilogue, out=source, config=ROWWISE), wanted)


def test_awkward_offsets_that_fall_give_nan_in_every_row_and_nowhere_else(device):
    a, b, _ = operands([1, 1, 1, 1], 8, 8, device)
    for ends in ([1, 0, 2, 1], [3, 1, 4, 2**31 - 1], [-9, 900, -(2**31), 2], [0, 0, 0, -1], [-1, 0, 1, 4]):
        whole = torch.full((12, 8), 7.0, device=device, dtype=a.dtype)
        offs = torch.tensor(ends, dtype=torch.int32, device=device)
        tiletune.grouped_gemm(a, b, offs, out=whole[4:8], config=ROWWISE)
        assert (whole[:4] == 7).all() and whole[4:8].isnan().all() and (whole[8:] == 7).all()


def test_awkward_offsets_past_the_end_are_clamped(device):
    a, b, offs = operands([1, 3, 0, 0], 8, 8, device)
    past = torch.tensor([1, 5, 900, 2**31 - 1], dtype=torch.int32, device=device)
    assert_equal(tiletune.grouped_gemm(a, b, past, config=ROWWISE), expected(a, b, offs))


@pytest.mark.parametrize("k", [0, 8])
def test_awkward_dense_with_more_columns_than_a_side_of_the_grid(device, monkeypatch, k):
    n = 8 * 65_536 + 8 if device.type == "cuda" else 40
    if device.type != "cuda":
        monkeypatch.setattr(rowwise, "_MOST_GRID_SIDE", 3)
    a, b = integers(2, k, device=device), integers(k, n, device=device, transposed=True)
    bias = integers(n, device=device)
    assert_equal(tiletune.gemm(a, b, bias=bias, config=ROWWISE), reference.gemm(a, b, bias=bias))


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", model.ROWWISE, ids=lambda t: f"{t.block_n}x{t.block_k}-{t.num_warps}")
def test_every_tiling_is_within_a_tight_bound(device, tiling):
    shape = GROUPED_GEMM.schema.parse({"ms": [1, 0, 2, 1], "n": 1000, "k": 9000, "activation": "silu"})
    assert (
        Case(GROUPED_GEMM, shape, device, seed=0).check(tiling._asdict() | {"split_k": 1, "band": 8}) < 0.01
    )


@pytest.mark.gpu
def test_beyond_int32(device):
    a, b, offs = operands([0] * 32 + [2], 8192, 8192, device)
    assert b.numel() > 2**31
    out = tiletune.grouped_gemm(a, b, offs, config=ROWWISE)
    assert_equal(out, (a.double() @ b[-1].double()).to(a.dtype))
