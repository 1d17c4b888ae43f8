"""`tiletune bench`"""

from collections.abc import Iterator, Sequence
from typing import Any

import typer

from tiletune.autotune.cli import figures
from tiletune.autotune.cli.options import AllLengths, AsJson, Database, Fields, OptionalKernel, Suite, Timeout
from tiletune.autotune.cli.output import brief, label_of, notice, print_json, print_line, print_table
from tiletune.autotune.cli.running import announce, entries_of, open_results, recorded_run, requests_of
from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.store.store import Store
from tiletune.autotune.sweep.bench import Benchmark, bench
from tiletune.autotune.sweep.session import ShapeRequest
from tiletune.autotune.sweep.subjects import load_named, winners_to_check
from tiletune.autotune.values.errors import InputError, KernelError
from tiletune.autotune.values.work import LoadedKernel
from tiletune.autotune.workers.pool import WorkerPool


def command(
    kernel: OptionalKernel = None,
    fields: Fields = None,
    suite: Suite = None,
    all_lengths: AllLengths = False,
    timeout: Timeout = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Time the winner, the default and the baselines side by side. With no kernel: all that is tuned here."""
    entries = entries_of(kernel, fields, suite, db, all_lengths) if kernel or suite else None
    with WorkerPool(timeout) as pool, Store.open(db) if entries else open_results(db, as_json) as store:
        requests = requests_of(pool, entries) if entries else _tuned_here(store, pool)
        announce(pool)
        with recorded_run(store, "bench", {"kernel": kernel, "suite": suite}) as run:
            benchmarks = bench(store, pool, requests, run.id, run)
            run.results = [benchmark.to_json() for benchmark in benchmarks]
    if as_json:
        print_json({"run": run.id, "results": run.results})
    elif benchmarks:
        _show(benchmarks)
    for benchmark in benchmarks:
        if broken := benchmark.broken:
            label, successor = label_of(benchmark.request), broken.replacement or "nothing"
            notice(f"{label}: the winner is broken and was withdrawn; now served: {successor}")
    if not benchmarks:
        notice("There is nothing to time on this device: name a shape or a suite, or run `tiletune tune`.")
    if not benchmarks or not all(benchmark.served.ok for benchmark in benchmarks):
        raise typer.Exit(1)


def _tuned_here(store: Store, pool: WorkerPool) -> list[ShapeRequest]:
    """A kernel that can no longer be loaded is left out, with a notice."""
    lookup, requests = WinnerLookup(store), {}

    def load(name: str) -> LoadedKernel:
        return load_named(pool, lookup.schema(name))

    for winner in (w for w in winners_to_check(lookup, pool, load) if w.study.device in pool.devices):
        study = winner.study
        try:
            kernel = load(study.kernel)
            request = ShapeRequest(kernel, kernel.schema.parse(study.shape), winner.workload.name)
            requests[study.kernel, study.shape] = request
        except (InputError, KernelError) as error:
            notice(f"{study.kernel} {brief(study.shape)} is left out: {error}")
    return list(requests.values())


def _show(benchmarks: Sequence[Benchmark]) -> None:
    columns = ["shape", "timed", ">µs", ">spread", ">÷ ours", ">rate", ">of limit"]
    print_table(columns, (row for benchmark in benchmarks for row in _rows(benchmark)))
    real = [b for b in benchmarks if not b.study.device.simulated]
    gains = (figures.gain(figures.fastest_peer_us(b.peers), b.served.latency_us) for b in real)
    if summary := figures.mean_gain(gains, (name for benchmark in real for name in benchmark.peers)):
        print_line("\n" + summary.strip())


def _rows(benchmark: Benchmark) -> Iterator[list[Any]]:
    ours, answer, share = benchmark.served, benchmark.answer, benchmark.share_of_limit
    label = label_of(benchmark.request)
    role = f"{'shipped' if answer.winner.shipped else answer.match} winner" if answer else "default"
    others: dict[str, Any] = {"default": benchmark.ours["default"]} if answer else {}
    if benchmark.ours["untuned"].config not in (ours.config, benchmark.ours["default"].config):
        others["untuned"] = benchmark.ours["untuned"]
    for name, timed in ({role: ours} | others | {**benchmark.peers, **benchmark.probes}).items():
        if timed.latency_us is None:
            yield [label, f"{name}: {timed.status}: {timed.detail}", *[""] * 5]
        else:
            ratio = figures.times(figures.gain(timed.latency_us, ours.latency_us))
            speed = "" if name == "empty" else figures.rate(benchmark.workload, timed.latency_us)
            speed = "simulated" if benchmark.study.device.simulated else speed
            limit = f"{share:.0%}" if share and name == role else ""
            yield [label, name, figures.micros(timed.latency_us), f"{timed.spread:.1%}", ratio, speed, limit]
        label = ""
