"""`tiletune tune`"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.autotune.cli import figures
from tiletune.autotune.cli.options import (
    AllLengths,
    AsJson,
    Database,
    ExpertParallel,
    Fields,
    FuseShared,
    OptionalKernel,
    Suite,
    TensorParallel,
    Timeout,
    knob_values,
    token_counts,
)
from tiletune.autotune.cli.output import in_order, label_of, notice, print_json, print_line, print_table
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.records import Trial
from tiletune.autotune.workers.pool import WorkerPool

if TYPE_CHECKING:
    from tiletune.autotune.sweep.tune import Result

_REASONS_SHOWN = 6
_TOKENS = (1, 32, 512)


def command(
    kernel: OptionalKernel = None,
    fields: Fields = None,
    suite: Suite = None,
    all_lengths: AllLengths = False,
    model: Annotated[str | None, typer.Option(help="A config.json, its folder or a Hugging Face id.")] = None,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts, for --model: 1,32,512, or with --engine its usual 18.")
    ] = None,
    tp: TensorParallel = 1,
    ep: ExpertParallel = 1,
    engine_name: Annotated[
        str | None,
        typer.Option("--engine", metavar="vllm|sglang", help="Tune that engine's own kernel for --model."),
    ] = None,
    fuse_shared: FuseShared = None,
    only: Annotated[str | None, typer.Option(metavar="experts", help="Just the experts of --model.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the shapes, print them as JSON Lines, and stop.")
    ] = False,
    budget: Annotated[
        int | None, typer.Option(min=1, help="The most configurations a shape, stored ones too.")
    ] = None,
    strategy: Annotated[str, typer.Option(help="guided, random or exhaustive.")] = "guided",
    fix: Annotated[
        list[str] | None, typer.Option("--set", metavar="KNOB=V,V", help="A knob's values.")
    ] = None,
    timeout: Timeout = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Measure stored failures again.")
    ] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread over this Ray cluster.")] = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Check and time configurations, and store the fastest that is right."""
    with WorkerPool(timeout) as pool:  # first, so that torch is imported while we import the rest
        from tiletune.autotune.cli.engines import layer_entries, model_layer, show_winners
        from tiletune.autotune.cli.running import (
            announce,
            entries_of,
            note_namesakes,
            recorded_run,
            requests_of,
        )
        from tiletune.autotune.engines.engine import engine_named
        from tiletune.autotune.search.strategies import STRATEGIES
        from tiletune.autotune.store.store import Store
        from tiletune.autotune.suites.models import model_suite
        from tiletune.autotune.suites.read import to_json_lines
        from tiletune.autotune.sweep.tune import Options, tune

        if strategy not in STRATEGIES:
            raise unknown("strategy", strategy, STRATEGIES)
        if model and (kernel or suite):
            raise InputError(
                "--model makes its own suite: give it without KERNEL and --suite, and write --tokens as 1,32"
            )
        if not model and (tokens, tp, ep, only, engine_name) != (None, 1, 1, None, None):
            raise InputError("--engine, --only, --tokens, --tp and --ep go with --model")
        if fuse_shared is not None and engine_name is None:
            raise InputError("--fuse-shared and --no-fuse-shared go with --engine")
        counts, engine = token_counts(tokens), None if engine_name is None else engine_named(engine_name)
        options = Options(budget, strategy, knob_values(fix), retry_failed=retry_failed)
        if model and engine:
            entries = layer_entries(engine, model_layer(engine, model, tp, ep, fuse_shared), counts)
        elif model:
            entries = model_suite(model, counts or _TOKENS, tp, ep, only)
        else:
            entries = entries_of(kernel, fields, suite, db, all_lengths)
        if dry_run:
            own = [entry for entry in entries if entry.kernel not in builtin_schemas()]
            loaded = {e.kernel: r.kernel.schema for e, r in zip(own, requests_of(pool, own), strict=True)}
            schemas = loaded | builtin_schemas()
            typed = [entry.typed(schemas[entry.kernel]) for entry in entries]
            if as_json:
                print_json({"items": [entry.to_json() for entry in typed]})
            else:
                print(to_json_lines(typed).rstrip("\n"))
            return
        with Store.open(db) as store:
            if engine and not ray:
                pool.load_everywhere(engine.schema.target)
            requests = requests_of(pool, entries)
            options.check(requests)
            note_namesakes(store, requests)
            what = {"kernel": kernel, "suite": suite or model, "budget": budget, "strategy": strategy}
            asked = [{"kernel": r.kernel.schema.name, "name": r.name, "shape": r.shape} for r in requests]
            if not ray:
                announce(pool)
            with recorded_run(store, "tune", what | {"entries": asked}) as run:
                if ray:
                    from tiletune.autotune.cluster.ray import tune_on_ray

                    results = tune_on_ray(ray, store, requests, options, run.id, timeout, run)
                else:
                    results = tune(store, pool, requests, options, run.id, run)
                run.results = [result.to_json() for result in results]
    if as_json:
        print_json({"run": run.id, "results": run.results})
    elif engine:
        show_winners(engine, results, run.elapsed_s)
    else:
        _show(results, run.elapsed_s)
    for result in results:
        _explain_failures(result)
    if not all(result.best for result in results):
        raise typer.Exit(1)


def _show(results: Sequence["Result"], elapsed_s: float) -> None:
    rows, gains = [], []
    for result in results:
        label = label_of(result.request)
        if len({r.study.device for r in results}) > 1:
            label += f" on {result.study.device.name}"
        if result.best is None:
            rows.append([label, "nothing passed", None, None, None, None])
            continue
        winner, default = result.best.winner, result.baselines.get("default")
        latency_us = winner.trial.latency_us
        real = not result.study.device.simulated
        gains.append(figures.gain(figures.fastest_peer_us(result.baselines), latency_us) if real else None)
        over_default = figures.gain(default.latency_us, latency_us) if default and real else None
        speed = figures.rate(winner.workload, latency_us) if real else "simulated"
        cells = figures.micros(latency_us), speed, figures.times(over_default), figures.times(gains[-1])
        config = in_order(winner.trial.config, result.request.kernel.schema)
        rows.append([label, str(config), *cells])
    print_table(["shape", "winner", ">µs", ">rate", ">vs default", ">vs peer"], rows)
    measured, reused = sum(r.measured for r in results), sum(r.reused for r in results)
    counts = f"{measured} configuration{'' if measured == 1 else 's'} measured and {reused} reused"
    summary = figures.mean_gain(gains, (name for result in results for name in result.baselines))
    print_line(f"\n{counts} in {elapsed_s:.0f} s.{summary}")


def _explain_failures(result: "Result") -> None:
    """Every reason where nothing passed. Otherwise only faults: a configuration that does not fit is none."""
    if result.broken:
        notice(
            f"{label_of(result.request)}: the stored winner is now {result.broken.status}, though the "
            "kernel's version is the same, so no earlier trial was reused"
        )
    groups: defaultdict[tuple[str, str], list[Trial]] = defaultdict(list)
    all_failed = result.best is None or len(result.failures) >= result.measured + result.reused
    for trial in result.failures:
        if all_failed or trial.status != "unfit":
            groups[trial.status, re.sub(r"-?\d[\d.e+-]*", "#", trial.detail)].append(trial)
    if groups:
        outcome = "no configuration passed" if all_failed else "some configurations failed"
        stays = "; the stored winner stays" if all_failed and result.best else ""
        notice(f"{label_of(result.request)}: {outcome}{stays}")
    for trials in sorted(groups.values(), key=len, reverse=True)[:_REASONS_SHOWN]:
        notice(f"  {len(trials)} {trials[0].status}, such as {trials[0].config}: {trials[0].detail}")
    if len(groups) > _REASONS_SHOWN:
        notice(f"  and {len(groups) - _REASONS_SHOWN} more reasons: see `tiletune trials`")
    if all_failed and result.reused:
        notice("  Stored failures were reused. If the machine was at fault, give --retry-failed.")
