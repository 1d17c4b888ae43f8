"""Going over more trials than the memory may hold."""

from collections.abc import Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store import tables, trials
from tiletune.autotune.store.store import Store
from tiletune.autotune.store.stored import StoredTrial

_PAGE = 20_000


def count_trials(store: Store, kernel: str | None, device: str | None) -> int:
    with store.reading() as connection:
        conditions = trials.matching(connection, kernel, None, None, None, device)
        query = sa.select(sa.func.count()).select_from(tables.trials).where(*conditions)
        return connection.execute(query).scalar_one()


def each_trial(
    store: Store, kernel: str | None, fields: Mapping[str, Any], device: str | None
) -> Iterator[StoredTrial]:
    after = None
    while True:
        page = store.trials(kernel, fields, device=device, after=after, limit=_PAGE)
        yield from page.items
        if (after := page.next) is None:
            return
