"""A plain grouped GEMM with 40 configurations, declared once to each tuner, for against_autotune.py.

python benchmarks/plain_gemm.py SUITE.jsonl      # tunes the suite's shapes with triton.autotune
"""

import itertools
import json
import sys
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import tiletune

SPACE = {"BM": [16, 32, 64, 128], "BN": [64, 128], "BK": [64], "num_stages": [2, 3, 4, 5, 6]}


@triton.jit
def kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    offs: tl.tensor,
    groups: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GROUPS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    each = tl.arange(0, GROUPS)
    ends = tl.load(offs + each, each < groups, 0)
    starts = tl.load(offs + each - 1, (each > 0) & (each < groups), 0)
    tiles = tl.cdiv(ends - starts, BM)
    turn = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)
    mine = (turn >= 0) & (turn < tiles)
    end = tl.sum(tl.where(mine, ends, 0))
    if end > 0:
        rows = tl.sum(tl.where(mine, starts + turn * BM, 0)) + tl.arange(0, BM)[:, None]
        columns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
        weights = b + tl.sum(tl.where(mine, each, 0)).to(tl.int64) * n * k + columns * k
        total = tl.zeros((BM, BN), tl.float32)
        for first in range(0, k, BK):
            depth = first + tl.arange(0, BK)
            left = tl.load(a + rows * k + depth[None, :], (rows < end) & (depth[None, :] < k), 0.0)
            right = tl.load(weights + depth[:, None], (columns < n) & (depth[:, None] < k), 0.0)
            total = tl.dot(left, right, total)
        tl.store(out + rows * n + columns, total, (rows < end) & (columns < n))


def launch(function: Any, a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, **knobs: int) -> torch.Tensor:
    (m, k), (groups, n, _) = a.shape, b.shape
    out = a.new_empty(m, n)
    function[lambda meta: (triton.cdiv(n, meta["BN"]), m // meta["BM"] + groups)](
        a, b, out, offs, groups, n, k, max(32, triton.next_power_of_2(groups)), **knobs
    )
    return out


def inputs(device: torch.device, ms: tuple[int, ...], n: int, k: int) -> tuple[torch.Tensor, ...]:
    a = torch.randn(sum(ms), k, device=device, dtype=torch.float16)
    b = torch.randn(len(ms), n, k, device=device, dtype=torch.float16) * k**-0.5
    return a, b, torch.tensor(list(itertools.accumulate(ms)), device=device, dtype=torch.int32)


def reference(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    parts = a.tensor_split(offs[:-1].tolist())
    return torch.cat([part @ weights.T for part, weights in zip(parts, b, strict=True)])


@tiletune.tunable(space=SPACE, inputs=inputs, reference=reference)
def plain(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, **knobs: int) -> torch.Tensor:
    return launch(kernel, a, b, offs, **knobs)


def tune_with_triton(suite: Path) -> None:
    configs = [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_stages=stages)
        for m, n, k, stages in itertools.product(*SPACE.values())
    ]
    autotuned = triton.autotune(configs, key=["groups", "n", "k"])(kernel)
    for shape in map(json.loads, suite.read_text().splitlines()):
        launch(autotuned, *inputs(torch.device("cuda"), shape["ms"], shape["n"], shape["k"]))
        print(f"{shape['name']}: {autotuned.best_config}")


if __name__ == "__main__":
    tune_with_triton(Path(sys.argv[1]))
