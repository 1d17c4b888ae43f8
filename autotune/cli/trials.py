"""`tiletune trials`."""

import textwrap
from collections import defaultdict
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tiletune.autotune.cli import options
from tiletune.autotune.cli.output import brief, notice, print_json, print_line, print_table
from tiletune.autotune.cli.selection import select
from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.values.mappings import spell
from tiletune.autotune.values.records import Status, Study, Trial
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.stored import StoredTrial

_REASON_WIDTH = 300


def command(
    kernel: options.Kernel,
    fields: options.Fields = None,
    status: Annotated[Status | None, typer.Option(help="Only trials with this status.")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Only this device model's.")] = None,
    run: Annotated[int | None, typer.Option(metavar="ID", help="Only this run's.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the latest N.")] = None,
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """List a kernel's trials, oldest first, with the reason for each failure. Any field may be left out."""
    items: list[StoredTrial] = []
    try:
        with browse(db) as store:
            if chosen := select(store.kernels(), kernel, fields):
                page = store.trials(
                    chosen[0].name, chosen[1], status, run, device, limit=limit, newest_first=True
                )
                items = page.items[::-1]
    except MissingStoreError as error:
        chosen = select({}, kernel, fields)
        notice(str(error))
    if as_json:
        print_json({"items": [_to_json(item) for item in items]})
    elif chosen:
        _print_studies(items, chosen[0])
    if not items:
        notice(f"no stored trial of {kernel} matches")
        raise typer.Exit(1)


def _to_json(item: StoredTrial) -> dict[str, Any]:
    study, trial = item.study, item.trial
    figures = ("config", "status", "latency_us", "spread", "error", "detail", "phase", "check", "timer")
    return {
        "id": item.id,
        "run": item.run,
        "kernel": study.kernel,
        "device": study.device.name,
        "shape": study.shape,
        **{name: getattr(trial, name) for name in figures},
        "simulated": study.device.simulated,
        "measured_at": f"{trial.measured_at:%Y-%m-%dT%H:%M:%SZ}",
        "environment": asdict(study.environment),
        "kernel_version": study.version,
    }


def _print_studies(items: list[StoredTrial], schema: Schema) -> None:
    """A table for each study, since only the trials of one can be compared."""
    studies: dict[Study, list[Trial]] = defaultdict(list)
    for item in items:
        studies[item.study].append(item.trial)
    for number, (study, trials) in enumerate(studies.items()):
        if number:
            print_line("")
        device = study.device.name + (" (simulated)" if study.device.simulated else "")
        where = f"{device}, Triton {study.environment.triton}, kernel version {study.version[:8]}"
        print_line(f"{study.kernel} {brief(study.shape, schema)} on {where}")
        used = {knob for trial in trials for knob in trial.config}
        knobs = [knob for knob in schema.space if knob in used] + sorted(used - {*schema.space})
        columns = [*(f">{knob}" for knob in knobs), "phase", "status", ">µs", ">error", "reason"]
        print_table(columns, (_row(trial, knobs) for trial in trials))


def _row(trial: Trial, knobs: list[str]) -> list[Any]:
    return [
        *(spell(trial.config[knob]) if knob in trial.config else None for knob in knobs),
        trial.phase,
        trial.status,
        None if trial.latency_us is None else f"{trial.latency_us:.2f}",
        None if trial.error is None else f"{trial.error:.1e}",
        trial.detail
        and textwrap.shorten(trial.detail, _REASON_WIDTH, placeholder=" … (--json has all of it)"),
    ]
