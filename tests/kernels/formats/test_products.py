import math

import pytest
import torch

import tiletune
from support.formats import CODES, E4M3, exact_fp8, exact_mxfp4, exact_product, offsets
from support.gemm import PATHS, assert_equal, integers
from tiletune import FP8, MXFP4, InputError
from tiletune.autotune.declare.runtime import describe
from tiletune.autotune.measure.case import Case
from tiletune.autotune.measure.expectation import MismatchError
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Rows: a dtype or FP8's block. Weights: FP8's block, or MXFP4. Then whether they are stored as [G,K,N].
PAIRS = {
    "blocks": ((1, 128), (128, 128), False),
    "blocks-nn": ((1, 128), (64, 64), True),
    "rows": ((1, None), (1, None), False),
    "matrices": ((None, None), (None, None), False),
    "odd-blocks": ((3, 20), (5, 48), False),
    "weights-blocks": (BF16, (128, 128), False),
    "weights-rows": (F16, (1, None), False),
    "weights-columns": (BF16, (None, 1), True),
    "weights-f32": (F32, (128, 128), False),
    "mxfp4": (BF16, "mxfp4", False),
    "mxfp4-f16": (F16, "mxfp4", False),
    "mxfp4-nn": (BF16, "mxfp4", True),
}
WAYS = [
    None,
    *(PATHS[name] for name in ("pointers", "swapped", "split", "persistent-split")),
    PATHS["tma"] | {"block_n": 16, "block_k": 256},
]


def operands(pair, ms, n, k, device):
    torch.manual_seed(0)
    rows, weights, is_nn = PAIRS[pair]
    size = sum(ms) + 2, k
    a = exact_fp8(*size, block=rows, device=device) if isinstance(rows, tuple) else None
    a = a or integers(*size, device=device, dtype=rows)
    if weights != "mxfp4":
        b = exact_fp8(len(ms), n, k, block=weights, device=device, transposed=is_nn).mT
    else:
        b = (
            exact_mxfp4(len(ms), k, n, device=device)
            if is_nn
            else exact_mxfp4(len(ms), n, k, device=device).mT
        )
    return a, b, offsets(ms, device)


@pytest.mark.parametrize(
    ("pair", "way"),
    [
        pytest.param(pair, way, marks=[pytest.mark.gpu] if (i + way) % 3 else [])
        for i, pair in enumerate(PAIRS)
        for way in range(len(WAYS))
    ],
)
def test_awkward_sizes_are_exact_in_every_format(pair, way, device):
    n, k = {"mxfp4": (133, 160), "mxfp4-f16": (40, 96), "mxfp4-nn": (96, 75)}.get(pair, (133, 144 + way % 2))
    a, b, offs = operands(pair, [3, 0, 18] if device.type == "cpu" else [3, 0, 180, 77], n, k, device)
    bias, source = integers(len(offs), n, device=device), integers(a.shape[0], n, device=device)
    epilogue = {"bias": bias, "source": source, "alpha": 0.5, "beta": 2.0, "activation": "relu"}
    got = tiletune.grouped_gemm(a, b, offs, **epilogue, out_dtype=F32, config=WAYS[way])
    assert_equal(got, exact_product(a, b, offs, F32, **epilogue))


@pytest.mark.parametrize(("pair", "dtype"), [("blocks", BF16), ("weights-rows", F16), ("mxfp4", BF16)])
def test_a_dense_product_has_the_rows_dtype_and_follows_new_operands(pair, dtype, device):
    a, b, _ = operands(pair, [2, 2, 1], 24, 64, device)
    for group in range(3):  # the later calls repeat the first one's launch
        wanted = exact_product(a, b[group][None], offsets([7], device), dtype)
        assert_equal(tiletune.gemm(a, b[group]), wanted)


@pytest.mark.parametrize("pair", ["blocks", "weights-rows", "mxfp4"])
@pytest.mark.parametrize(("ms", "n", "k"), [([0], 32, 32), ([2], 0, 32), ([2], 32, 0)])
def test_an_empty_side_gives_zeros_or_nothing(pair, ms, n, k, device):
    a, b, offs = operands(pair, ms, n, k, device)
    assert_equal(tiletune.grouped_gemm(a, b, offs, out_dtype=F32), exact_product(a, b, offs, F32))


def assert_same(got, wanted):
    torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def test_every_fp8_value_counts_as_itself(device):
    codes = torch.zeros(256, 128, dtype=torch.uint8)
    codes[:, 0] = torch.arange(256)
    wanted, one = codes.view(E4M3).float()[:, 0], torch.ones((), device=device)
    every = FP8(codes.view(E4M3).to(device), one, (None, None))
    pick = torch.eye(1, 128, device=device)
    narrow = FP8(pick.to(E4M3), one, (None, None))
    for a in narrow, pick.bfloat16(), pick.half(), pick:
        assert_same(tiletune.gemm(a, every.mT, out_dtype=F32)[0], wanted)
    assert_same(tiletune.gemm(every, narrow.mT, out_dtype=F32)[:, 0], wanted)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_mxfp4_code_counts_as_itself_under_every_scale(dtype, device):
    """Past 252 the larger codes overflow f32, so those rows hold only codes up to 1.5."""
    pairs = torch.tensor([2 * i | (2 * i + 1) << 4 for i in range(8)] * 2, dtype=torch.uint8).repeat(
        256, 1, 1
    )
    pairs[253:] &= 0xBB
    b = MXFP4(pairs.to(device), torch.arange(256, dtype=torch.uint8, device=device)[:, None])
    codes = [[CODES[code & (11 if e >= 253 else 15)] for code in range(16)] for e in range(256)]
    powers = torch.tensor([2.0 ** (e - 127) for e in range(255)] + [math.nan], dtype=torch.float64)
    got = tiletune.gemm(torch.eye(16, 32, device=device, dtype=dtype), b.mT, out_dtype=F32)
    assert_same(got, (torch.tensor(codes) * powers[:, None]).T.float())


def test_extreme_scales_meet_and_a_nan_stays_in_its_row(device):
    a, b, offs = operands("blocks", [3], 130, 256, device)
    a.values[1], a.scales[2, 1] = 0, math.nan
    wanted = exact_product(a, b, offs, F32)
    for factor in 2.0**100, 2.0**-100:
        left, right = FP8(a.values, a.scales * factor, a.block), FP8(b.values, b.scales / factor, b.block)
        assert_same(tiletune.grouped_gemm(left, right, offs, out_dtype=F32), wanted.cpu())
    assert wanted.isnan().any(1).tolist() == [False, False, True, False, False]
    assert not wanted[1].any()


@pytest.mark.parametrize("formats", [{"format": "fp8", "a_format": "fp8"}, {"format": "mxfp4"}])
def test_the_tuner_fails_one_wrong_scale_or_one_swapped_byte(formats, device, monkeypatch):
    shape = GEMM.schema.parse({"m": 16, "n": 130, "k": 512} | formats)
    case, config = Case(GEMM, shape, device, seed=0), GEMM.complete({}, shape, describe(device))
    assert case.check(config) < 0.005
    a, b = case.arguments.args
    if isinstance(b, FP8):
        spoilt = FP8(b.values, b.scales.clone(), b.block)
        spoilt.scales[-1, -1] = b.scales[0, -1]
    else:
        plain = b.mT.dequantize(F32)
        at = 2 * int((plain[5, ::2] != plain[5, 1::2]).int().argmax())
        plain[5, at : at + 2] = plain[5, at : at + 2].flip(0)
        spoilt = MXFP4.quantize(plain).mT
    launch = GEMM.launch
    monkeypatch.setattr(GEMM, "launch", lambda _, __, **options: launch(a, spoilt, **options))
    with pytest.raises(MismatchError, match="elements are off"):
        case.check(config)


def test_the_format_is_part_of_the_shape_and_its_bytes_are_real(device):
    def shape_of(pair):
        return tiletune.explain(tiletune.grouped_gemm, *operands(pair, [2], 256, 256, device)).shape

    found = {pair: (shape_of(pair).get("a_format"), shape_of(pair)["format"]) for pair in PAIRS}
    assert found["blocks"] == ("fp8_1x128", "fp8_128x128")
    assert found["weights-rows"] == (None, "fp8_row")
    assert found["matrices"] == ("fp8_matrix", "fp8_matrix")
    assert len({shape_of(pair) for pair in PAIRS}) == len(PAIRS)
    out = 4 * 256 * 2
    assert GROUPED_GEMM.bytes(shape_of("blocks")) == 4 * (256 + 8) + 256 * 256 + 16 + out
    assert GROUPED_GEMM.bytes(shape_of("mxfp4")) == 4 * 512 + 256 * (128 + 8) + out
    sizes = {"m": 1, "n": 32, "k": 32}
    assert GEMM.schema.parse(sizes | {"format": "Plain"}) == GEMM.schema.parse(sizes)


@pytest.mark.parametrize("pair", ["weights-blocks", "weights-rows", "mxfp4", "mxfp4-f16"])
def test_the_rows_gradient_passes_through_frozen_weights(pair, device):
    a, b, offs = operands(pair, [3, 0, 5], 40, 160, device)
    gradient, bias = integers(10, 40, device=device, dtype=a.dtype), a.new_zeros(3, 40).requires_grad_()
    tiletune.grouped_gemm(a.requires_grad_(), b, offs, bias=bias).backward(gradient)
    assert_equal(a.grad, exact_product(gradient, b.mT, offs, a.dtype))
    assert_equal(bias.grad[2], gradient[3:8].sum(0))
    by_columns = a.detach()[:3].T.contiguous().T.requires_grad_()
    tiletune.gemm(by_columns, b[0]).backward(gradient[:3])
    assert_equal(by_columns.grad, a.grad[:3])


def test_quantised_calls_compile_whole(device):
    x, fp8, offs = operands("weights-blocks", [3, 5], 32, 128, device)
    mxfp4 = exact_mxfp4(32, 128, device=device)

    def both(x, values, scales):
        first = tiletune.grouped_gemm(
            FP8.quantize(x.detach(), (1, 128)), FP8(values, scales, (128, 128)), offs
        )
        return first + tiletune.gemm(x, mxfp4.mT)

    found = []
    for function in both, torch.compile(both, fullgraph=True, backend="aot_eager", dynamic=True):
        result = function(x.requires_grad_(), fp8.values, fp8.scales)
        found.append((result, *torch.autograd.grad(result.sum(), x)))
    assert_equal(*found)


def test_what_no_kernel_does_is_refused_by_name(device):
    a, b, offs = operands("blocks", [3], 32, 32, device)
    x, mxfp4 = a.dequantize(), exact_mxfp4(32, 32, device=device)
    trained = FP8(b.values, b.scales.clone().requires_grad_(), b.block)
    one_each = FP8(a.values, torch.ones(5, 32, device=device), (1, 1))
    calls = {
        "b must be FP8 too, not Tensor": lambda: tiletune.gemm(a, b.dequantize()[0]),
        "b must be FP8 too, not MXFP4": lambda: tiletune.gemm(a, mxfp4),
        "only b can be": lambda: tiletune.gemm(mxfp4, mxfp4),
        "takes rows of bf16 or f16": lambda: tiletune.gemm(x.float(), mxfp4),
        "give it with its scales": lambda: tiletune.gemm(x, b.values[0]),
        r"only as \[G,K,N\]": lambda: tiletune.grouped_gemm(x[None], b),
        r"b has shape \[32, 32\]; it must be \[16, any\]": lambda: tiletune.gemm(x[:, :16], mxfp4),
        "a quantised operand has none": lambda: tiletune.grouped_gemm(x, trained, offs),
        "must be a tensor, not FP8": lambda: tiletune.grouped_gemm_list([x], [b[0]]),
        "a.scales": lambda: tiletune.gemm(one_each, b[0], out=one_each.scales),
        "k is 48; for MXFP4": lambda: GEMM.schema.parse({"m": 1, "n": 32, "k": 48, "format": "mxfp4"}),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
