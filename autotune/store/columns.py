"""Column types that behave alike on SQLite and PostgreSQL."""

import math
from datetime import UTC, datetime

import sqlalchemy as sa

# SQLite numbers rows by itself only where the key's type is spelled INTEGER.
Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def storable(text: str) -> str:
    """A compiler's output may hold NUL or half a surrogate pair, which PostgreSQL refuses."""
    return text.replace("\0", "\ufffd").encode(errors="backslashreplace").decode()


class Text(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else storable(value)


class Real(sa.TypeDecorator[float]):
    """NaN and the infinities are stored as NULL: JSON has no way to say them."""

    impl = sa.Double
    cache_ok = True

    def process_bind_param(self, value: float | None, dialect: sa.Dialect) -> float | None:
        return float(value) if value is not None and math.isfinite(value) else None


class Moment(sa.TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone, and PostgreSQL answers in the session's."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value.astimezone(UTC) if value else None

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
