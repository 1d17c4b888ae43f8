"""Writing a snapshot to a file, in any of the formats."""

from collections.abc import Iterable
from enum import StrEnum
from functools import partial

from tiletune.autotune.exchange import document, losses, spreadsheet, t4
from tiletune.autotune.exchange.destination import Destination, FileKind
from tiletune.autotune.values.stored import Snapshot, StoredTrial


class Format(StrEnum):
    JSON = "json"
    CSV = "csv"
    T4 = "t4"


_READERS = {Format.JSON: losses.JSON, Format.CSV: losses.CSV, Format.T4: losses.T4}


def export(
    snapshot: Snapshot,
    file_name: str,
    form: Format,
    everything: bool,
    *,
    selection: Iterable[StoredTrial] = (),
    database: str | None = None,
    force: bool = False,
) -> int:
    """Returns the number of trials written. Only our own format has a place for withdrawals.

    `selection` is every trial that the snapshot was chosen from. An earlier export is replaced only if it
    holds no others.
    """
    rows = [
        (record, trial)
        for record in snapshot.studies
        for trial in record.trials
        if everything or form is Format.JSON or trial == record.winner
    ]
    reader = _READERS[form]
    loss = partial(losses.loss, reader, ((record.study, trial) for record, trial in rows), selection)
    kind = FileKind(f"a {form.upper()} export of tiletune's", reader.opening, loss)
    with Destination(file_name, kind, database, force).writing() as file:
        if form is Format.JSON:
            file.writelines(document.to_text(snapshot))
        else:
            (spreadsheet if form is Format.CSV else t4).write(rows, file)
    return len(rows)
