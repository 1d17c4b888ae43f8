"""`tiletune runs`"""

from typing import Annotated

import typer

from tiletune.autotune.cli.options import AsJson, Database
from tiletune.autotune.cli.output import notice, print_json, print_table
from tiletune.autotune.exchange.browsing import browse
from tiletune.autotune.runs import report
from tiletune.autotune.store.location import MissingStoreError
from tiletune.autotune.store.queue import RunQueue
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_INT
from tiletune.autotune.values.runs import Run, RunState, WorkerRecord


def command(
    run_id: Annotated[int | None, typer.Argument(metavar="[ID]", min=1, max=MAX_INT, help="One run.")] = None,
    state: Annotated[RunState | None, typer.Option(help="Only runs in this state.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The most runs to list.")] = 50,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the run ID.")] = False,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first, or show or cancel one. With ID, --json holds its results."""
    if cancel and run_id is None:
        raise InputError("--cancel needs the id of a run")
    try:
        with Store.open(db, create=False) if cancel else browse(db) as store:
            runs = store.queue
            found = runs.page(state, limit=limit).items if run_id is None else [_one(runs, run_id, cancel)]
            workers = runs.workers()
    except MissingStoreError as error:
        if run_id is not None:
            raise
        notice(str(error))
        found, workers = [], []
    if as_json and run_id is not None:
        print_json(report.whole(found[0], workers))
    elif as_json:
        print_json({"items": [report.summary(run, workers) for run in found]})
    elif found:
        columns = (">id", "kind", "kernel", "state", ">progress", "created", "worker", "note")
        print_table(columns, (_row(run, workers) for run in found))
    else:
        notice(f"no {state} runs" if state else "no runs yet; `tiletune tune` makes one")


def _one(runs: RunQueue, run_id: int, cancel: bool) -> Run:
    if cancel and runs.get(run_id):
        runs.cancel(run_id)
    if (run := runs.get(run_id)) is None:
        raise InputError(f"there is no run {run_id}")
    return run


def _row(run: Run, workers: list[WorkerRecord]) -> list[object]:
    progress = f"{int(run.progress.done)}/{run.progress.total}" if run.progress.total else None
    note = run.error or report.waiting(run, workers) or run.progress.note
    state = "cancelling" if run.cancelling else run.state
    return [run.id, run.kind, run.kernel, state, progress, report.timestamp(run.created_at), run.worker, note]
