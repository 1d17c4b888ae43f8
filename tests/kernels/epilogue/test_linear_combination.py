import math

import pytest
import torch

import tiletune
from support.layouts import any_view, assert_rounded_once, random_floats
from tiletune.kernels.epilogue.fields import ACTIVATIONS
from tiletune.kernels.epilogue.reference import epilogue_reference

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


def assert_combines(acc, source=None, alpha=1.25, beta=-0.75, activation=None, out_dtype=None, config=None):
    beta = 0 if source is None else beta
    result = tiletune.linear_combination(
        acc, source, alpha=alpha, beta=beta, activation=activation, out_dtype=out_dtype, config=config
    )
    assert result.dtype == (out_dtype or acc.dtype)
    assert_rounded_once(result, epilogue_reference(acc.double(), alpha, beta, source, None, activation), 2e-6)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_the_known_answer_is_exact(device, as_tensors):
    i = torch.arange(8, device=device)
    alpha, beta = torch.tensor([2.0, 1.0], device=device) if as_tensors else (2, 1)
    result = tiletune.linear_combination(
        2.0 * i, (7 * i % 9 - 4).half(), alpha=alpha, beta=beta, out_dtype=F16
    )
    assert result.dtype == F16
    assert result.tolist() == [-4, 7, 9, 11, 13, 24, 26, 28]


@pytest.mark.parametrize(
    ("activation", "middle"), [("gelu", [0.73438, 1.0625]), ("gelu_tanh", [0.73389, 1.06152])]
)
def test_the_known_gelus_are_within_one_ulp(device, activation, middle):
    acc = (0.3 * torch.arange(8, device=device)).half()
    alpha, beta = torch.ones(1, device=device), torch.zeros(1, device=device)
    result = tiletune.linear_combination(acc, alpha=alpha, beta=beta, activation=activation)
    expected = torch.tensor([0, 0.18542, 0.43555, *middle, 1.39941, 1.73535, 2.0625], dtype=F16)
    assert (result.cpu().view(torch.int16) - expected.view(torch.int16)).abs().max() <= 1


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_are_accurate_in_f32(device, activation):
    x = torch.linspace(-20, 20, 2**14, device=device)
    result = tiletune.linear_combination(x, activation=activation)
    truth = epilogue_reference(x.double(), 1, 0, None, None, activation)
    torch.testing.assert_close(result.double(), truth, rtol=4e-7, atol=2e-7)


def test_gelu_keeps_its_relative_accuracy_for_negative_and_tiny_inputs(device):
    x = torch.cat([torch.linspace(-6, -1, 1024), torch.logspace(-30, 0, 512), -torch.logspace(-30, 0, 512)])
    truth = x.double() * torch.special.erfc(-x.double() / math.sqrt(2)) / 2
    result = tiletune.linear_combination(x.to(device), activation="gelu")
    torch.testing.assert_close(result.cpu().double(), truth, rtol=1e-3, atol=0)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations_keep_nan_and_saturate(device, activation):
    x = torch.tensor([math.nan, math.inf, 1e30, -1e30, 0], device=device)
    result = tiletune.linear_combination(x, activation=activation)
    torch.testing.assert_close(result, x.clamp(min=0), rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "source_dtype", "out_dtype"),
    [(BF16, BF16, None), (F16, F16, None), (F32, F32, None), (F32, F16, BF16), (BF16, F32, F32)],
)
def test_any_mix_of_dtypes_is_rounded_once(device, dtype, source_dtype, out_dtype):
    acc, source = random_floats(4099, device, dtype), random_floats(4099, device, source_dtype, seed=1)
    assert_combines(acc, source, activation="silu", out_dtype=out_dtype)


@pytest.mark.parametrize("on_device", [False, True])
def test_source_is_not_read_where_beta_is_zero(device, on_device):
    acc = random_floats(1500, device)
    beta = torch.zeros((), device=device) if on_device else 0.0
    assert torch.equal(tiletune.linear_combination(acc, torch.full_like(acc, math.nan), beta=beta), acc)


@pytest.mark.parametrize("block", [16, 2048])
def test_awkward_sizes(device, block):
    for n in (0, 1, 15, 17, 255, 257, block, block + 1, 2 * block + 515):
        acc, source = random_floats(n, device, BF16), random_floats(n, device, BF16, seed=1)
        assert_combines(acc, source, config={"block": block})


@any_view
def test_awkward_strides(device, view):
    strided = view(random_floats((6, 10, 48), device, F16))
    dense = random_floats(strided.shape, device, F16, seed=1)
    assert_combines(strided, dense, config={"block": 1024})
    assert_combines(dense, strided, config={"block": 1024})


def test_an_expanded_source_is_read(device):
    assert_combines(random_floats((50, 64), device), random_floats(64, device, seed=1).expand(50, 64))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("acc", lambda x: {"acc": x.double()}),
        ("acc", lambda x: {"acc": 3.0}),
        ("source", lambda x: {"source": x[1:]}),
        ("source", lambda x: {"source": x.int()}),
        ("source", lambda x: {"source": x.to("meta")}),
        ("alpha", lambda x: {"alpha": x}),
        ("alpha", lambda x: {"alpha": "2"}),
        ("beta", lambda x: {"beta": 1.0}),
        ("activation", lambda x: {"activation": "tanh"}),
        ("out_dtype", lambda x: {"out_dtype": torch.int32}),
    ],
)
def test_a_bad_argument_is_named(device, name, arguments):
    x = random_floats(8, device)
    with pytest.raises(tiletune.InputError, match=f"^{name} "):
        tiletune.linear_combination(**{"acc": x, **arguments(x)})


@pytest.mark.gpu
def test_elements_beyond_int32(device):
    acc = random_floats(2**31 + 2**20 + 3, device, BF16)
    result = tiletune.linear_combination(acc, acc, alpha=3, beta=-1)
    assert all(torch.equal(r, 2 * a) for r, a in zip(result.split(2**28), acc.split(2**28), strict=True))


@pytest.mark.gpu
def test_strided_elements_beyond_int32(device):
    """Past 2³² too, where indices no longer fit the quick division."""
    row = random_floats(2**20 + 8, device, BF16)
    result = tiletune.linear_combination(row.expand(4097, -1), alpha=2)
    assert all(bool((part == 2 * row).all()) for part in result.split(256))
