"""`tiletune export`."""

from dataclasses import replace
from typing import Annotated

import typer

from tiletune.autotune.cli import options
from tiletune.autotune.cli.output import notice, print_json
from tiletune.autotune.cli.selection import select
from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.exchange.writing import STANDARD_OUTPUT, Format, export
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.store.stored import Snapshot

_NOTHING = Snapshot({}, [], [])


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write; - is standard output.")],
    kernel: options.OptionalKernel = None,
    fields: options.Fields = None,
    everything: Annotated[bool, typer.Option("--all", help="Every trial, not only the winners.")] = False,
    form: Annotated[
        Format | None,
        typer.Option(
            "--format", help="Only json can be imported. The default is csv for a .csv file, else json."
        ),
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Only this device model's.")] = None,
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """Write the winners, with their evidence, to a file that another machine can import or serve from."""
    form = form or (Format.CSV if file.lower().endswith(".csv") else Format.JSON)
    snapshot = _read(db, kernel, fields, device, everything)
    winners = sum(record.winner is not None for record in snapshot.studies)
    # An empty export must not take the place of a good one because of a slip in --db.
    trials = export(snapshot, file, form, everything) if snapshot.studies else 0
    if as_json and file != STANDARD_OUTPUT:
        print_json({"file": file, "format": form, "winners": winners, "trials": trials})
    if not snapshot.studies:
        notice("nothing is stored that matches, so nothing was written")
        raise typer.Exit(1)
    notice(f"wrote {file}: {winners} winner{'s' * (winners != 1)}, {trials} trial{'s' * (trials != 1)}")


def _read(
    db: str | None, kernel: str | None, words: list[str] | None, device: str | None, everything: bool
) -> Snapshot:
    try:
        with browse(db) as store:
            if kernel is None:
                return store.snapshot(None, device, everything)
            if not (chosen := select(store.kernels(), kernel, words)):
                return _NOTHING
            schema, fields = chosen
            snapshot = store.snapshot(schema.name, device, everything)
    except MissingStoreError as error:
        notice(str(error))
        return _NOTHING
    return replace(snapshot, studies=[r for r in snapshot.studies if fields.items() <= r.study.shape.items()])
