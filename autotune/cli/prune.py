"""`tiletune prune`."""

from typing import Annotated, Any

import typer

from tiletune.autotune.cli import options
from tiletune.autotune.cli.output import notice, print_json, print_line, print_table
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import StoreError
from tiletune.autotune.values.stored import Prunable


def command(
    yes: Annotated[bool, typer.Option("--yes", help="Delete them, rather than only show them.")] = False,
    db: options.Database = None,
    as_json: options.AsJson = False,
) -> None:
    """Show the trials of outdated searches, or delete them. Winners, finalists and failures are all kept."""
    try:
        with Store.open(db, read_only=not yes, create=False) as store:
            found = store.prunable()
            trials = store.prune() if yes else sum(each.trials for each in found)
            if yes and trials:
                _compact(store)
    except MissingStoreError as error:
        notice(str(error))
        if as_json:
            print_json({"deleted": False, "trials": 0, "items": []})
        raise typer.Exit(1) from None
    if as_json:
        print_json({"deleted": yes, "trials": trials, "items": [_to_json(each) for each in found]})
    elif not trials:
        print_line("Nothing to prune: no shape has been searched again since an upgrade or an edit.")
    else:
        rows = ([each.kernel, each.device, each.setup, each.shapes, each.trials] for each in found)
        print_table(["kernel", "device", "searched under", ">shapes", ">trials"], rows)
        what = f"{trials:,} screening trial{'s' * (trials != 1)}"
        print_line(f"\nDeleted {what}." if yes else f"\nWould delete {what}. Give --yes to do so.")


def _compact(store: Store) -> None:
    try:
        store.compact()
    except StoreError as error:
        notice(f"{error}. The file keeps its size, and new trials will use the room")


def _to_json(each: Prunable) -> dict[str, Any]:
    counts = {"shapes": each.shapes, "trials": each.trials}
    return {"kernel": each.kernel, "device": each.device, "versions": each.setup.to_json(), **counts}
