"""Times the forward and backward passes of one Qwen3-30B-A3B expert layer, and measures their memory.

    python benchmarks/training.py [--tokens 8192] [--json]
    TRITON_INTERPRET=1 python benchmarks/training.py --tiny        # a rehearsal, with no GPU

The peers are the `grouped_mm` back end of `transformers`, eager and under torch.compile. A step makes the
gradients of the tokens, the routing weights and both weights. "replayed" is its time in a CUDA graph, and
"eager" includes the host's. "kept" is what the forward pass leaves allocated, and "peak" the most that a step
holds beyond the weights, its inputs and the gradients.

`tiletune bench --suite gradients` times the weights' gradient alone.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
import triton
from rich.console import Console
from rich.table import Table
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

from tiletune.autotune.declare.runtime import INTERPRETING, describe
from tiletune.autotune.measure.timing import Runner, Stopwatch
from tiletune.integrations.transformers import experts_forward
from tiletune.kernels.experts.tunable import route

FULL = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
TINY = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
# The back ends round to bf16 at different steps.
MAX_DIFFERENCE = 0.02

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Result:
    replayed_us: float
    eager_us: float
    kept_mb: float
    peak_mb: float
    difference: float  # from the eager peer, relative, in the worst of the result and the gradients


class Work:
    def __init__(self, sizes: dict[str, int], tokens: int, device: torch.device) -> None:
        config = Qwen3MoeConfig(**sizes)
        with torch.device("meta"):
            self.layer = Qwen3MoeExperts(config).bfloat16()
        for weight in self.layer.to_empty(device=device).parameters():
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        ids, weights = route(tokens, config.num_experts, config.num_experts_per_tok)
        self.ids, self.weights = ids.to(device), weights.to(device, torch.bfloat16)
        self.x, self.gradient = torch.randn(2, tokens, config.hidden_size, device=device).bfloat16()

    def step(self, forward: Forward, between: Callable[[], Any] = lambda: None) -> list[Tensor]:
        x, weights = self.x.detach().requires_grad_(), self.weights.detach().requires_grad_()
        out = forward(self.layer, x, self.ids, weights)
        between()
        return [
            out.detach(),
            *torch.autograd.grad(out, [x, weights, *self.layer.parameters()], self.gradient),
        ]

    def memory_mb(self, forward: Forward) -> tuple[float, float]:
        """Kept, and at the peak."""
        if not self.x.is_cuda:
            return 0.0, 0.0
        torch.cuda.reset_peak_memory_stats()
        start, kept = torch.cuda.memory_allocated(), []
        _, *gradients = self.step(forward, lambda: kept.append(torch.cuda.memory_allocated()))
        peak = torch.cuda.max_memory_allocated() - sum(gradient.nbytes for gradient in gradients)
        return (kept[0] - start) / 1e6, (peak - start) / 1e6


def back_ends() -> dict[str, Forward]:
    compiled = functools.partial(
        torch.compile, fullgraph=True, backend="aot_eager" if INTERPRETING else "inductor"
    )
    return {
        "tiletune": experts_forward,
        "tiletune, compiled": compiled(experts_forward),
        "transformers": grouped_mm_experts_forward,
        "transformers, compiled": compiled(grouped_mm_experts_forward),
    }


def measure(work: Work, forwards: dict[str, Forward]) -> dict[str, Result]:
    steps = {name: functools.partial(work.step, forward) for name, forward in forwards.items()}
    wanted, differences = steps["transformers"](), {}
    for name, step in steps.items():
        pairs = zip(step(), wanted, strict=True)
        differences[name] = (
            torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max().item()
        )
    memory = {name: work.memory_mb(forward) for name, forward in forwards.items()}
    stopwatch = Stopwatch(work.x.device)
    eager = stopwatch.race({name: Runner(step, lambda: None, "events") for name, step in steps.items()})
    replayed = stopwatch.race({name: stopwatch.prepare(step) for name, step in steps.items()})
    return {
        name: Result(replayed[name].latency_us, eager[name].latency_us, *memory[name], differences[name])
        for name in steps
    }


def show(results: dict[str, Result], title: str) -> None:
    table = Table("", "replayed, µs", "eager, µs", "kept, MB", "peak, MB", "difference", title=title)
    for name, result in results.items():
        *figures, difference = asdict(result).values()
        table.add_row(name, *(f"{figure:.0f}" for figure in figures), f"{difference:.4f}")
    Console(width=110).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--tiny", action="store_true", help="a layer small enough for the interpreter")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not (args.tiny if INTERPRETING else torch.cuda.is_available()):
        parser.error("this needs a GPU, or else both TRITON_INTERPRET=1 and --tiny")
    device, tokens = (
        torch.device("cpu" if INTERPRETING else "cuda:0"),
        args.tokens or (8 if args.tiny else 8192),
    )
    torch.manual_seed(0)
    results = measure(Work(TINY if args.tiny else FULL, tokens, device), back_ends())
    setting = {"device": describe(device).name, "tokens": tokens}
    setting |= {library.__name__: library.__version__ for library in (torch, triton, transformers)}
    if args.json:
        print(json.dumps({**setting, "results": {name: asdict(result) for name, result in results.items()}}))
    else:
        show(results, ", ".join(f"{name} {value}" for name, value in setting.items()))
    if not all(result.difference <= MAX_DIFFERENCE for result in results.values()):
        sys.exit("the back ends' results differ")


if __name__ == "__main__":
    main()
