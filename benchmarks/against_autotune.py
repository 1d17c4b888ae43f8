"""How long `tiletune tune` and `triton.autotune` take over the same 40 configurations on four shapes.

    python benchmarks/against_autotune.py

Each side is a new process with an empty Triton cache, timed from its start to its end. Needs a GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tiletune.autotune.suites.read import read_suite

SHAPES = ("mid", "largek", "qwen3_up_t512", "gptoss20b_up_t512")
PROGRAM = Path(__file__).resolve().with_name("plain_gemm.py")


def write_suite(file: Path) -> None:
    rows = (
        {"kernel": f"{PROGRAM}:plain", "name": entry.name} | {f: entry.fields[f] for f in ("ms", "n", "k")}
        for entry in read_suite("moe")
        if entry.name in SHAPES
    )
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def seconds(arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as empty:
        settings = {"TRITON_CACHE_DIR": empty, "TILETUNE_DB": f"{empty}/trials.db"}
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], env=os.environ | settings, check=True)
        return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_suite(suite := Path(folder) / "suite.jsonl")
        ours = seconds(["-m", "tiletune", "tune", "--suite", str(suite), "--strategy", "exhaustive"])
        theirs = seconds([str(PROGRAM), str(suite)])
    print(f"tiletune {ours:.1f} s, triton.autotune {theirs:.1f} s: {theirs / ours:.2f}× sooner")


if __name__ == "__main__":
    main()
