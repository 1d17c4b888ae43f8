import copy
import math
import pickle

import pytest
import torch

from support.formats import CODES, E4M3, exact_fp8, exact_mxfp4
from tiletune import FP8, MXFP4, InputError
from tiletune.kernels.formats.fields import parse_format
from tiletune.kernels.formats.fp8 import quantize_in_torch


def same_bits(got, values, scales):
    assert torch.equal(got.values.view(torch.uint8), values.view(torch.uint8))
    assert torch.equal(got.scales, scales)


def test_an_fp8_element_is_its_value_times_its_blocks_scale():
    x = FP8(torch.full((3, 5), 2.0).to(E4M3), torch.tensor([[1.0, 2.0], [3.0, 4.0]]), (2, 4))
    wanted = torch.tensor([[2.0, 2, 2, 2, 4], [2, 2, 2, 2, 4], [6, 6, 6, 6, 8]])
    assert torch.equal(x.dequantize(torch.float32), wanted)
    assert torch.equal(x.mT.dequantize(torch.float64), wanted.T.double())
    assert (x.shape, x.mT.shape, x.mT.block) == ((3, 5), (5, 3), (4, 2))


def test_scales_are_read_as_checkpoints_hold_them():
    values, scales = torch.ones(2, 3, 4).to(E4M3), torch.tensor([0.5, 4.0])
    wanted = scales[:, None, None].expand(2, 3, 4)
    for given, block in (
        (scales, (None, None)),
        (scales[:, None], (None, None)),
        (wanted[:, :, 0].bfloat16(), (1, None)),
        (wanted[:, :1, :1].to(torch.float8_e8m0fnu), (128, 128)),
    ):
        assert torch.equal(FP8(values, given, block).dequantize(torch.float32), wanted)


def test_mxfp4_has_the_low_nibble_first_and_a_power_of_two_for_each_block():
    pairs = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    exponents = [0, 1, 100, 126, 127, 128, 200, 252, 253, 254, 255, 127, 127, 127, 127, 127]
    x = MXFP4(pairs, torch.tensor([exponents], dtype=torch.uint8))
    powers = [math.nan if e == 255 else 2.0 ** (e - 127) for e in exponents]
    wanted = [CODES[byte >> shift & 15] * powers[byte // 16] for byte in range(256) for shift in (0, 4)]
    wanted = torch.tensor([wanted], dtype=torch.float64)
    torch.testing.assert_close(x.dequantize(torch.float64), wanted, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(x.mT.dequantize(torch.float64), wanted.T, rtol=0, atol=0, equal_nan=True)
    assert (x.shape, x.mT.shape, x[None].shape) == ((1, 512), (512, 1), (1, 1, 512))


@pytest.mark.parametrize("counts", [(1, 1), (16, 2), (2, 3, 35, 5), (0, 4, 1), (3, 0), (0, 2)])
def test_mxfp4_gives_back_what_it_was_made_from_and_shares_no_memory(counts):
    torch.manual_seed(0)
    given = [torch.randint(256, size, dtype=torch.uint8) for size in ((*counts, 16), counts)]
    x, wanted = MXFP4(*given), [part.clone() for part in given]
    assert all(map(torch.equal, x.unpack(), given))
    for part in given:
        part.zero_()
    assert all(map(torch.equal, x.mT.unpack(), wanted))
    assert [part.shape for part in x.to("meta").unpack()] == [part.shape for part in wanted]


def test_mxfp4_rounds_to_the_nearest_code_and_clips_nothing():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.26, -5.1]
    x = torch.zeros(5, 32)
    x[0, :10], x[1, :2], x[3, 0], x[4, 0] = torch.tensor(ties), torch.tensor([7.9, 1.0]), math.inf, 2.0**-127
    back = MXFP4.quantize(x).dequantize(torch.float32)
    assert back[0, :10].tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6]
    assert back[1, :2].tolist() == [8, 1]
    assert not back[2].any()
    assert back[3].isnan().all()
    assert back[4, 0] == 2.0**-127
    weights = exact_mxfp4(2, 3, 64, device="cpu").dequantize(torch.bfloat16)
    assert torch.equal(MXFP4.quantize(weights).dequantize(torch.bfloat16), weights)


@pytest.mark.parametrize("block", [(128, 128), (1, 128), (1, None), (None, None), (None, 1), (3, 7)])
def test_an_fp8_scale_is_the_largest_magnitude_over_448(block, device):
    torch.manual_seed(0)
    x = torch.randn(2, 9, 140, device=device)
    made = FP8.quantize(x, block)
    assert made.scales[1, 0, 0] == (x[1, : block[0], : block[1]].abs().max().cpu() / 448).to(device)
    assert ((made.dequantize(torch.float32) - x).abs() <= x.abs() / 16 + made.scales.max() / 1024).all()


@pytest.mark.parametrize(("k", "block"), [(300, 128), (100, 24), (9000, None), (1, 128), (0, None), (0, 128)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_kernel_quantises_awkward_rows_as_torch_does(k, block, dtype, device):
    torch.manual_seed(0)
    x = (torch.randn(k, 5, device=device) * torch.tensor([1, 0, 1e-39, 1e30, 7], device=device)).to(dtype).T
    made = FP8.quantize(x, (1, block))
    assert made.shape == x.shape
    assert (made.scales > 0).all()
    if k:
        same_bits(made.to("cpu"), *quantize_in_torch(x.cpu(), (1, block)))


def test_the_kernel_rounds_to_every_fp8_value_and_ties_to_even(device):
    values = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    ties = (values[1:] + values[:-1]) / 2
    row = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1])])
    x = torch.stack([row, -row])
    same_bits(FP8.quantize(x.to(device), (1, None)).to("cpu"), x.to(E4M3), torch.ones(2, 1))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_or_infinity_spoils_its_own_block_alone(bad, device):
    x = torch.ones(2, 256, device=device)
    x[0, 5] = bad
    for block in (1, 128), (2, 128):
        back = FP8.quantize(x, block).dequantize(torch.float32)
        assert back[0, :128].isnan().all()
        assert back[:, 128:].allclose(x[:, 128:])


VALUES, BLOCKS = torch.zeros(2, 200, 256).to(E4M3), torch.zeros(2, 4, 3, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FP8(VALUES, torch.ones(2, 1, 2), (128, 128)), r"scales has shape .* must be \[2, 2, 2\]"),
        (lambda: FP8(VALUES, torch.ones(2, 2, 2).byte(), (128, 128)), "scales has dtype torch.uint8"),
        (lambda: FP8(VALUES.float(), torch.ones(2), (None, None)), "values has dtype torch.float32"),
        (lambda: FP8(VALUES, torch.ones(2, device="meta"), (None, None)), "scales is on device meta"),
        (lambda: FP8(VALUES, torch.ones(2), 128), "block must be two sizes"),
        (lambda: FP8.quantize(torch.ones(2, 2), (0, 1)), "block must be two sizes"),
        (lambda: FP8.quantize(torch.ones(2), (1, 1)), "2 dimensions or more"),
        (lambda: FP8.quantize(torch.ones(2, 2, requires_grad=True), (1, 1)), "x requires a gradient"),
        (lambda: MXFP4(BLOCKS, BLOCKS[..., 0].float()), "scales has dtype torch.float32"),
        (lambda: MXFP4(BLOCKS, BLOCKS[..., 0, 0]), r"scales has shape .* must be \[2, 4, 3\]"),
        (lambda: MXFP4(BLOCKS.flatten(-2), BLOCKS[..., 0]), r"must be \[..., N, K/32, 16\]"),
        (lambda: MXFP4.quantize(torch.ones(2, 48)), "multiple of 32"),
        (lambda: exact_fp8(4, 4, block=(1, 1), device="cpu")[0], "only by the first dimension of a stack"),
        (lambda: exact_mxfp4(4, 32, device="cpu").to(torch.float32), "use dequantize"),
        (lambda: exact_mxfp4(4, 32, device="cpu").to(torch.ones(1)), "takes a device, not a Tensor"),
        (lambda: exact_mxfp4(2, 4, 32, device="cpu")[[[0], [1]]], "only by the first dimension of a stack"),
        (lambda: exact_mxfp4(4, 32, device="cpu").dequantize(torch.int8), "dtype must be .* not torch.int8"),
        (lambda: exact_fp8(4, 4, block=(1, 1), device="cpu").dequantize("bf16"), "dtype must be"),
        (lambda: parse_format("int4"), "format must be plain, mxfp4, .* not 'int4'"),
    ],
)
def test_a_bad_operand_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_mxfp4_gives_a_checkpoints_tensors_back_after_a_move(device):
    blocks = torch.randint(256, (2, 21, 3, 16), dtype=torch.uint8)
    scales = torch.randint(255, blocks.shape[:-1], dtype=torch.uint8)
    again = MXFP4(blocks, scales).to(device).unpack()
    assert torch.equal(again[0].cpu(), blocks) and torch.equal(again[1].cpu(), scales)


@pytest.mark.parametrize("again", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_operand_can_be_copied_and_pickled(again, device):
    for x in exact_fp8(2, 5, 40, block=(2, 32), device=device).mT, exact_mxfp4(2, 5, 64, device=device).mT:
        assert torch.equal(again(x).dequantize(), x.dequantize())
        assert again(x).is_transposed
