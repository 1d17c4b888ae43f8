"""The forms of `grouped_gemm` that cut K, cut N, or cut nothing."""

import itertools

import pytest
import torch

import tiletune
from support.gemm import DTYPES, EVERY_STACK_PATH, LAYOUTS, STACK_PATHS, assert_equal, integers, of_any_form
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem

FORMS = ("cuts_k", "cuts_n", "batched")


def arguments(form, sizes, m, n, k, device, dtype=torch.bfloat16, layout="tn", spare=0):
    """`sizes` are the groups' own, along the side that the form cuts."""
    torch.manual_seed(0)
    groups, cut = len(sizes), sum(sizes) + spare
    shapes = {
        "cuts_k": ((m, cut), (cut, n)),
        "cuts_n": ((groups, m, k), (k, cut)),
        "batched": ((groups, m, k), (groups, k, n)),
    }[form]
    a, b = (
        integers(*shape, device=device, dtype=dtype, transposed=letter == "t")
        for shape, letter in zip(shapes, layout, strict=True)
    )
    offs = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)
    return a, b, None if form == "batched" else offs


def sides_for(device):
    """M and N. A GPU gets several tiles each way."""
    return (200, 264) if device.type == "cuda" else (40, 24)


def check(a, b, offs, config=None, **epilogue):
    got = tiletune.grouped_gemm(a, b, offs, config=config, **epilogue)
    dtype = epilogue.pop("out_dtype", a.dtype)
    assert_equal(got, of_any_form(a, b, offs, **epilogue).to(dtype))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("layout", "dtype"), list(zip(LAYOUTS, ["bf16", "f16", "bf16", "f32"], strict=True)))
@pytest.mark.parametrize(("m", "n", "k", "spare"), [(16, 32, 64, 6), (19, 7, 33, 3)], ids=["aligned", "odd"])
def test_every_layout_with_empty_groups_and_spare_places(device, form, layout, dtype, m, n, k, spare):
    check(*arguments(form, [0, 3, 2, 0, 45, 16, 0], m, n, k, device, DTYPES[dtype], layout, spare))


@pytest.mark.parametrize("form", FORMS)
def test_slices_of_larger_tensors(device, form):
    a, b, offs = arguments(form, [8, 0, 11], 32, 48, 64, device, layout="nt", spare=21)
    check(a[..., ::2, 1::2], b[..., 1::2, :-8], offs)


@pytest.mark.parametrize("config", EVERY_STACK_PATH)
def test_what_lies_outside_a_groups_stretch_of_k_is_never_read(device, config):
    a, b, offs = arguments("cuts_k", [0, 70, 1, 130, 0, 64], *sides_for(device), 0, device, spare=7)
    a[:, 70], b[70], a[:, -7:], b[-7:] = (torch.nan,) * 4
    got, wanted = tiletune.grouped_gemm(a, b, offs, config=config), of_any_form(a, b, offs).to(a.dtype)
    assert got[2].isnan().all()
    assert_equal(got[[0, 1, 3, 4, 5]], wanted[[0, 1, 3, 4, 5]])


@pytest.mark.parametrize("config", EVERY_STACK_PATH)
@pytest.mark.parametrize("side", "ab")
def test_an_operand_is_gathered_along_k(device, config, side):
    a, b, offs = arguments("cuts_k", [5, 0, 140], *sides_for(device), 0, device, spare=3)
    index = torch.randint(40, (148,), dtype=torch.int32, device=device)
    index[-3:] = 2**30  # past the last offset
    a, b = (a[:, :40], b) if side == "a" else (a, b[:40])
    got = cache.run(Problem(a, b, offs, **{f"{side}_index": index}), True, config)
    a, b = (a[:, index[:-3]], b) if side == "a" else (a, b[index[:-3]])
    assert_equal(got, of_any_form(a, b, offs).to(a.dtype))


@pytest.mark.parametrize(
    ("form", "path"),
    [("cuts_n", None), *itertools.product(["cuts_k", "batched"], ["split", "specialised"])],
)
def test_the_epilogue_has_a_bias_and_factors_for_each_group(device, form, path):
    a, b, offs = arguments(form, [30, 0, 50], 24, 40, 80, device, layout="nt" if form == "batched" else "tn")
    source = integers(*of_any_form(a, b, offs).shape, device=device, dtype=torch.float32)
    epilogue = {
        "bias": integers(3, 24 if form == "cuts_n" else 40, device=device),
        "alpha": torch.tensor([1.0, 2.0, -0.5], device=device),
        "beta": torch.tensor([0.0, 1.0, 3.0], device=device),
        "activation": "relu",
    }
    check(a, b, offs, STACK_PATHS.get(path), source=source, out_dtype=torch.float32, **epilogue)
    wanted = of_any_form(a, b, offs, source=source, beta=1.0).float()
    assert (
        tiletune.grouped_gemm(a, b, offs, source=source, beta=1.0, out=source, config=STACK_PATHS.get(path))
        is source
    )
    assert_equal(source, wanted)


@pytest.mark.parametrize("path", ["tiled", "split", "short"])
def test_offsets_are_clamped_and_one_that_falls_makes_its_group_nan(device, path):
    a, b, _ = arguments("cuts_k", [96], 16, 16, 0, device)
    offs = torch.tensor([40, 8, 90, 2**31 - 1, -5, 3], dtype=torch.int32, device=device)
    got = tiletune.grouped_gemm(a, b, offs, config=STACK_PATHS[path])
    assert got[[1, 4, 5]].isnan().all()
    for group, stretch in ((0, slice(40)), (2, slice(8, 90)), (3, slice(90, None))):
        assert_equal(got[group], (a[:, stretch].double() @ b[stretch].double()).to(a.dtype))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("size", "m", "n", "k"), [(0, 8, 8, 0), (4, 0, 8, 8)])
def test_empty_sides(device, form, size, m, n, k):
    check(*arguments(form, [size, size], m, n, k, device))


def test_a_call_like_the_last_reads_its_own_alpha(device):
    for alpha in (1.0, 2.0, 1, 3, 1.0):
        check(*arguments("cuts_k", [9, 7], 16, 16, 0, device), STACK_PATHS["specialised"], alpha=alpha)


@pytest.mark.parametrize(
    ("form", "kernel", "sides"),
    [
        ("cuts_k", "grouped_gemm_ragged_k", (16, 24, 12)),
        ("cuts_n", "grouped_gemm", (12, 16, 32)),
        ("batched", "grouped_gemm_batched", (16, 24, 32)),
    ],
)
def test_each_form_is_explained_by_its_own_kernel(device, form, kernel, sides):
    explained = tiletune.explain(tiletune.grouped_gemm, *arguments(form, [5, 7], 16, 24, 32, device))
    assert (explained.kernel, tuple(explained.shape[side] for side in "mnk")) == (kernel, sides)


@pytest.mark.parametrize(
    ("form", "change", "named"),
    [
        ("cuts_k", lambda a, b, offs: {"offs": None}, "offs must be a tensor"),
        ("cuts_k", lambda a, b, offs: {"offs": offs[:0]}, "offs has 0 groups"),
        ("cuts_k", lambda a, b, offs: {"b": b[1:]}, "b has shape"),
        (
            "cuts_k",
            lambda a, b, offs: {"source": a[:, :1].expand(16, 24)},
            r"source has shape .* \[2, 16, 24\]",
        ),
        (
            "cuts_k",
            lambda a, b, offs: {"config": {"schedule": "persistent"}},
            "must be tiled or special",
        ),
        (
            "cuts_k",
            lambda a, b, offs: {"config": {"schedule": "specialised", "split_k": 2}},
            "split_k to be 1",
        ),
        ("cuts_n", lambda a, b, offs: {"offs": offs[:1]}, "offs has shape"),
        ("cuts_n", lambda a, b, offs: {"bias": a[:, 0]}, r"bias has shape .* \[2, 16\]"),
        ("batched", lambda a, b, offs: {"b": b[:1]}, "b has shape"),
        ("batched", lambda a, b, offs: {"offs": a[:, 0, 0].int()}, "offs must be None"),
    ],
)
def test_a_bad_argument_is_named(device, form, change, named):
    a, b, offs = arguments(form, [5, 7], 16, 24, 32, device)
    with pytest.raises(tiletune.InputError, match=named):
        tiletune.grouped_gemm(**{"a": a, "b": b, "offs": offs} | change(a, b, offs))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_many_tiles_of_a_batch(device, layout):
    check(*arguments("batched", [0] * 9, 520, 776, 328, device, torch.float16, layout))


@pytest.mark.gpu
@pytest.mark.parametrize("config", EVERY_STACK_PATH)
def test_a_graph_of_many_short_and_empty_tiles_replays_with_new_offsets(device, config):
    a, b, offs = arguments("cuts_k", [0, 0, 1, 700, 0, 33, 64, 0, 0, 129] * 4, 584, 776, 0, device)
    tiletune.grouped_gemm(a, b, offs, config=config)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = tiletune.grouped_gemm(a, b, offs, config=config)
    for _ in range(3):
        graph.replay()
        assert_equal(out, of_any_form(a, b, offs).to(a.dtype))
        offs.copy_(torch.randint_like(offs, len(b)).sort().values)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["tiled", "specialised"])
def test_a_result_of_more_than_2_to_the_31_elements(device, path):
    a, b, offs = arguments("cuts_k", [0] * 32 + [24], 8192, 8192, 0, device)
    out = tiletune.grouped_gemm(a, b, offs, config=STACK_PATHS[path])
    assert not out[:-1].any()
    assert_equal(out[-1], (a.float() @ b.float()).to(a.dtype))
