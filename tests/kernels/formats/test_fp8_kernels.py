"""The kernels that are fast for FP8: for a few rows, for many, and for the layer's steps."""

import math

import pytest
import torch

import tiletune
from support.experts import WAYS, layer_of
from support.formats import E4M3, exact_fp8, exact_product, offsets
from support.gemm import assert_equal, integers
from tiletune import FP8, InputError
from tiletune.autotune.values.records import Device
from tiletune.kernels.experts import reference
from tiletune.kernels.formats.fp8 import quantize_in_torch
from tiletune.kernels.gemm.launch.launcher import Launcher, make_plan
from tiletune.kernels.gemm.problem import Gate, Problem
from tiletune.kernels.gemm.schedules import Knobs
from tiletune.kernels.gemm.schema import GROUPED
from tiletune.kernels.gemm.tuning import choices

BF16, F32 = torch.bfloat16, torch.float32
BLOCKS = {
    "blocks": ((1, 128), (128, 128)),
    "rows": ((1, None), (1, None)),
    "matrices": ((None, None), (None, None)),
    "long": ((3, 256), (256, 384)),
}
IN_WAVES = {
    "wide": Knobs(128, 256, 128, 1, 8, 4, 8, False, True, "specialised"),
    "narrow": Knobs(128, 128, 128, 1, 8, 6, 8, False, True, "specialised"),
    "dealt-split": Knobs(128, 256, 128, 3, 8, 2, 4, False, True, "dealt"),
    "lockstep-split": Knobs(128, 128, 128, 4, 8, 3, 8, False, True, "lockstep"),
}


def operands(rows, weights, ms, n, k, device):
    torch.manual_seed(0)
    size = sum(ms) + 2, k
    a = exact_fp8(*size, block=rows, device=device) if isinstance(rows, tuple) else None
    b = exact_fp8(len(ms), n, k, block=weights, device=device).mT
    return a or integers(*size, device=device, dtype=rows), b, offsets(ms, device)


def with_epilogue(a, b, offs):
    n, device = b.shape[-1], offs.device
    bias, source = integers(len(offs), n, device=device), integers(a.shape[0], n, device=device)
    return {"bias": bias, "source": source, "alpha": 0.5, "beta": 2.0, "activation": "relu"}


@pytest.mark.parametrize(
    ("rows", "weights"), [((1, 128), (8, 32)), ((2, 48), (3, None)), (BF16, (None, 128)), (F32, (1, 16))]
)
def test_rowwise_is_exact_under_awkward_scales_that_hold_for_a_run(rows, weights, device):
    a, b, offs = operands(rows, weights, [0, 2, 0, 1], 11, 272, device)
    config, epilogue = (
        {"schedule": "rowwise", "block_n": 8, "block_k": 256, "num_stages": 2},
        with_epilogue(a, b, offs),
    )
    got = tiletune.grouped_gemm(a, b, offs, **epilogue, out_dtype=F32, config=config)
    assert_equal(got, exact_product(a, b, offs, F32, **epilogue))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("blocks", "sides"), [("blocks", (16, 1024, 4)), ("rows", (32, 256, 2)), ("long", (16, 256, 1))]
)
def test_a_few_awkward_rows_are_exact_on_the_tensor_cores(blocks, sides, device):
    knobs = Knobs(1, *sides[:2], 1, sides[2], 2, 8, False, False, "rowwise")
    for n, k in (5, 16), (300, 1200):
        a, b, offs = operands(*BLOCKS[blocks], [0, 2, 0, 1, 0], n, k, device)
        epilogue = with_epilogue(a, b, offs)
        problem = Problem(a, b, offs, **epilogue, out=a.values.new_empty(5, n, dtype=F32))
        assert make_plan(problem, knobs).kernel.__name__ == "rowwise_mma_kernel"
        got = tiletune.grouped_gemm(a, b, offs, **epilogue, out_dtype=F32, config=knobs._asdict())
        assert_equal(got, exact_product(a, b, offs, F32, **epilogue))
    offs[2] = 0
    assert tiletune.grouped_gemm(a, b, offs, config=knobs._asdict()).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("blocks", "way", "dtype"),
    [
        *(("blocks", way, BF16) for way in IN_WAVES),
        ("blocks", "wide", F32),
        ("rows", "wide", BF16),
        ("rows", "lockstep-split", F32),
        ("matrices", "narrow", torch.float16),
        ("long", "dealt-split", BF16),
    ],
)
def test_many_awkward_rows_are_exact_in_waves(blocks, way, dtype, device):
    """N ends in each half of a tile, and the last case takes more than one wave."""
    for ms, n, k in ([3, 0, 180, 65], 72, 16), ([64, 129], 392, 656), ([700, 1, 0, 1000, 290], 2264, 400):
        a, b, offs = operands(*BLOCKS[blocks], ms, n, k, device)
        a, epilogue = (
            FP8(a.values, a.scales.T.contiguous().T, a.block) if n == 392 else a,
            with_epilogue(a, b, offs),
        )
        problem = Problem(a, b, offs, **epilogue, out=a.values.new_empty(a.shape[0], n, dtype=dtype))
        assert make_plan(problem, IN_WAVES[way]).kernel.__name__ == "scaled_kernel"
        for _ in range(2):  # the second repeats the first one's launch
            got = tiletune.grouped_gemm(
                a, b, offs, **epilogue, out_dtype=dtype, config=IN_WAVES[way]._asdict()
            )
            assert_equal(got, exact_product(a, b, offs, dtype, **epilogue))


@pytest.mark.gpu
def test_a_dense_product_in_waves_keeps_a_nan_in_its_row(device):
    a, b, offs = operands(*BLOCKS["blocks"], [20_000], 256, 256, device)
    a.scales[5, 1] = math.nan
    got = tiletune.gemm(a, b[0], config=IN_WAVES["wide"]._asdict())
    torch.testing.assert_close(got, exact_product(a, b, offs + 2, BF16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "n", "gate"),
    [
        ((128, 128), 256, Gate("relu", False, 0.0, 0.0)),
        ((1, None), 144, Gate("relu", True, 0.0, 0.0)),
        ((128, 128), 336, None),
    ],
)
def test_a_gemm_quantises_gathered_rows_results_as_a_launch_of_its_own_does(weights, n, gate, device):
    a, b, offs = operands((1, 128), weights, [100, 0, 170], n * (2 if gate else 1), 272, device)
    a.values[0] = 0
    rows = torch.randint(50, (270,), dtype=torch.int32, device=device)
    before = exact_product(a.dequantize(F32)[rows], b, offs, F32)
    if gate:
        gates, ups = (before[:, ::2], before[:, 1::2]) if gate.interleaved else before.chunk(2, 1)
        before = gates.relu() * ups
    values, scales = quantize_in_torch(before, (1, 128))
    got = torch.empty_like(values, dtype=E4M3).contiguous(), torch.empty_like(scales)
    problem = Problem(a, b, offs, rows=rows, gate=gate, out=got[0], out_scales=got[1])
    Launcher(problem, IN_WAVES["wide"]._asdict()).run(problem)
    assert_equal((got[0].float(), got[1]), (values.float(), scales))


def in_waves(way, **switches):
    knobs = {knob: value for knob, value in IN_WAVES[way]._asdict().items() if knob != "swap"}
    return {f"{step}_{knob}": value for step in ("up", "down") for knob, value in knobs.items()} | switches


FEW = {"tokens": 1, "experts": 4, "top_k": 3, "hidden": 144, "width": 16}
MANY = {"tokens": 900, "hidden": 400, "width": 256}
OSS = {"activation": "clamped_swiglu", "interleaved": True, "bias": True}
LAYERS = {
    "unsorted": (FEW | {"format": "fp8_16x32", "bias": True}, WAYS["unsorted"]),
    "unsorted-weights": (FEW | OSS | {"format": "fp8_row", "quantize_rows": False}, WAYS["unsorted"]),
    "unsorted-ungated": (FEW | {"tokens": 2, "experts": 16, "width": 400, "gated": False}, {"sort": False}),
    "unsorted-default": (FEW | {"hidden": 2048, "width": 768}, None),
    "unsorted-prefetching": (
        FEW | {"hidden": 1040},
        WAYS["unsorted"] | {"up_num_stages": 2, "down_num_stages": 2},
    ),
    "fused": (MANY | {"bias": True}, in_waves("wide")),
    "fused-split": (MANY | {"dtype": torch.float16}, in_waves("dealt-split")),
    "fused-rows": (MANY | OSS | {"format": "fp8_row", "width": 144}, in_waves("wide", gather=False)),
    "narrow": (MANY | {"width": 192}, in_waves("narrow")),
    "unfused": (MANY, in_waves("wide", fuse=False, chain=False)),
    "handed-on": (MANY | {"width": 144}, in_waves("wide")),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (i > 1)) for i, name in enumerate(LAYERS)]
)
def test_an_fp8_layer_is_right_its_own_ways(name, device):
    fields, config = LAYERS[name]
    args, options = layer_of(device, **{"format": "fp8"} | fields)
    args[3][0, 0] = -1
    exact = reference.experts(args[0].double(), *args[1:], **options)
    for _ in range(2 if device.type == "cuda" else 1):  # there the second repeats the first one's launches
        got = tiletune.experts(*args, **options, config=config)
        errors, bound = (got - exact).norm(dim=1) / exact.norm(dim=1), 2 * torch.finfo(BF16).eps
        # The tensor cores' sums are short of bits, which may tip one of the gate's results to the next value.
        assert errors.median() <= bound / 2
        assert errors.max() <= (bound if name.startswith("unsorted") else 1 / 16)


@pytest.mark.parametrize(
    ("rows", "weights", "config", "message"),
    [
        (BF16, (128, 128), {"schedule": "dealt"}, "needs FP8 rows with FP8 weights"),
        ((1, 128), (64, 128), {"schedule": "dealt"}, "in blocks that 128 divides"),
        ((1, 128), (128, 128), {"schedule": "dealt", "block_k": 64}, "needs block_k to be 128"),
        ((1, 24), (128, 128), {"schedule": "rowwise"}, "a multiple of 16"),
    ],
)
def test_a_schedule_refuses_scales_that_it_cannot_apply(rows, weights, config, message, device):
    with pytest.raises(InputError, match=message):
        tiletune.grouped_gemm(*operands(rows, weights, [0, 0], 16, 128, device), config=config)


def test_the_default_follows_the_rows_of_a_group():
    def schedule(rows, arch="sm_90"):
        shape = GROUPED.parse(
            {"groups": 64, "m": rows, "n": 2048, "k": 4096, "format": "fp8", "a_format": "fp8"}
        )
        return choices.default(shape, Device("a GPU", arch, 132), {})["schedule"]

    assert [schedule(rows) for rows in (4, 64, 30_000)] == ["rowwise", "tiled", "specialised"]
    assert schedule(30_000, "sm_80") == "tiled"
