import re

import torch

import tiletune
from support.cross_compile import TARGETS, cross_compile, main_loops
from support.experts import layer_of
from support.formats import exact_fp8, exact_mxfp4
from tiletune.kernels.formats.rows import quantize_rows

PORTABLE = {"schedule": "tiled", "block_m": 64, "block_n": 64, "num_stages": 2}


def calls():
    x = torch.empty(64, 256, dtype=torch.bfloat16)
    rows = exact_fp8(64, 256, block=(1, 128), device="cpu")
    tiletune.gemm(rows, exact_fp8(128, 256, block=(128, 128), device="cpu").mT, config=PORTABLE)
    tiletune.gemm(x, exact_mxfp4(128, 256, device="cpu").mT, config=PORTABLE)
    quantize_rows(x, 128)


def test_every_gpu_compiles_both_formats_and_only_one_with_fp8_units_names_them():
    for arch, (fp8, mxfp4, rows) in cross_compile(calls, ["sm_80", "sm_90", "gfx942"]).items():
        assert max(fp8.shared_bytes, mxfp4.shared_bytes) <= TARGETS[arch].shared_bytes
        assert ("e4m3.e4m3" in fp8.assembly) == ("e4m3" in rows.assembly) == (arch == "sm_90")


def fp8_layer_calls():
    args, _ = layer_of("cpu", format="fp8", tokens=1, experts=4, hidden=2048, width=256)
    tiletune.experts(*args)
    x, gate_up, down, ids, weights = args
    tiletune.experts(x.new_empty(9000, 2048), gate_up, down, ids.repeat(9000, 1), weights.repeat(9000, 1))


def test_the_fp8_layer_keeps_its_sums_in_registers():
    launches = cross_compile(fp8_layer_calls, ["sm_90"])["sm_90"]
    up, down, *_, quantize, first, second, _ = launches
    names = [launch.name for launch in (up, down, quantize, first, second)]
    assert names == ["_up_fp8", "_down_fp8", "_quantize", "scaled_kernel", "scaled_kernel"]
    assert max(up.shared_bytes, down.shared_bytes) <= 512  # only their sums pass between warps
    for launch in first, second:
        assert launch.shared_bytes <= TARGETS["sm_90"].shared_bytes
        loops = " ".join(main_loops(launch.sass))
        assert (loops.count("QGMMA.64x128x32"), loops.count("FFMA")) == (16, 256)
        assert not re.search(r"\b(LDL|STL)", loops)


def decoding_calls():
    x, ids = torch.empty(1, 256, dtype=torch.bfloat16), torch.zeros(1, 4, dtype=torch.int64)
    gate_up, down = exact_mxfp4(8, 256, 256, device="cpu"), exact_mxfp4(8, 256, 128, device="cpu")
    tiletune.experts(x, gate_up, down, ids, ids.float())
    tiletune.gemm(x, gate_up[0].mT)
    staged = {"schedule": "staged", "block_m": 128, "block_n": 256, "block_k": 64, "split_k": 1}
    tiletune.gemm(x, gate_up[0].mT, config=staged)


def test_mxfp4_is_decoded_in_registers_and_a_step_has_its_products_in_flight_together():
    *few, staged = launches = cross_compile(decoding_calls, ["sm_90"])["sm_90"]
    assert [k.name for k in launches] == ["_up_mxfp4", "_down_mxfp4", "direct_kernel", "staged_kernel"]
    assert [k.spills for k in launches] == [0] * 4
    assert all("HMMA" in k.sass and "LDG.E.NA.128" in k.sass for k in few)
    assert staged.shared_bytes <= TARGETS["sm_90"].shared_bytes
    assert 0 < 4 * staged.sass.count("WARPGROUP.DEPBAR") <= staged.sass.count("HGMMA")
