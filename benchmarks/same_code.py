"""Whether two checkouts send an H100 the same machine code, grid and arguments for each shipped winner.

    git worktree add /tmp/before main
    python benchmarks/same_code.py /tmp/before .

It needs gcc, and a machine with no GPU. It exits with 1 where more differs than the order of parameters:
same_speed.py then times both.
"""

import argparse
import difflib
import multiprocessing
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from checkouts import ROOT, Case, import_from, shipped_cases

_SCRATCH_WORD = 1 << 40  # no size or stride of these shapes is as large, and every address is


class Launch(NamedTuple):
    code: list[str]
    grid: tuple[object, ...]  # with the block and the shared memory
    arguments: list[str]


def launches(checkout: Path, cases: list[Case]) -> list[Launch]:
    tiletune = import_from(checkout)
    sys.path.append(str(ROOT / "tests"))
    from support.cross_compile import cuobjdump
    from support.driver import record_launches

    found = []
    with tempfile.TemporaryDirectory() as folder:
        sent = record_launches(folder)
        for _, ms, n, k, config in cases:
            sizes = {"a": (sum(ms), k), "b": (len(ms), n, k), "out": (sum(ms), n)}
            tensors = {name: torch.empty(size, dtype=torch.bfloat16) for name, size in sizes.items()}
            tensors["offs"] = torch.empty(len(ms), dtype=torch.int32)
            for _ in range(2):  # the second goes the way that a program's calls do
                tiletune.grouped_gemm(**tensors | {"b": tensors["b"].mT}, config=config)
            cubin, grid, block, shared_bytes, parameters = sent[-1]
            code = re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?) *;", cuobjdump(cubin.read_bytes(), "-sass"))
            names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
            found.append(Launch(code, (grid, block, shared_bytes), [_named(p, names) for p in parameters]))
    return found


def _named(parameter: bytes, names: dict[int, str]) -> str:
    """A parameter's bytes, less the address that a pointer or a TMA descriptor starts with."""
    word = int.from_bytes(parameter[:8], "little")
    return names.get(word, "scratch" if word > _SCRATCH_WORD else str(word)) + parameter[8:].hex()


def differences(before: Launch, after: Launch) -> list[str]:
    """Parameters are read from constant bank 0, so another order changes only the places there."""
    old, new = ([re.sub(r"c\[0x0\]\[\w+\]", "", line) for line in one.code] for one in (before, after))
    found = []
    if old != new:
        kept = sum(match.size for match in difflib.SequenceMatcher(None, old, new).get_matching_blocks())
        found.append(f"code: {len(old)} instructions become {len(new)}, of which {kept} are the same")
    if before.grid != after.grid:
        found.append(f"grid: {before.grid} becomes {after.grid}")
    was, now = Counter(before.arguments), Counter(after.arguments)
    if was != now:
        found.append(f"arguments: {list((was - now).elements())} become {list((now - was).elements())}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    given, cases, sides = parser.parse_args(), shipped_cases(), []
    for checkout in (given.before, given.after):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            sides.append(child.submit(launches, checkout, cases).result())
    differing = 0
    for case, before, after in zip(cases, *sides, strict=True):
        found = differences(before, after)
        alike = "identical" if before == after else "the same but for the order of parameters"
        print(f"{case.name}: {'; '.join(found) or alike}")
        differing += bool(found)
    print(f"{differing} of {len(cases)} differ")
    sys.exit(differing > 0)


if __name__ == "__main__":
    main()
