"""`tiletune audit`"""

import functools
from collections import Counter
from typing import Annotated

import typer

from tiletune.autotune.cli import figures
from tiletune.autotune.cli.engines import model_layer
from tiletune.autotune.cli.options import (
    AsJson,
    Database,
    ExpertParallel,
    FuseShared,
    TensorParallel,
    Timeout,
    token_counts,
)
from tiletune.autotune.cli.output import notice, print_json, print_line, print_table
from tiletune.autotune.cli.running import announce, recorded_run
from tiletune.autotune.engines.audit import AuditedEntry, audit, loaded_files
from tiletune.autotune.engines.engine import Engine, engine_named
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import spell
from tiletune.autotune.values.records import Status
from tiletune.autotune.values.work import PreparerCalls
from tiletune.autotune.workers.pool import WorkerPool


def command(
    engine_name: Annotated[
        str, typer.Option("--engine", metavar="vllm|sglang", help="The installed engine.")
    ],
    model: Annotated[str, typer.Option(help="A config.json, its folder or a Hugging Face id.")],
    tp: TensorParallel = 1,
    ep: ExpertParallel = 1,
    fuse_shared: FuseShared = None,
    tokens: Annotated[str | None, typer.Option(help="Only the entries for these token counts.")] = None,
    timeout: Timeout = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Check and time the file that an engine would load now. Exits with 1 if an entry fails or is slower."""
    engine, only = engine_named(engine_name), token_counts(tokens)
    layer = model_layer(engine, model, tp, ep, fuse_shared)
    with WorkerPool(timeout) as pool, Store.open(db) as store:
        pool.load_everywhere(engine.schema.target)
        announce(pool)
        loaded = loaded_files(pool, engine, layer)
        for device, files in loaded.items():
            if not files.paths:
                ask = functools.partial(engine.layout, layer, device)
                name = pool.prepare(PreparerCalls.run, engine.schema.target, ask).names[0]
                notice(
                    f"{engine.title} finds no {name}, and would use its default. Is {engine.variable} set?"
                )
            elif absent := sorted(set(only or ()) - {*files.configs, *files.refused}):
                raise InputError(f"{files.paths[0]} has no entry for {spell(absent)} tokens")
        paths = [path for files in loaded.values() for path in files.paths]
        for path in paths:
            notice(f"{engine.title} loads {path}")
        with recorded_run(store, "audit", {"kernel": engine.schema.name, "suite": model}) as run:
            entries = audit(store, pool, engine, layer, loaded, only, run.id, run)
            run.results = [entry.to_json() for entry in entries]
    if as_json:
        print_json({"run": run.id, "files": paths, "results": run.results})
    elif entries:
        _show(engine, entries)
    if not all(files.paths for files in loaded.values()) or any(e.verdict != Status.OK for e in entries):
        raise typer.Exit(1)


def _show(engine: Engine, entries: list[AuditedEntry]) -> None:
    several = len({entry.device for entry in entries}) > 1
    rows = (
        [
            f"{entry.shape['tokens']}" + f" on {entry.device}" * several,
            entry.config and engine.describe(entry.config),
            figures.micros(entry.latency_us),
            figures.times(figures.gain(entry.default_us, entry.latency_us)),
            f"{entry.status}: {entry.detail}" if entry.detail else entry.verdict,
        ]
        for entry in entries
    )
    print_table([">tokens", "entry", ">µs", ">vs default", "verdict"], rows)
    counts = Counter(entry.verdict for entry in entries)
    print_line("\n" + ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
