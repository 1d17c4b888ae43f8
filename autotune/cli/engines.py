"""The parts of `tune` and `export` that are for an engine."""

import functools
import os
import shlex
import statistics
from collections.abc import Sequence
from pathlib import Path

import typer

from tiletune.autotune.cli import figures
from tiletune.autotune.cli.options import pairs
from tiletune.autotune.cli.output import brief, notice, print_json, print_line, print_table
from tiletune.autotune.engines.counts import USUAL_COUNTS, shapes_at
from tiletune.autotune.engines.engine import Engine
from tiletune.autotune.engines.export import LayerFiles, plan_files, write_files
from tiletune.autotune.engines.tables import LayerEvidence, by_layer
from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.exchange.destination import STANDARD_OUTPUT
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.suites.entry import Entry
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.sweep.tune import Result
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.workers.pool import WorkerPool


def model_layer(engine: Engine, model: str, tp: int, ep: int, fuse_shared: bool | None) -> Shape:
    layer, notes = engine.layer(ModelConfig.load(model, tp, ep), fuse_shared)
    for note in notes:
        notice(note)
    return layer


def layer_entries(engine: Engine, layer: Shape, counts: Sequence[int] | None) -> list[Entry]:
    name = f"{engine.name}_e{layer['experts']}_n{layer['width']}"
    shapes = shapes_at(layer, counts or USUAL_COUNTS)
    return [Entry(engine.schema.name, dict(shape), f"{name}_t{shape['tokens']}") for shape in shapes]


def show_winners(engine: Engine, results: Sequence[Result], elapsed_s: float) -> None:
    rivals = sorted({name for result in results for name in result.baselines}, key=lambda n: n != "default")
    rows, gains = [], {name: list[float]() for name in rivals}
    for result in results:
        label = str(result.study.shape["tokens"])
        if len({r.study.device for r in results}) > 1:
            label += f" on {result.study.device.name}"
        if result.best is None:
            rows.append([label, "nothing passed", None, *(None for _ in rivals)])
            continue
        trial = result.best.winner.trial
        latency_us = None if result.study.device.simulated else trial.latency_us
        ratios = {name: figures.gain(t.latency_us, latency_us) for name, t in result.baselines.items()}
        for name, ratio in ratios.items():
            gains[name] += [ratio] if ratio else []
        cells = (figures.times(ratios.get(name)) for name in rivals)
        rows.append([label, engine.describe(trial.config), figures.micros(latency_us), *cells])
    print_table([">tokens", "winner", ">µs", *(f">vs {name}" for name in rivals)], rows)
    measured, reused = sum(r.measured for r in results), sum(r.reused for r in results)
    means = [f"{figures.times(statistics.geometric_mean(g))} the {name}" for name, g in gains.items() if g]
    speed = f" As a geometric mean: {', '.join(means)}." if means else ""
    print_line(f"\n{measured} measured and {reused} reused in {elapsed_s:.0f} s.{speed}")
    notice(f"`tiletune export FOLDER --format {engine.name}` writes the files that {engine.title} loads.")


def export_files(
    engine: Engine,
    name: str,
    words: list[str],
    device: str | None,
    force: bool,
    db: str | None,
    as_json: bool,
) -> None:
    """`words` are FIELD=VALUE, after the kernel's name if that is given."""
    if name in STANDARD_OUTPUT:
        raise InputError(f"{engine.title} reads its files by their names: give a folder")
    if words and "=" not in words[0] and words.pop(0) != engine.schema.name:
        raise InputError(f"--format {engine.name} is for the kernel {engine.schema.name} alone")
    fields = engine.schema.parse_some(pairs(words))
    folder = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  (Path's raises on ~nobody)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{name} is not a folder, and {engine.title} reads one")
    written, copied = list[Path](), 0
    planned, refused = list[LayerFiles](), list[tuple[LayerEvidence, str]]()
    try:
        with browse(db) as store:
            stored = store.evidence(engine.schema.name)
            layers = by_layer(
                each
                for each in stored
                if fields.items() <= each.shape.items() and device in (None, each.device.name)
            )
            if layers:
                with WorkerPool() as pool:
                    planned, refused = plan_files(pool, engine, layers)
            if planned:
                written, copied = write_files(store, engine, planned, folder, db, force)
    except MissingStoreError as error:
        notice(str(error))
    label = functools.partial(brief, schema=engine.schema)
    for each, reason in refused:
        notice(f"{label(each.layer)} on {each.device.name} was left out: {reason}")
    advice = [engine.flag_advice(files.evidence.layer, files.evidence.device) for files in planned]
    advice += [_few_counts(engine, list(files.table)) for files in planned]
    if copied:
        advice.append(
            f"{engine.variable} hides {engine.title}'s bundled files, so {copied} were copied beside these."
        )
    notes = [note for note in dict.fromkeys(advice) if note]
    for line in (*(f"wrote {path}" for path in written), *notes):
        notice(line)
    if as_json:
        variables = {engine.variable: str(folder)} if written else {}
        winners = sum(len(files.table) for files in planned)
        document = {"format": engine.name, "files": list(map(str, written)), "winners": winners}
        print_json(document | {"environment": variables, "notes": notes})
    elif written:
        print_line(f"export {engine.variable}={shlex.quote(str(folder))}")
    if not written:
        notice("nothing was written" if refused else "nothing is stored that matches, so nothing was written")
    if refused or not written:
        raise typer.Exit(1)


def _few_counts(engine: Engine, counts: list[int]) -> str | None:
    if counts[0] <= USUAL_COUNTS[0] and counts[-1] >= USUAL_COUNTS[-1] and len(counts) >= len(USUAL_COUNTS):
        return None
    return (
        f"{engine.title} gives every batch the nearest entry, and these files have only {len(counts)}. "
        "Far from them it may be slower than its default: tune without --tokens before you serve."
    )
