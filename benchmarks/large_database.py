"""What a large database costs those who need little of it, and those who move all of it.

    python benchmarks/large_database.py FOLDER [--shapes 75000] [--repeats 3] [--only reading|moving|listing]

The made-up shapes lie on ten devices. One kernel has 100 of them on one device, and a second database holds
those alone. Both are kept in FOLDER for the next run. A figure is the least of the repeats.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
from fill_database import NEW, START, VERSION, legal_configs, shapes
from serving import TILETUNE, serving

from tiletune.autotune.store.store import Store
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import (
    INTERPRETER,
    Device,
    Phase,
    Status,
    Study,
    Timing,
    Trial,
    Workload,
)
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.stored import Baseline, Snapshot, StoredDevice, StoredKernel, StudyRecord

OWN_SHAPES, SEARCHED_SHAPES, TRIALS_A_SEARCH = 100, 560, 100
OWN = Schema("own", (Field("n"),), {"block": (64, 128)}, ("n",))
DEVICES = [Device(INTERPRETER, "cpu", 0), *(Device(f"Made-up GPU {i}", "sm_90", 132) for i in range(1, 10))]
BEST = ["best", OWN.name, "n=50", "--device", INTERPRETER]
FIRST_CALL = """
import time, torch, tiletune

@tiletune.tunable(
    space={"block": [64, 128]}, inputs=lambda device, n: (torch.ones(n),), reference=len,
    key=lambda x: {"n": len(x)}, nearest=["n"],
)
def own(x, *, block):
    return block

started = time.perf_counter()
assert own(torch.ones(50)) == 128
print(time.perf_counter() - started)
"""


def record(study: Study, configs: list[Config], rng: random.Random) -> StudyRecord:
    """The first configuration wins, and the others are only screened."""
    best_us = rng.uniform(5, 500)
    final = Trial(configs[0], Status.OK, Phase.FINAL, best_us, 0.01, 0.002, measured_at=START)
    screened = [
        Trial(config, Status.OK, Phase.SCREEN, best_us * rng.uniform(1, 3), 0.01, 0.002, measured_at=START)
        for config in configs[1:]
    ]
    baselines = {name: Baseline(Timing(best_us * 1.3), START) for name in ("default", "torch")}
    return StudyRecord(study, Workload(flops=1e9, bytes=1e6), (*screened, final), final, (), baselines, ())


def records() -> Iterator[StudyRecord]:
    """First the own kernel's on each device, then the built-in kernels' without end."""
    rng = random.Random(0)
    for device, n in itertools.product(DEVICES, range(1, OWN_SHAPES + 1)):
        yield record(Study(OWN.name, VERSION, OWN.parse({"n": n}), device, NEW), [Config(block=128)], rng)
    pools, searched = {}, 0
    for (schema, shape), device in zip(shapes(), itertools.cycle(DEVICES), strict=False):
        if schema.name not in pools:
            pools[schema.name] = legal_configs(schema, shape, 4 * TRIALS_A_SEARCH, rng)
        is_searched = (schema.name, device) == ("gemm", DEVICES[1]) and searched < SEARCHED_SHAPES
        searched += is_searched
        configs = rng.sample(pools[schema.name], TRIALS_A_SEARCH if is_searched else 1)
        yield record(Study(schema.name, VERSION, shape, device, NEW), configs, rng)


def filled(folder: Path, count: int) -> Path:
    path = folder / f"{count}.db"
    if not path.exists():
        studies = list(itertools.islice(records(), count))
        schemas = builtin_schemas() | {OWN.name: OWN}
        kernels = {name: StoredKernel(schemas[name], VERSION) for name in {s.study.kernel for s in studies}}
        devices = [StoredDevice(device, NEW) for device in {s.study.device for s in studies}]
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with Store.open(Path(scratch, path.name)) as store:
                store.merge(Snapshot(kernels, devices, studies))
            Path(scratch, path.name).rename(path)
    return path


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.seconds:.3f} s, {self.peak_mb:.0f} MB"


def run(command: list[str], **settings: str) -> tuple[Cost, float, str]:
    """The cost in CPU time, the time on the clock, and the last line printed."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TILETUNE_")} | settings
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        clock_s, process.returncode = time.perf_counter() - started, status
        output.seek(0)
        last = output.readlines()[-1]
    if status:
        sys.exit(f"{command[-6:]} failed: {last}")
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024), clock_s, last


def cpu(*arguments: object) -> Cost:
    return run([*TILETUNE, *map(str, arguments)])[0]


def first_call(**settings: str) -> Cost:
    with tempfile.NamedTemporaryFile("w", suffix=".py") as program:
        program.write(FIRST_CALL)
        program.flush()
        cost, _, printed = run([sys.executable, program.name], TRITON_INTERPRET="1", **settings)
    return Cost(float(printed), cost.peak_mb)


def from_service(database: Path, ask: Callable[[str], float]) -> Cost:
    """Its first request, by the clock. The memory is the service's."""
    with serving(database, "--no-worker") as server:
        url = f"http://127.0.0.1:{server.port}"
        httpx.get(f"{url}/healthz", timeout=600)
        return Cost(ask(url), server.peak_mb())


def winners(url: str, kernel: str) -> float:
    response = httpx.get(f"{url}/v1/winners", params={"kernel": kernel, "device": INTERPRETER}, timeout=600)
    return response.raise_for_status().elapsed.total_seconds()


def compare(title: str, measure: Callable[[], Cost], peer: Callable[[], Cost], repeats: int) -> None:
    ours, theirs = map(min, zip(*((measure(), peer()) for _ in range(repeats)), strict=True))
    print(f"{title}: {ours} against {theirs}: {ours.seconds / theirs.seconds:.2f}×", flush=True)


def reading(large: Path, small: Path, repeats: int) -> None:
    measures: dict[str, Callable[[Path], Cost]] = {
        "best from SQLite (CPU)": lambda db: cpu(*BEST, "--db", db),
        "a first call from SQLite": lambda db: first_call(TILETUNE_DB=str(db)),
        "best from a service": lambda db: from_service(db, lambda u: run([*TILETUNE, *BEST, "--db", u])[1]),
        "a first call from a service": lambda db: from_service(
            db, lambda u: first_call(TILETUNE_URL=u).seconds
        ),
        "the first filtered /v1/winners": lambda db: from_service(db, lambda url: winners(url, OWN.name)),
    }
    for title, measure in measures.items():
        compare(title, partial(measure, large), partial(measure, small), repeats)
    print(f"the same for gemm on that device: {from_service(large, lambda url: winners(url, 'gemm'))}")


def moving(large: Path) -> None:
    with tempfile.TemporaryDirectory(dir=large.parent) as scratch:
        export, copy = Path(scratch, "winners.json"), Path(scratch, "imported.db")
        exporting = cpu("export", export, "--db", large)
        for title in ("import against export (CPU)", "importing it again"):
            compare(title, lambda: cpu("import", export, "--db", copy), lambda: exporting, 1)


def listing(large: Path, repeats: int) -> None:
    with Store.open(large, read_only=True) as store:
        rows = store.count_trials("gemm", DEVICES[1].name)
    trials = "trials", "gemm", "--device", DEVICES[1].name, "--db", large
    title = f"trials, {rows:,} rows, as a table against JSON (CPU)"
    compare(title, lambda: cpu(*trials), lambda: cpu(*trials, "--json"), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shapes", type=int, default=75_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=("reading", "moving", "listing"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    # In another process: a child's peak memory counts what its parent held when it was started.
    with ProcessPoolExecutor(1) as filler:
        large, small = filler.map(partial(filled, given.folder), (given.shapes, OWN_SHAPES))
    if given.only in (None, "reading"):
        reading(large, small, given.repeats)
    if given.only in (None, "moving"):
        moving(large)
    if given.only in (None, "listing"):
        listing(large, given.repeats)


if __name__ == "__main__":
    main()
