import torch

import tiletune
from support.cross_compile import TARGETS, cross_compile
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
