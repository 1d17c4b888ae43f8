import pytest
import torch

import tiletune
from support.gemm import DTYPES, EVERY_PATH, LAYOUTS, PATHS, assert_equal, expected, integers, operands
from tiletune.autotune.declare.runtime import describe
from tiletune.autotune.measure.case import Case
from tiletune.kernels.common import launching
from tiletune.kernels.gemm.launch import portable, variants
from tiletune.kernels.gemm.tunable import GROUPED_GEMM

SPLITS = [1, 2, 3, 4, 5, 8]
CASES = {
    "tiny": ([2, 1], 768, 544, SPLITS),
    "small": ([2, 1, 3, 4, 5], 768, 544, SPLITS),
    "mid": ([167, 183, 177, 153, 139, 204], 768, 544, SPLITS),
    "regular": ([64, 128, 256], 768, 320, SPLITS),
    "padded": ([127, 150, 188, 210], 136, 280, SPLITS),
    "largek": ([188, 210], 768, 4096, [32, 64]),
}
TWINS = {
    "tiny": CASES["tiny"],
    "small": ([2, 1, 3, 4, 5], 128, 544, SPLITS),
    "mid": ([67, 83, 77], 96, 272, SPLITS),
    "regular": ([64, 128], 128, 320, SPLITS),
    "padded": ([27, 50, 88], 136, 280, SPLITS),
    "largek": ([18, 21], 48, 4096, [32, 64]),
}
every_path = pytest.mark.parametrize("config", EVERY_PATH)


def check_random(device, config, **fields):
    shape = GROUPED_GEMM.schema.parse(fields)
    case = Case(GROUPED_GEMM, shape, device, seed=0)
    assert case.check(GROUPED_GEMM.complete(config, shape, describe(device))) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_listed_cases_at_their_stated_size(device, dtype, layout, name):
    ms, n, k, splits = CASES[name]
    a, b, offs = operands(ms, n, k, device, DTYPES[dtype], layout)
    wanted = expected(a, b, offs)
    for split in splits:
        config = {
            "split_k": split,
            "block_m": 64,
            "block_n": 64,
            "block_k": 32,
            "num_stages": 3,
            "swap": False,
        }
        assert_equal(tiletune.grouped_gemm(a, b, offs, config=config), wanted)
        check_random(device, config, ms=ms, n=n, k=k, dtype=dtype, layout=layout)


@pytest.mark.parametrize("name", TWINS)
def test_listed_cases_are_exact_for_every_split(device, name):
    ms, n, k, splits = TWINS[name]
    a, b, offs = operands(ms, n, k, device)
    for split in splits:
        config = {"split_k": split, "block_m": 128, "block_n": 256 if n > 256 else 128, "block_k": 64}
        assert_equal(tiletune.grouped_gemm(a, b, offs, config=config), expected(a, b, offs))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout_is_within_a_tight_bound(device, dtype, layout):
    check_random(device, {"split_k": 2}, ms=[19, 0, 45], n=72, k=136, dtype=dtype, layout=layout)


@every_path
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_awkward_empty_groups_and_spare_rows(device, config, layout):
    a, b, offs = operands([0, 131, 0, 1, 66, 0], 264, 104, device, layout=layout, spare_rows=19)
    out = torch.full((217, 264), torch.nan, device=device, dtype=a.dtype)
    assert tiletune.grouped_gemm(a, b, offs, out=out, config=config) is out
    assert_equal(out, expected(a, b, offs))


@every_path
def test_awkward_epilogue_is_applied_once_to_the_whole_sum(device, config):
    a, b, offs = operands([70, 3, 130], 136, 104, device, spare_rows=2)
    source = integers(205, 136, device=device, dtype=torch.float32)
    source[70:73] = torch.nan
    epilogue = {
        "bias": integers(3, 136, device=device),
        "source": source,
        "alpha": torch.tensor([0.5, 2.0, -1.0], device=device),
        "beta": torch.tensor([1.0, 0.0, 4.0], device=device),
        "activation": "relu",
        "out_dtype": torch.float32,
    }
    wanted = expected(a, b, offs, **epilogue)
    assert_equal(tiletune.grouped_gemm(a, b, offs, **epilogue, out=source, config=config), wanted)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("path", ["split", "specialised"])
def test_activations(device, activation, path):
    check_random(device, PATHS[path], ms=[40, 9], n=64, k=96, activation=activation, bias=True, source=True)


@pytest.mark.parametrize("path", ["pointers", "swapped", "split", "specialised"])
def test_awkward_sizes_and_strides(device, path):
    a, b, offs = operands([5, 37], 2 * 35 + 1, 3 * 23, device)
    a, b = a[:, 1::3], b[:, 1::3, 1::2]
    out = torch.zeros(35, 42, device=device, dtype=a.dtype).T
    tiletune.grouped_gemm(a, b, offs.repeat_interleave(2)[::2], out=out, config=PATHS[path])
    assert_equal(out, expected(a, b, offs))


@every_path
def test_awkward_columns_beside_a_sliced_output_are_left_alone(device, config):
    a, b, offs = operands([70, 3], 68, 104, device)
    whole = torch.full((73, 128), 7.0, device=device, dtype=a.dtype)
    tiletune.grouped_gemm(a, b, offs, out=whole[:, :68], config=config)
    assert_equal(whole[:, :68], expected(a, b, offs))
    assert (whole[:, 68:] == 7).all()


@pytest.mark.parametrize(("ms", "n", "k"), [([0, 0], 8, 8), ([3, 2], 0, 8), ([3, 2], 8, 0), ([1], 1, 1)])
def test_awkward_empty_tensors(device, ms, n, k):
    a, b, offs = operands(ms, n, k, device)
    bias = integers(len(ms), n, device=device)
    assert_equal(tiletune.grouped_gemm(a, b, offs, bias=bias), expected(a, b, offs, bias=bias))


@every_path
def test_awkward_offsets_that_fall_give_nan_in_every_row_and_nowhere_else(device, config):
    a, b, _ = operands([10, 10, 10, 10], 64, 64, device)
    for ends in ([12, 3, 20, 5], [30, 5, 40, 2**31 - 1], [-9, 900, -(2**31), 12], [-1, 9, 9, 40]):
        whole = torch.full((120, 64), 7.0, device=device, dtype=a.dtype)
        offs = torch.tensor(ends, dtype=torch.int32, device=device)
        tiletune.grouped_gemm(a, b, offs, out=whole[40:80], config=config)
        assert (whole[:40] == 7).all() and whole[40:80].isnan().all() and (whole[80:] == 7).all()


@every_path
def test_awkward_offsets_past_the_end_are_clamped(device, config):
    a, b, offs = operands([10, 30, 0, 0], 64, 64, device)
    past = torch.tensor([10, 41, 900, 2**31 - 1], dtype=torch.int32, device=device)
    assert_equal(tiletune.grouped_gemm(a, b, past, config=config), expected(a, b, offs))


@pytest.mark.parametrize("split", [1, 2])
def test_awkward_one_wave_with_any_number_of_idle_programs(device, monkeypatch, split):
    for module in (portable, variants):
        monkeypatch.setattr(module, "multiprocessors", lambda _: 132)
    config = PATHS["swapped"] | {"split_k": split}
    for ms in ([17, 17, 1, 14], [16, 16, 16, 1], [0, 49, 0, 0], [0, 0, 5, 0], [0, 0, 0, 0]):
        a, b, offs = operands(ms, 136, 88, device, spare_rows=49 - sum(ms))
        out = torch.full((49, 136), torch.nan, device=device, dtype=a.dtype)
        assert_equal(tiletune.grouped_gemm(a, b, offs, out=out, config=config), expected(a, b, offs))


@pytest.mark.parametrize("path", ["split", "persistent-split", pytest.param("dealt", marks=pytest.mark.gpu)])
def test_awkward_rows_spread_over_tiles_are_each_written_once(device, path):
    height = PATHS[path]["block_m"]
    a, b, offs = operands([height + 1, 2 * height - 1, 2 * height + 3, height], 24, 72, device)
    out = integers(a.shape[0], 24, device=device)
    wanted = expected(a, b, offs, source=out.double(), beta=1.0)
    assert_equal(tiletune.grouped_gemm(a, b, offs, source=out, beta=1.0, out=out, config=PATHS[path]), wanted)


def test_a_nan_in_one_group_stays_there(device):
    a, b, offs = operands([5, 6], 24, 40, device, layout="nn")
    a[5:], b[1] = torch.nan, torch.nan
    assert_equal(tiletune.grouped_gemm(a, b, offs, config=PATHS["tma"])[:5], expected(a, b, offs)[:5])


@pytest.mark.parametrize("path", ["swapped", pytest.param("lockstep", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("groups", [33, 300, 1100])
def test_awkward_more_groups_than_a_warp_has_lanes(device, groups, path):
    ms = [0] * groups
    ms[0], ms[7], ms[8], ms[groups // 2], ms[-2], ms[-1] = 1, 17, 2, 1, 3, 1
    a, b, offs = operands(ms, 16, 16, device, spare_rows=1)
    assert_equal(tiletune.grouped_gemm(a, b, offs, config=PATHS[path]), expected(a, b, offs))
    offs[groups // 2 + 1] -= 1
    assert tiletune.grouped_gemm(a, b, offs, config=PATHS[path]).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["specialised", "dealt-split", "lockstep-split"])
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_awkward_last_column_tiles_add_to_their_source_once(device, layout, path):
    for n in (8, 72, 264, 320, 384, 440, 512):
        a, b, offs = operands([200, 9], n, 200, device, layout=layout)
        source = integers(209, n, device=device)
        wanted = expected(a, b, offs, source=source, beta=1.0)
        tiletune.grouped_gemm(a, b, offs, source=source, beta=1.0, out=source, config=PATHS[path])
        assert_equal(source, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["persistent-split", "dealt-split", "lockstep-split"])
def test_a_last_wave_of_any_size_is_right(device, path):
    config, programs = PATHS[path], describe(device).multiprocessors
    for left in (0, 1, programs // 3, programs // 2, programs // 2 + 1):
        a, b, offs = operands([config["block_m"] * (2 * programs + left) - 5], config["block_n"], 328, device)
        assert_equal(tiletune.grouped_gemm(a, b, offs, config=config), expected(a, b, offs))


@pytest.mark.gpu
@every_path
def test_many_tiles_repeat_bit_for_bit(device, config):
    a, b, offs = operands([1500, 40, 0, 2777, 129, 64], 2056, 520, device)
    assert_equal(tiletune.grouped_gemm(a, b, offs, config=config), expected(a, b, offs))
    a, b = a.normal_(), b.normal_()
    first = tiletune.grouped_gemm(a, b, offs, config=config)
    assert all(torch.equal(first, tiletune.grouped_gemm(a, b, offs, config=config)) for _ in range(50))


@pytest.mark.gpu
def test_f32_follows_torchs_tf32_setting(device, monkeypatch):
    a, b, offs = (
        x.normal_() if x.is_floating_point() else x for x in operands([64], 64, 256, device, torch.float32)
    )
    errors = {}
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = (tiletune.grouped_gemm(a, b, offs) - expected(a, b, offs)).abs().max()
    assert errors["ieee"] < 2e-4 < 2e-3 < errors["tf32"] < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["pointers", "specialised", "lockstep-split"])
@pytest.mark.parametrize(("ms", "n", "k"), [([2**21, 77], 1032, 1032), ([3] * 32 + [70], 8192, 8192)])
def test_beyond_int32(device, path, ms, n, k):
    a, b, offs = operands(ms, n, k, device)
    assert max(a.numel(), b.numel()) > 2**31
    out = tiletune.grouped_gemm(a, b, offs, config=PATHS[path])
    for group, rows in ((0, slice(ms[0] - 3, ms[0])), (-1, slice(-ms[-1], None))):
        assert_equal(out[rows], (a[rows].double() @ b[group].double()).to(a.dtype))


@pytest.mark.parametrize("path", ["split", "specialised"])
def test_a_triton_release_that_was_not_tested_gives_the_same_result(device, monkeypatch, path):
    a, b, offs = operands([70, 0, 9], 64, 128, device)
    monkeypatch.setattr(launching, "is_tested_triton", lambda _: False)
    for _ in range(2):
        assert_equal(GROUPED_GEMM(a, b, offs, config=PATHS[path]), expected(a, b, offs))
