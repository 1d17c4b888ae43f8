"""`tiletune import`."""

from typing import Annotated

import typer

from tiletune.autotune.cli import options
from tiletune.autotune.cli.output import print_json, print_line
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.store.store import Store


def command(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="What `tiletune export` wrote; - is standard input.")
    ],
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """Merge an export into the database. Importing it again changes nothing."""
    snapshot = read_export("/dev/stdin" if file == "-" else file)
    with Store.open(db) as store:
        merged = store.merge(snapshot)
    known = sum(len(record.trials) for record in snapshot.studies) - merged.trials
    if as_json:
        print_json({"trials": merged.trials, "winners": merged.winners, "known": known})
    else:
        print_line(f"new trials: {merged.trials}, new winners: {merged.winners}, known before: {known}")
