"""Times the service on a million trials over 10,000 shapes, against /healthz on the same server.

    python benchmarks/service.py [--folder DIR] [--shapes 10000] [--seconds 60] [--json]

The databases are made on the first run, and kept in the folder. Requests go one at a time over one
connection, each after a /healthz, so that both feel the same load on the machine. Figures are medians.
"""

import argparse
import http.client
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import fill_database
from serving import Server, serving

from tiletune.autotune.cli.output import notice, print_json, print_table

LOOKUPS = 600
VIEWS = 9
READERS = 32


@dataclass(frozen=True)
class Row:
    measure: str
    figure: float
    unit: str
    must: float | None = None
    aim: float | None = None


class Connection:
    """The standard library's client: a slower one would add to both sides of a ratio, and flatter it."""

    def __init__(self, port: int) -> None:
        self._http = http.client.HTTPConnection("127.0.0.1", port, timeout=120)

    def ask(self, path: str, body: Any = None) -> tuple[int, bytes, float]:
        started = time.perf_counter()
        if body is None:
            self._http.request("GET", path)
        else:
            self._http.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = self._http.getresponse()
        return response.status, response.read(), time.perf_counter() - started

    def time_s(self, path: str, status: int = 200, holding: bytes = b"") -> float:
        got, body, seconds = self.ask(path)
        if got != status or holding not in body:
            raise RuntimeError(f"{path} gave {got}: {body[:200]!r}")
        return seconds


def filled(path: Path, shapes: int) -> Path:
    if not path.exists():
        notice(f"filling {path}")
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            fill_database.fill(f"{folder}/db", shapes)
            Path(folder, "db").rename(path)
    return path


def questions(shapes: int) -> list[tuple[str, str]]:
    """An exact and a nearest look-up for shapes from all over a database, in no order."""
    paths = []
    for index, (schema, shape) in enumerate(islice(fill_database.shapes(), shapes)):
        asked = {name: shape[name] for name in schema.nearest}
        near = asked | {"n": asked["n"] + 64}
        if not fill_database.is_withdrawn(index):
            paths.append(
                (f"/v1/best/{schema.name}?{urlencode(asked)}", f"/v1/best/{schema.name}?{urlencode(near)}")
            )
    return random.Random(0).choices(paths, k=LOOKUPS)


def time_lookups(full: Server, tenth: Server, shapes: int) -> list[Row]:
    times = defaultdict(list)
    sides = {"full": Connection(full.port), "tenth": Connection(tenth.port)}
    for asked in zip(questions(shapes), questions(shapes // 10), strict=True):
        for (side, connection), (exact, near) in zip(sides.items(), asked, strict=True):
            connection.time_s("/healthz")  # the first request after the other server's turn is a slow one
            times[side, "exact"].append(connection.time_s(exact, holding=b'"match":"exact"'))
            times[side, "health"].append(connection.time_s("/healthz"))
            times[side, "nearest"].append(connection.time_s(near, holding=b'"match":"nearest"'))
    median = {key: statistics.median(values) for key, values in times.items()}
    health, exact, near = (median["full", kind] for kind in ("health", "exact", "nearest"))
    return [
        Row("/healthz", 1e3 * health, "ms"),
        Row("an exact look-up", exact / health, "× /healthz", 3, 1.5),
        Row("a nearest look-up", near / health, "× /healthz", 6, 2),
        Row("an exact look-up", exact / median["tenth", "exact"], "× with a tenth of the data", 1.3, 1.05),
        Row("a nearest look-up", near / median["tenth", "nearest"], "× with a tenth of the data", 1.3, 1.05),
    ]


def views(connection: Connection) -> list[str]:
    key = json.loads(connection.ask("/v1/stats/shapes?limit=1")[1])["items"][0]["shape_key"]
    pages = [
        "/",
        "/shapes?kernel=gemm",
        "/shapes?kernel=gemm&sort=gain&state=stale",
        "/shapes?kernel=gemm&q=4096",
    ]
    pages += ["/knobs?kernel=gemm", f"/shapes/{key}", "/runs"]
    stats = ["overview", "shapes", "shapes?sort=gain", f"shapes/{key}", "failures", "knobs?kernel=gemm"]
    return pages + [f"/v1/stats/{name}" for name in stats] + ["/v1/trials?kernel=gemm&status=wrong"]


def time_views(server: Server) -> list[Row]:
    connection, rows = Connection(server.port), []
    for path in views(connection):
        pairs = [(connection.time_s("/healthz"), connection.time_s(path)) for _ in range(VIEWS)]
        health, view = (statistics.median(column) for column in zip(*pairs, strict=True))
        rows.append(Row(path, view / health, "× /healthz", 200, 50))
        rows.append(Row("  its first time", pairs[0][1] / health, "× /healthz"))
    return rows


def read_during_a_sweep(server: Server, shapes: int, seconds: float) -> list[Row]:
    """The service's own worker tunes shape after shape, while every reader asks as fast as it can."""
    control = Connection(server.port)
    paths = [path for pair in questions(shapes)[:100] for path in pair] + views(control)
    sweep = {
        "kind": "tune",
        "kernel": "fast_divmod",
        "budget": 3,
        "shapes": [{"n": n} for n in range(1, 2001)],
    }
    run = json.loads(control.ask("/v1/runs", sweep)[1])["id"]

    def trials_stored() -> int:
        page = json.loads(Connection(server.port).ask(f"/v1/trials?run={run}&limit=1000")[1])
        return len(page["items"])

    while not (before := trials_stored()):
        time.sleep(0.5)
    deadline = time.monotonic() + seconds

    def read(seed: int) -> Counter[bool]:
        connection, rng, outcomes = Connection(server.port), random.Random(seed), Counter[bool]()
        while time.monotonic() < deadline:
            try:
                outcomes[connection.ask(rng.choice(paths))[0] == 200] += 1
            except (OSError, http.client.HTTPException):
                connection = Connection(server.port)
                outcomes[False] += 1
        return outcomes

    with ThreadPoolExecutor(READERS) as readers:
        outcomes = sum(readers.map(read, range(READERS)), Counter[bool]())
    failed = json.loads(Connection(server.port).ask(f"/v1/runs/{run}")[1])["state"] == "failed"
    return [
        Row(
            f"{READERS} readers for {seconds:g} s while a sweep writes", outcomes[False] + failed, "errors", 0
        ),
        Row("  answered meanwhile", outcomes[True], "requests"),
        Row("  stored meanwhile, at least", trials_stored() - before, "trials"),
    ]


def fetch_winners(server: Server) -> list[Row]:
    def fetch_s(rank: int = 0) -> float:
        return Connection(server.port).time_s("/v1/winners")

    first_s, later_s = fetch_s(), []
    for _ in range(VIEWS):
        time.sleep(1)  # the sweep crowns more winners meanwhile
        later_s.append(fetch_s())
    with ThreadPoolExecutor(READERS) as ranks:
        slowest_s = max(ranks.map(fetch_s, range(READERS)))
    return [
        Row("/v1/winners, all of them", statistics.median(later_s), "s"),
        Row("  its first time", first_s, "s"),
        Row(f"  the slowest of {READERS} at once", slowest_s, "s"),
        Row("  peak memory after them", server.peak_mb(), "MB", 300, 150),
    ]


def measure(folder: Path, shapes: int, seconds: float) -> list[Row]:
    folder.mkdir(parents=True, exist_ok=True)
    large, small = (filled(folder / f"{count}-shapes.db", count) for count in (shapes, shapes // 10))
    with serving(large, "--no-worker") as full, serving(small, "--no-worker") as tenth:
        rows = time_lookups(full, tenth, shapes) + time_views(full)
        rows.append(Row("the web process's peak memory", full.peak_mb(), "MB", 300, 150))
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        serving(Path(shutil.copy(large, scratch))) as busy,
    ):
        rows += read_during_a_sweep(busy, shapes, seconds)
        rows.append(Row("  peak memory with those readers", busy.peak_mb(), "MB", 300, 150))
        rows += fetch_winners(busy)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "tiletune-bench"))
    parser.add_argument("--shapes", type=int, default=10_000, help="each has 100 trials")
    parser.add_argument("--seconds", type=float, default=60, help="how long the readers read")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    rows = measure(arguments.folder, arguments.shapes, arguments.seconds)
    if arguments.json:
        print_json([asdict(row) for row in rows])
    else:
        cells = ([r.measure, round(r.figure, 2), r.unit, r.must, r.aim] for r in rows)
        print_table(["measure", ">figure", "unit", ">must", ">aim"], cells)
    return any(row.must is not None and row.figure > row.must for row in rows)


if __name__ == "__main__":
    sys.exit(main())
