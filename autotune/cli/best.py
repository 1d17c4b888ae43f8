"""`tiletune best`: the stored answer for a shape. Imports neither torch nor Triton."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from tiletune.autotune.cli.options import AsJson, Fields, Kernel, pairs
from tiletune.autotune.cli.output import brief, in_order, notice, print_json, print_line
from tiletune.autotune.lookup import machine, sources
from tiletune.autotune.lookup.matching import Finding
from tiletune.autotune.lookup.targets import is_elsewhere, stored_name, version_at
from tiletune.autotune.lookup.winners import KernelOnDevice, WinnerLookup
from tiletune.autotune.values.answer import Answer
from tiletune.autotune.values.catalog import installed_targets
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.schema import Schema

_WAIT_S = 30.0
_CHECKS = {
    "reference": "against the reference",
    "majority": "against the majority of configurations",
    "unchecked": "no",
}


def command(
    kernel: Kernel,
    fields: Fields = None,
    device: Annotated[
        str | None, typer.Option(help="A device's name. The default is this machine's.")
    ] = None,
    triton: Annotated[str | None, typer.Option(help="The Triton version to judge staleness by.")] = None,
    kernel_version: Annotated[
        str | None, typer.Option(help="The kernel's version. The default is the one that was last run.")
    ] = None,
    db: Annotated[
        str | None,
        typer.Option(
            help="A database, an export or a service's URL. The default is what a program would read."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the configuration that is served for a shape, with its evidence."""
    raw = pairs(fields)
    source = sources.named(db) if db else sources.configured()
    device = device or machine.device_name()
    lookup, name = _read(source, kernel, device)
    version = kernel_version or version_at(kernel, lookup.versions(name or ""))
    finding = lookup.find(name, raw, device, triton, version) if name else Finding()
    if name is None or (answer := finding.answer) is None:
        if finding.absence:
            notice(finding.absence)
        else:
            _explain_absence(lookup, name, [kernel, *(fields or ())], device)
            tuned = {*source.devices(name, _WAIT_S), *lookup.shipped_devices(name)} if name else set()
            if others := sorted(tuned - {device}):
                notice(f"the kernel has records on {', '.join(others)}: name one with --device")
        if as_json:
            print_json(None)
        raise typer.Exit(1)
    schema = lookup.schema(name, version)
    if is_elsewhere(kernel, schema):
        notice(f"this is the answer for {name} as last tuned, from {schema.target}")
    if as_json:
        print_json(answer.to_json())
    else:
        _show(answer, schema)


def _read(source: sources.Source, named: str, device: str) -> tuple[WinnerLookup, str | None]:
    """The kernel's stored name, and of all the winners only its own on that device."""
    try:
        lookup = source.read(_WAIT_S, ())
    except sources.NoDatabaseError as error:
        notice(str(error))
        return WinnerLookup(), _name(named, WinnerLookup())
    name = _name(named, lookup)
    return source.read(_WAIT_S, [KernelOnDevice(name, device)]) if name else lookup, name


def _name(named: str, lookup: WinnerLookup) -> str | None:
    """None for a kernel that may exist but was never tuned."""
    if name := stored_name(named, lookup.schemas()):
        return name
    place = named.rpartition(":")[0]
    if not place and named not in installed_targets():
        raise unknown("kernel", named, lookup.schemas())
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"there is no file {place}, and no kernel from it is stored")
    return None


def _explain_absence(lookup: WinnerLookup, name: str | None, words: list[str], device: str) -> None:
    if name != words[0] or name in installed_targets() or lookup.schema(name).target:
        advice = f"to tune it, run: tiletune tune {shlex.join(words)}"
    else:
        advice = "tune it as file.py:name or, under triton_autotune, by running its program"
    notice(f"nothing is stored for this shape on {device}; {advice}")


def _show(answer: Answer, schema: Schema) -> None:
    study, trial = answer.winner.study, answer.winner.trial
    match = f"nearest, at distance {answer.distance:.2f}" if answer.match == "nearest" else "exact"
    spread = "" if trial.spread is None else f", spread {trial.spread:.1%}"
    error = "" if trial.error is None else f", error {trial.error:.2g}"
    simulated = " (simulated: says nothing of a GPU)" if study.device.simulated else ""
    rows = {
        "config": in_order(answer.config, schema),
        "match": match + (", shipped with tiletune" if answer.winner.shipped else ""),
        "tuned on": brief(study.shape, schema),
        "device": study.device.name,
        "latency": None if trial.latency_us is None else f"{trial.latency_us:.2f} µs{spread}{simulated}",
        "checked": _CHECKS[trial.check] + error,
        "measured": f"{trial.measured_at:%Y-%m-%d %H:%M %Z}, Triton {study.environment.triton}, "
        f"torch {study.environment.torch}",
        "version": study.version,
        "stale": "yes: measured under another kernel version or environment" if answer.stale else None,
    }
    for label, value in rows.items():
        if value is not None:
            print_line(f"{label:<9} {value}")
