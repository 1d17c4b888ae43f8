"""Starts an unedited program twice under plain Triton and twice under `tiletune run`, and compares them.

    pip install --no-deps fla-core==0.6.2 liger-kernel==0.8.7 einops
    python benchmarks/dropin.py [--operations NAME,NAME] [--json FILE]

The operations are fla_l2norm and liger_dyt_backward; also fla_simple_gla, liger_dyt and liger_swiglu.
Each side begins with an empty Triton cache, and tiletune with an empty database. "First calls" is the time
that the operations took, tuning included; "process" adds Python's start and the imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from tiletune.autotune.store.store import Store

PROGRAM = Path(__file__).with_name("dropin_program.py")
# tiletune goes first, so that it is the one to read the libraries from a cold disk.
SIDES = {"tiletune": [sys.executable, "-m", "tiletune", "run"], "triton": [sys.executable]}
# Two roundings to bf16 of nearly the same value differ by 2⁻⁷ at most.
SAME = 2**-7


@dataclass(frozen=True)
class Start:
    process_s: float
    seconds: dict[str, float]
    results: dict[str, list[torch.Tensor]]


def start(side: str, folder: Path, operations: list[str]) -> Start:
    settings = {"TRITON_CACHE_DIR": str(folder / side), "TILETUNE_DB": str(folder / "trials.db")}
    began = time.perf_counter()
    command = [*SIDES[side], str(PROGRAM), str(folder / "results.pt"), *operations]
    subprocess.run(command, env=os.environ | settings, check=True)
    process_s, saved = time.perf_counter() - began, torch.load(folder / "results.pt")
    return Start(
        process_s, {name: s for name, (s, _) in saved.items()}, {n: r for n, (_, r) in saved.items()}
    )


def largest_difference(ours: Start, theirs: Start) -> float:
    """The relative RMS of the result that differs most; NaN if any has one."""
    pairs = (
        pair for name in ours.results for pair in zip(ours.results[name], theirs.results[name], strict=True)
    )
    return torch.stack([(a.double() - b.double()).norm() / b.double().norm() for a, b in pairs]).max().item()


def verdicts(db: Path) -> dict[str, dict[str, int]]:
    """For each kernel, how many configurations got each status and check."""
    counts: dict[str, Counter[str]] = {}
    with Store.open(db, read_only=True) as store:
        for (kernel, _), trial in {
            (i.study.kernel, i.trial.config): i.trial for i in store.trials().items
        }.items():
            counts.setdefault(kernel, Counter())[f"{trial.status}, {trial.check}"] += 1
    return {kernel: dict(count) for kernel, count in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--operations", default="fla_l2norm,liger_dyt_backward", type=lambda text: text.split(",")
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    starts = {}
    with tempfile.TemporaryDirectory() as folder:
        for label, side in [
            (f"{side}, {turn} start", side) for side in SIDES for turn in ("first", "second")
        ]:
            one = starts[label] = start(side, Path(folder), options.operations)
            each = ", ".join(f"{name} {seconds:.2f}" for name, seconds in one.seconds.items())
            total = sum(one.seconds.values())
            print(
                f"{label:22} process {one.process_s:5.1f} s, first calls {total:5.2f} s ({each})", flush=True
            )
        stored = verdicts(Path(folder) / "trials.db")
    differences = {
        label: largest_difference(one, starts["triton, first start"]) for label, one in starts.items()
    }
    for kernel, count in stored.items():
        print(f"{kernel}: {count}")
    for label, difference in differences.items():
        print(f"{label:22} relative RMS from Triton's first results: {difference:.2g}")
    if options.json:
        times = {
            label: {"process_s": one.process_s, "first_calls_s": one.seconds} for label, one in starts.items()
        }
        options.json.write_text(
            json.dumps({"times": times, "differences": differences, "stored": stored}, indent=2)
        )
    if not all(difference <= SAME for difference in differences.values()):
        sys.exit("the results differ")


if __name__ == "__main__":
    main()
