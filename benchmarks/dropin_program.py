"""The program that dropin.py runs: operations of fla-core and liger-kernel, and nothing of tiletune.

python benchmarks/dropin_program.py RESULTS.pt NAME...
"""

import sys
import time
from collections.abc import Callable

import torch
from fla.modules.norm.l2norm import l2norm
from fla.ops.simple_gla import chunk_simple_gla
from liger_kernel.ops.dyt import liger_dyt_bwd, liger_dyt_fwd
from liger_kernel.ops.mlp import gemm_swiglu

Tensors = tuple[torch.Tensor, ...]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def fla_l2norm() -> Tensors:
    return (l2norm(normal(4096, 8, 128)),)


def fla_simple_gla() -> Tensors:
    q, k, v = (normal(2, 1024, 8, 64) for _ in range(3))
    decay = torch.nn.functional.logsigmoid(normal(2, 1024, 8, dtype=torch.float32))
    return chunk_simple_gla(q, k, v, g=decay, output_final_state=True)


def liger_dyt() -> Tensors:
    return (liger_dyt_fwd(normal(1024, 4096), normal(1), normal(4096), normal(4096)),)


def liger_dyt_backward() -> Tensors:
    return liger_dyt_bwd(normal(1024, 4096), normal(1024, 4096), normal(1), normal(4096), normal(4096))


def liger_swiglu() -> Tensors:
    return gemm_swiglu(normal(1, 1024, 1024), normal(2048, 1024) / 32, normal(2048, 1024) / 32, 1.0, False)[
        :1
    ]


def first_call(operation: Callable[[], Tensors]) -> tuple[float, list[torch.Tensor]]:
    torch.manual_seed(0)
    start = time.perf_counter()
    results = [result.cpu() for result in operation()]
    return time.perf_counter() - start, results


if __name__ == "__main__":
    normal(1).cpu()  # starts CUDA, which is no operation's cost
    torch.save({name: first_call(globals()[name]) for name in sys.argv[2:]}, sys.argv[1])
