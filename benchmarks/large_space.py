"""What a search costs beyond its trials: 12 trials in a space of a million, against 12 in a space of 12."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

KERNEL = """
import torch, tiletune

def inputs(device, n):
    return (torch.ones(n, device=device),)

@tiletune.tunable(space={space}, inputs=inputs, reference=lambda x: x + 1)
def add(x, **knobs):
    return x + 1
"""
# The tuner's own peak: its workers hold torch, whatever the space.
TUNER = """
import atexit, resource, sys
from tiletune.autotune.cli.app import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, file=sys.stderr))
main()
"""


def main() -> None:
    for label, space in {"12": {"a": range(12)}, "a million": dict.fromkeys("abcdef", range(10))}.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.py").write_text(KERNEL.format(space=space))
            words = ["tune", "k.py:add", "n=8", "--budget", "12", "--db", "results.db", "--json"]
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-c", TUNER, *words], cwd=folder, capture_output=True, check=True
            )
            seconds, (result,) = time.perf_counter() - start, json.loads(done.stdout)["results"]
        print(f"{result['measured']} trials of {label}: {seconds:.1f} s, {int(done.stderr.split()[-1])} MB")


if __name__ == "__main__":
    main()
