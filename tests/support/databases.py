"""Fresh databases of both kinds. Import the fixtures by name into a test module or a conftest.py."""

import os
import uuid

import pytest
import sqlalchemy as sa

from tiletune.autotune.store.location import locate
from tiletune.autotune.store.store import Store


def _fresh_postgres():
    server = os.environ.get("TILETUNE_TEST_POSTGRES")
    if not server:
        pytest.skip("needs a PostgreSQL server in TILETUNE_TEST_POSTGRES: run under .ci/postgres")
    name = f"tiletune_{uuid.uuid4().hex}"
    admin = sa.create_engine(locate(server).url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    yield sa.make_url(server).set(database=name).render_as_string(hide_password=False)
    with admin.connect() as connection:
        connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def postgres_url():
    yield from _fresh_postgres()


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    """The URL of a database that nothing has opened yet."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'results.db'}"
    else:
        yield from _fresh_postgres()


@pytest.fixture
def store(database_url):
    with Store.open(database_url) as opened:
        yield opened
