import re
from unittest import mock

import torch
import triton

import tiletune
from support.cross_compile import TARGETS, cross_compile, main_loops
from support.gemm import PATHS, STACK_PATHS, operands
from tiletune.kernels.experts.backward_steps import through_gate
from tiletune.kernels.gemm.launch import cache
from tiletune.kernels.gemm.problem import Problem

OLDER = ("3.6.", "3.7.", "3.8.")


def default_calls():
    a, b, offs = operands([700, 300], 1024, 512, "cpu")
    tiletune.grouped_gemm(a, b, offs, bias=b[:, 0].contiguous(), activation="gelu", config={"split_k": 2})
    tiletune.gemm(a.float(), b[0].float())
    tiletune.grouped_gemm_list([a, a[:8]], [b[0], b[1]])
    tiletune.grouped_gemm(a[:2], b, offs)


def hopper_calls():
    a, b, offs = operands([700, 300], 1024, 512, "cpu")
    source = torch.empty(1000, 1024, dtype=a.dtype)
    for path in ("swapped", "persistent", "dealt-split"):
        tiletune.grouped_gemm(a, b, offs, config=PATHS[path])
    epilogue = {"bias": source[0], "source": source, "beta": 1.0, "activation": "gelu"}
    tiletune.gemm(a, b[0].contiguous(), **epilogue, config=PATHS["specialised"] | {"num_stages": 4})


def backward_calls():
    """The first gathered GEMM is left out: the layer's own tests compile it."""
    a, b, offs = operands([70, 30], 32, 64, "cpu")
    tiletune.grouped_gemm(a.T, a, offs, config=STACK_PATHS["tiled"])
    index = torch.empty(len(a), dtype=torch.int32)
    with mock.patch.object(cache, "run", return_value=a):
        through_gate(
            a, b, None, None, a, a[:, :1], offs, index, index, "gelu", True, 0.0, 0.0, True, True, True
        )


def large_stack_calls():
    a, b, offs = operands([700, 300] * 8, 512, 1024, "cpu")
    index = torch.empty(len(a), dtype=torch.int32)
    cache.run(Problem(a.T, a, offs, b_index=index), True, None)
    tiletune.grouped_gemm(b.mT, b)


def prefetching_calls():
    for layout in ("nt", "tn"):
        tiletune.grouped_gemm(*operands([70, 58], 1024, 4096, "cpu", layout=layout), config=PATHS["tma"])
    a, b, offs = operands([70, 58], 60, 64, "cpu", layout="nn")
    tiletune.grouped_gemm(a, b, offs, config=PATHS["tma"])  # B's rows do not start on 16 bytes
    tiletune.grouped_gemm(a, b[..., :56], offs, config=PATHS["tma"])


def growing_calls():
    b = torch.empty(128, 1536, 2048, dtype=torch.bfloat16).mT  # Qwen3's first expert GEMM, at top-8
    for tokens in (*range(1, 101), *range(128, 12_928, 128)):
        tiletune.grouped_gemm(b.new_empty(8 * tokens, 2048), b, torch.empty(128, dtype=torch.int32))


def test_two_hundred_token_counts_share_seven_compiles():
    assert len({launch.hash for launch in cross_compile(growing_calls, ["sm_90"])["sm_90"]}) <= 7


def test_defaults_compile_and_fit_on_every_target():
    for arch, launches in cross_compile(default_calls).items():
        names = [launch.name.removesuffix("_kernel") for launch in launches]
        assert names == ["grouped", "grouped", "listed", "rowwise"]
        assert max(launch.shared_bytes for launch in launches) <= TARGETS[arch].shared_bytes


def test_a_backward_pass_compiles_and_fits_on_the_other_targets():
    for arch, launches in cross_compile(backward_calls, ["sm_80", "sm_100", "gfx942"]).items():
        names = [launch.name.removesuffix("_kernel") for launch in launches]
        assert names == ["stacked", "gate_gradient"]
        assert max(launch.shared_bytes for launch in launches) <= TARGETS[arch].shared_bytes


def test_large_stacks_keep_their_wgmmas_in_flight_and_gather_16_bytes_at_a_time():
    launches = cross_compile(large_stack_calls, ["sm_90"])["sm_90"]
    assert [launch.name for launch in launches] == ["specialised_stacked_kernel"] * 2
    for launch in launches:
        assert launch.spills == 0 and launch.shared_bytes <= TARGETS["sm_90"].shared_bytes
        assert launch.sass.count("WARPGROUP.DEPBAR.LE gsb0, 0x1") == 2
    assert [launch.sass.count("LDGSTS.E.BYPASS.128") for launch in launches] == [32, 0]


def test_hopper_paths_use_tma_and_wgmma_without_spills():
    launches = cross_compile(hopper_calls, ["sm_90"])["sm_90"]
    assert [launch.name for launch in launches] == ["grouped_kernel"] * 2 + ["specialised_kernel"] * 2
    for launch in launches:
        assert "cp.async.bulk.tensor" in launch.assembly and "wgmma" in launch.assembly
        # From Triton 3.9 on, the Gluon kernel with split-K keeps a few words of each tile on the stack.
        may_spill = launch is launches[2] and not triton.__version__.startswith(OLDER)
        assert launch.spills <= (24 if may_spill else 0)
        assert launch.shared_bytes <= TARGETS["sm_90"].shared_bytes
    loops = " ".join(main_loops(launches[2].sass))
    assert "HGMMA" in loops and not re.search(r"\b(LDL|STL)", loops)


def test_a_short_call_idles_first_and_prefetches_dense_operands_with_their_descriptors():
    launches = cross_compile(prefetching_calls, ["sm_90"])["sm_90"]
    assert launches[0].grid == (8 + 3 * 16, 1, 1)
    *dense, sliced = (launch.assembly for launch in launches)
    for assembly, count in zip(dense, (2, 1, 1), strict=True):
        descriptors = re.findall(r"\.param .* (\w+)\[128\]", assembly)
        assert len(descriptors) == count
        assert re.findall(r"mov.b64 at, (\w+);.*prefetch.tensormap", assembly) == descriptors
        assert assembly.count("prefetch.global.L2") == 2
    assert "prefetch." not in sliced
