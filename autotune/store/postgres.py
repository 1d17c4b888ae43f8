"""How connections are made to PostgreSQL."""

import math
from typing import Any

import sqlalchemy as sa

from tiletune.autotune.store.location import Location
from tiletune.autotune.values.errors import StoreError


def make_engine(location: Location, read_only: bool, wait_s: float) -> sa.Engine:
    patience = {} if "connect_timeout" in location.url.query else {"connect_timeout": math.ceil(wait_s) or 1}
    try:
        # Left to a database in SQL_ASCII, the encoding would make psycopg give every text as bytes.
        settings = {**patience, "client_encoding": "utf8"}
        engine = sa.create_engine(
            location.url, connect_args=settings, pool_pre_ping=True, pool_timeout=wait_s
        )
    except ImportError:
        raise StoreError("PostgreSQL needs psycopg: pip install 'tiletune[postgres]'") from None

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        connection.execute(f"SET lock_timeout = {max(1, round(wait_s * 1000))}")
        if read_only:
            connection.execute("SET default_transaction_read_only = on")
        connection.commit()

    return engine
