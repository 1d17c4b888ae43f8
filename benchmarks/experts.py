"""Times one Qwen3-30B-A3B expert layer on tiletune's back end, and on those of `transformers`.

    python benchmarks/experts.py [--tokens 1,32,512,8192] [--rounds 15] [--json]
    TRITON_INTERPRET=1 python benchmarks/experts.py --tiny        # a rehearsal, with no GPU

Calls are eager and timed by the wall clock, in interleaved rounds. "alone" is one call on an idle device,
until its result is ready. "queued" is a call among ten in a row, as in a model, where the host runs ahead.
Every call has other routing, so few tokens do not find their experts in the cache.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
import transformers
import triton
from rich.console import Console
from rich.table import Table
from transformers.models.qwen3_moe.modeling_qwen3_moe import (
    Qwen3MoeConfig,
    Qwen3MoeExperts,
    Qwen3MoePreTrainedModel,
)

import tiletune.integrations.transformers  # noqa: F401  (registers the back end)
from tiletune.autotune.declare.runtime import INTERPRETING, describe

FULL = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
TINY = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
MODES = ("alone", "queued")
PEERS = ("default", "grouped_mm")
# The back ends round to bf16 at different steps. A wrong expert among eight is ten times further off.
MAX_DIFFERENCE = 0.02

Call = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Result:
    tokens: int
    mode: str
    latency_us: dict[str, float]
    spread: dict[str, float]
    speedup: float  # over the faster peer
    difference: float  # from a peer's result, relative, for the worst token


def make_layer(sizes: dict[str, int], device: torch.device) -> Qwen3MoeExperts:
    with torch.device("meta"):
        layer = Qwen3MoeExperts(Qwen3MoeConfig(**sizes)).bfloat16()
    for weight in layer.to_empty(device=device).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return layer


def make_calls(config: Qwen3MoeConfig, tokens: int, count: int, device: torch.device) -> list[Call]:
    """Routing is uneven, as in a trained model: each expert has a bias of half the logits' spread."""
    hidden, calls = torch.randn(tokens, config.hidden_size, device=device).bfloat16(), []
    for _ in range(count):
        logits = torch.randn(tokens, config.num_experts, device=device)
        top, ids = (logits + torch.randn_like(logits[0]) / 2).topk(config.num_experts_per_tok)
        calls.append((hidden, ids, top.softmax(-1).bfloat16()))
    return calls


def wall_us(layer: Qwen3MoeExperts, calls: Sequence[Call]) -> float:
    wait = (lambda: None) if INTERPRETING else torch.cuda.synchronize
    wait()
    start = time.perf_counter()
    for call in calls:
        layer(*call)
    wait()
    return (time.perf_counter() - start) * 1e6 / len(calls)


def largest_difference(layer: Qwen3MoeExperts, back_ends: dict[str, str], call: Call) -> float:
    outs = {}
    for name, implementation in back_ends.items():
        layer.config._experts_implementation = implementation
        outs[name] = layer(*call).float()
    differences = [(outs["tiletune"] - outs[peer]).norm(dim=1) / outs[peer].norm(dim=1) for peer in PEERS]
    return torch.stack(differences).max().item()


def measure(
    layer: Qwen3MoeExperts, back_ends: dict[str, str], calls: list[Call], rounds: int
) -> list[Result]:
    difference, names = largest_difference(layer, back_ends, calls[0]), list(back_ends)
    times: dict[str, dict[str, list[float]]] = {mode: {name: [] for name in names} for mode in MODES}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            layer.config._experts_implementation = back_ends[name]
            times["queued"][name].append(wall_us(layer, calls))
            times["alone"][name].append(statistics.median(wall_us(layer, [call]) for call in calls))
    results = []
    for mode in MODES:
        # The first round only warms up.
        quartiles = {name: statistics.quantiles(times[mode][name][1:], method="inclusive") for name in names}
        latency = {name: median for name, (_, median, _) in quartiles.items()}
        spread = {name: (high - low) / median for name, (low, median, high) in quartiles.items()}
        speedup = min(latency[peer] for peer in PEERS) / latency["tiletune"]
        results.append(Result(len(calls[0][0]), mode, latency, spread, speedup, difference))
    return results


def show(results: list[Result], title: str, means: dict[str, float]) -> None:
    names = list(results[0].latency_us)
    caption = "geometric mean: " + ", ".join(f"{mean:.2f}× {mode}" for mode, mean in means.items())
    table = Table(
        "tokens", "mode", *(f"{n}, µs" for n in names), "gain", "difference", title=title, caption=caption
    )
    for r in results:
        times = (f"{r.latency_us[name]:.0f} ±{r.spread[name]:.0%}" for name in names)
        table.add_row(str(r.tokens), r.mode, *times, f"{r.speedup:.2f}×", f"{r.difference:.4f}")
    Console(width=110).print(table)


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=lambda text: [int(count) for count in text.split(",")])
    parser.add_argument("--rounds", type=int, help="at least 2")
    parser.add_argument("--tiny", action="store_true", help="a layer small enough for the interpreter")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if not (args.tiny if INTERPRETING else torch.cuda.is_available()):
        parser.error("this needs a GPU, or else both TRITON_INTERPRET=1 and --tiny")
    args.tokens = args.tokens or ([1, 5] if args.tiny else [1, 32, 512, 8192])
    args.rounds = max(2, args.rounds or (2 if args.tiny else 15))
    return args


@torch.no_grad()
def main() -> None:
    args, device = options(), torch.device("cpu" if INTERPRETING else "cuda:0")
    torch.manual_seed(0)
    layer = make_layer(TINY if args.tiny else FULL, device)
    # A model settles on its default when it is made; this one has no layers.
    default = Qwen3MoePreTrainedModel(Qwen3MoeConfig()).config._experts_implementation
    back_ends = {"tiletune": "tiletune", "default": default, "grouped_mm": "grouped_mm"}
    results = []
    for tokens in args.tokens:
        calls = make_calls(layer.config, tokens, 1 if args.tiny else 10, device)
        results += measure(layer, back_ends, calls, args.rounds)
    means = {mode: statistics.geometric_mean(r.speedup for r in results if r.mode == mode) for mode in MODES}
    setting = {"device": describe(device).name, "default": default}
    setting |= {library.__name__: library.__version__ for library in (torch, triton, transformers)}
    if args.json:
        print(json.dumps({**setting, "results": [asdict(r) for r in results], "speedup": means}))
    else:
        show(results, ", ".join(f"{name} {value}" for name, value in setting.items()), means)
    if not all(r.difference <= MAX_DIFFERENCE for r in results):
        sys.exit("the back ends' results differ")


if __name__ == "__main__":
    main()
