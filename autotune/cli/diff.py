"""`tiletune diff`."""

import os
from dataclasses import replace
from typing import Annotated

import typer

from tiletune.autotune.cli import options
from tiletune.autotune.cli.output import brief, notice, print_json, print_line, print_table
from tiletune.autotune.cli.selection import select
from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.exchange.diff import Diff, Outcome, ShapeChange, diff_setups, diff_snapshots
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.store.location import MissingStoreError, is_database, locate
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.stored import Snapshot, StoredKernel

_SIDE = "An export or a database; or versions, such as triton=3.6,driver=580 or version=1a2b."
_NEWS = (Outcome.BROKEN, Outcome.SLOWER, Outcome.FASTER, Outcome.MENDED)


def command(
    old: Annotated[str | None, typer.Argument(metavar="OLD", help=_SIDE)] = None,
    new: Annotated[str | None, typer.Argument(metavar="NEW", help="The same, for the other side.")] = None,
    kernel: Annotated[str | None, typer.Option("--kernel", metavar="KERNEL", help="Only this one's.")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Only this device model's.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="List the unchanged shapes too.")] = False,
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """Show what broke, slowed or sped up between two environments, kernel versions or exports.

    By default, between each kernel's last two. Exits with 1 if a shape broke or slowed, or none is compared.
    Versions are named triton, torch, runtime, driver and version, which is the kernel's. A start is enough.
    """
    if old and new and (_is_file(old) or _is_file(new)):
        if other := next((side for side in (old, new) if not _is_file(side)), None):
            raise InputError(f"there is no file {other}: compare two files, or two sets of versions")
        diff = _of_files(_read(old), _read(new), kernel, device)
    else:
        diff = _of_database(db, old, new, kernel, device)
    if as_json:
        print_json(diff.to_json())
    elif diff.changes:
        _show(diff, everything)
    if not diff.comparisons:
        notice("No shape has a result on both sides. After an upgrade or an edit, run `tiletune validate`.")
    if not diff.comparisons or diff.counts[Outcome.BROKEN] or diff.counts[Outcome.SLOWER]:
        raise typer.Exit(1)


def _is_file(side: str) -> bool:
    return "/" in side or side.lower().endswith((".json", ".db")) or os.path.isfile(side)  # noqa: PTH113


def _read(source: str) -> Snapshot:
    path = locate(source).path
    if path and not is_database(path):
        return read_export(source)
    with browse(source) as store:
        return store.snapshot()


def _of_files(old: Snapshot, new: Snapshot, kernel: str | None, device: str | None) -> Diff:
    name = _name(old.kernels | new.kernels, kernel)

    def narrowed(snapshot: Snapshot) -> Snapshot:
        of_kernel = (record for record in snapshot.studies if name in (None, record.study.kernel))
        return replace(snapshot, studies=[r for r in of_kernel if device in (None, r.study.device.name)])

    return diff_snapshots(narrowed(old), narrowed(new))


def _of_database(
    db: str | None, old: str | None, new: str | None, kernel: str | None, device: str | None
) -> Diff:
    try:
        with browse(db) as store:
            return diff_setups(store, old, new, _name(store.kernels(), kernel), device)
    except MissingStoreError as error:
        notice(str(error))
        return Diff([])


def _name(stored: dict[str, StoredKernel], kernel: str | None) -> str | None:
    chosen = select(stored, kernel, None) if kernel else None
    return chosen[0].name if chosen else kernel


def _show(diff: Diff, everything: bool) -> None:
    for kernel, device, old, new in diff.comparisons:
        print_line(f"{kernel} on {device}: {old.change_to(new) or f'the same versions ({new})'}")
    if listed := [each for each in diff.changes if everything or each.outcome in _NEWS]:
        print_line("")
        print_table(["kernel", "device", "shape", "verdict", ">latency", "evidence"], map(_row, listed))
    print_line("\n" + ", ".join(f"{count} {outcome}" for outcome, count in diff.counts.items() if count))


def _row(each: ShapeChange) -> list[str | None]:
    study = each.study
    shape = each.name or brief(study.shape, builtin_schemas().get(study.kernel))
    latency = None if each.ratio is None else f"{each.ratio - 1:+.1%}"
    return [study.kernel, study.device.name, shape, each.outcome, latency, each.detail]
