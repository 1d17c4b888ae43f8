"""`tiletune export`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

import typer

from tiletune.autotune.cli import options
from tiletune.autotune.cli.engines import export_files
from tiletune.autotune.cli.output import notice, print_json
from tiletune.autotune.cli.selection import select
from tiletune.autotune.engines.engine import engines
from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.exchange.destination import STANDARD_OUTPUT
from tiletune.autotune.exchange.memory import require_memory
from tiletune.autotune.exchange.writing import Format, export
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.evidence import is_fault
from tiletune.autotune.values.stored import Snapshot, StoredTrial, StudyRecord

_NOTHING = Snapshot({}, [], [])
_MEMORY_PER_TRIAL = 800  # bytes; about 600 were measured, for trials with short details


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write; - is standard output.")],
    kernel: options.OptionalKernel = None,
    fields: options.Fields = None,
    everything: Annotated[bool, typer.Option("--all", help="Every trial, not only the winners.")] = False,
    form_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="json|csv|t4|vllm|sglang",
            help="Only json can be imported. The default is csv for a .csv file, else json. "
            "For an engine, FILE is a folder.",
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Only this device model's.")] = None,
    force: options.Force = False,
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the winners, with their evidence, to a file that another machine can import or serve from."""
    form_name = (form_name or ("csv" if file.lower().endswith(".csv") else "json")).lower()
    if form_name not in set(Format):
        if form_name not in engines():
            raise unknown("format", form_name, [*Format, *engines()])
        if everything:
            raise InputError("an engine's files hold only winners: leave out --all")
        words = [*([kernel] if kernel else []), *(fields or ())]
        export_files(engines()[form_name], file, words, device, force, db, as_json)
        return
    form = Format(form_name)
    snapshot, trials = _NOTHING, 0
    try:
        with browse(db) as store:
            snapshot, selection = _read(store, kernel, fields, device, everything, form)
            if snapshot.studies:  # a slip in --db must not leave an empty export, even with --force
                trials = export(
                    snapshot, file, form, everything, selection=selection, database=db, force=force
                )
    except MissingStoreError as error:
        notice(str(error))
    winners = sum(record.winner is not None for record in snapshot.studies)
    if as_json and file not in STANDARD_OUTPUT:
        print_json({"file": file, "format": form, "winners": winners, "trials": trials})
    if not snapshot.studies:
        notice("nothing is stored that matches, so nothing was written")
        raise typer.Exit(1)
    if file not in STANDARD_OUTPUT:
        notice(f"wrote {file}: {winners} winner{'s' * (winners != 1)}, {trials} trial{'s' * (trials != 1)}")


def _read(
    store: Store,
    kernel: str | None,
    words: list[str] | None,
    device: str | None,
    everything: bool,
    form: Format,
) -> tuple[Snapshot, Iterable[StoredTrial]]:
    """What to write, and all the trials that pass the filters."""
    fields: dict[str, Any] = {}
    if kernel is not None:
        if not (chosen := select(store.kernels(), kernel, words)):
            return _NOTHING, ()
        schema, fields = chosen
        kernel = schema.name
    if everything:
        count = store.count_trials(kernel, device)
        advice = "export each KERNEL or --device to a file of its own, or leave out --all"
        require_memory(count * _MEMORY_PER_TRIAL, f"exporting {count:,} trials", advice)
    snapshot = store.snapshot(kernel, device, everything)
    studies = [record for record in snapshot.studies if fields.items() <= record.study.shape.items()]
    if fields and studies and form is Format.JSON:
        studies = _with_faulty_shapes(snapshot, studies)
    return replace(snapshot, studies=studies), store.each_trial(kernel, fields, device)


def _with_faulty_shapes(snapshot: Snapshot, chosen: list[StudyRecord]) -> list[StudyRecord]:
    """Without their records, a reader could lend a winner to the very shape that it is wrong on."""
    if not any(schema.nearest for kernel in snapshot.kernels.values() for schema in kernel.versions.values()):
        return chosen
    faulty = (record for record in snapshot.studies if any(map(is_fault, record.withdrawals)))
    shapes = {record.study.shape for record in (*chosen, *faulty)}
    return [record for record in snapshot.studies if record.study.shape in shapes]
