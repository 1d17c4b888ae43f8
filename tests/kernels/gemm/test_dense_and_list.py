import pytest
import torch

import tiletune
from support.gemm import EVERY_PATH, LAYOUTS, assert_equal, integers
from tiletune.kernels.gemm.tuning import reference

SIDES = [(70, 24, 136), (0, 8, 8), (3, 200, 40), (33, 64, 0), (130, 72, 264)]


def problems(sides, device, layout="nt"):
    torch.manual_seed(0)
    a = [integers(m, k, device=device, transposed=layout[0] == "t") for m, _, k in sides]
    return a, [integers(k, n, device=device, transposed=layout[1] == "t") for _, n, k in sides]


@pytest.mark.parametrize("config", EVERY_PATH)
def test_awkward_dense_with_its_epilogue(device, config):
    (a,), (b,) = problems([(200, 136, 104)], device)
    epilogue = {"bias": integers(136, device=device), "source": integers(200, 136, device=device)}
    epilogue |= {"alpha": 2, "beta": -1.0, "activation": "relu"}
    assert_equal(tiletune.gemm(a, b, **epilogue, config=config), reference.gemm(a, b, **epilogue))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dense_and_list_in_every_layout(device, layout):
    a, b = problems([(72, 40, 136), (8, 16, 24)], device, layout)
    assert_equal(tiletune.gemm(a[0], b[0]), reference.gemm(a[0], b[0]))
    assert_equal(tiletune.grouped_gemm_list(a, b), reference.grouped_gemm_list(a, b))


def test_source_is_not_read_where_beta_is_zero(device):
    (a,), (b,) = problems([(5, 8, 16)], device)
    source = torch.full((5, 8), torch.nan, device=device)
    for beta in (0.0, torch.zeros(1, device=device)):
        assert_equal(tiletune.gemm(a, b, source=source, beta=beta), reference.gemm(a, b))


@pytest.mark.parametrize("config", [None, {"split_k": 3}, {"block_m": 16, "block_n": 64, "swap": True}])
def test_awkward_list_with_an_epilogue_for_each_problem(device, config):
    a, b = problems(SIDES, device)
    epilogue = {
        "bias": [integers(n, device=device) for _, n, _ in SIDES],
        "source": [integers(m, n, device=device) for m, n, _ in SIDES],
        "beta": torch.tensor([1.0, 2.0, 0.0, -1.0, 0.5], device=device),
        "activation": "relu",
    }
    alpha = [1.0, 2.0, -2.0, 3.0, 0.25]
    wanted = reference.grouped_gemm_list(a, b, alpha=torch.tensor(alpha), **epilogue)
    got = tiletune.grouped_gemm_list(a, b, alpha=alpha, **epilogue, out=epilogue["source"], config=config)
    assert_equal(got, wanted)
    assert got[0] is epilogue["source"][0]


def test_awkward_list_of_mixed_layouts_and_odd_sizes(device):
    a, b = problems([(7, 13, 35), (20, 5, 9)], device)
    a[1], b[0] = a[1].T.contiguous().T, b[0].contiguous()
    assert_equal(tiletune.grouped_gemm_list(a, b), reference.grouped_gemm_list(a, b))
    assert tiletune.grouped_gemm_list([], []) == []


@pytest.mark.gpu
def test_dense_and_list_beyond_int32(device):
    (a, small_a), (b, small_b) = problems([(2**21 + 70, 1032, 1032), (8, 8, 8)], device)
    wanted = reference.gemm(a[-99:], b)
    assert_equal(tiletune.gemm(a, b)[-99:], wanted)
    assert_equal(tiletune.grouped_gemm_list([small_a, a], [small_b, b])[1][-99:], wanted)
