"""Creating, migrating and refusing databases."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from support.cli import environment
from support.made_up import passed, study, winning_block
from tiletune.autotune.store import opening, tables
from tiletune.autotune.store.database import Database
from tiletune.autotune.store.location import MissingStoreError, is_export, locate
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import StoreError
from tiletune.migrations import VERSION_TABLE


def run_sql(source, *statements):
    with closing(Database(locate(source), False, 5)) as database, database.writing() as connection:
        results = [connection.exec_driver_sql(statement) for statement in statements]
        return results[-1].scalar() if results[-1].returns_rows else None


def files(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def make_first_revision(source):
    with closing(Database(locate(source), False, 5)) as database:
        opening.migrate(database, "0001")
        Store(database).record(study(), [passed(64)])


def test_the_migrations_build_the_tables_that_the_code_describes(store):
    with store._database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert context.get_current_revision() == opening.known_revisions()[-1]
        assert compare_metadata(context, tables.metadata) == []


def test_an_older_database_is_migrated_with_its_trials(database_url):
    make_first_revision(database_url)
    with Store.open(database_url) as store:
        assert winning_block(store, study()) == 64
    assert run_sql(database_url, f"SELECT * FROM {VERSION_TABLE}") == opening.known_revisions()[-1] != "0001"


def test_a_file_is_backed_up_once_before_it_is_migrated(tmp_path):
    make_first_revision(tmp_path / "a.db")
    for _ in range(2):
        Store.open(tmp_path / "a.db").close()
    [backup] = tmp_path.glob("a.db.*")
    assert run_sql(backup, f"SELECT * FROM {VERSION_TABLE}") == "0001"
    assert run_sql(backup, "SELECT count(*) FROM trials") == 1


def test_a_migration_that_fails_part_way_changes_nothing(database_url, monkeypatch):
    def fail(*args, **options):
        raise OSError("cut short")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="cut short"):
        patch.setattr("alembic.op.create_index", fail)
        Store.open(database_url)
    with pytest.raises(MissingStoreError):
        Store.open(database_url, read_only=True)
    Store.open(database_url).close()


def newer(source):
    Store.open(source).close()
    run_sql(source, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")


def foreign(source):
    run_sql(source, "CREATE TABLE alembic_version (version_num TEXT)", "CREATE TABLE trials (id INTEGER)")


def foreign_with_a_pending_log(path):
    live = path.with_name("live")
    with closing(sqlite3.connect(live, isolation_level=None)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        for suffix in ("", "-wal"):
            shutil.copy(f"{live}{suffix}", f"{path}{suffix}")


def truncated(path):
    Store.open(path).close()
    os.truncate(path, 5000)


@pytest.mark.parametrize(("make", "cause"), [(newer, "newer release"), (foreign, "not a tiletune database")])
def test_a_database_that_is_not_ours_to_change_is_refused(database_url, make, cause):
    make(database_url)
    with pytest.raises(StoreError, match=cause):
        Store.open(database_url)


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (newer, "newer release"),
        (foreign, "not a tiletune database"),
        (foreign_with_a_pending_log, "not a tiletune database"),
        (truncated, "damaged"),
        (lambda path: path.write_text("my notes\n" * 100), "not a database"),
        (lambda path: path.write_text("x"), "not a database"),
        (lambda path: path.write_text('{"format": "tiletune"}'), "export, it is read-only"),
    ],
)
def test_a_refused_file_is_left_byte_for_byte(tmp_path, make, cause, read_only):
    make(tmp_path / "a.db")
    before = files(tmp_path)
    with pytest.raises(StoreError, match=cause):
        Store.open(tmp_path / "a.db", read_only=read_only)
    after = files(tmp_path)
    if "a.db-wal" in before:
        del after["a.db-shm"]  # SQLite cannot read a log without making its index
    assert after == before


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{}/missing/a.db", "the folder .*missing does not exist"),
        ("{}", "is a folder"),
        ("sqlite://", "in-memory"),
        ("mysql://me:hunter2@127.0.0.1/x", "mysql databases are not supported"),
        ("postgresql://me:hunter2@127.0.0.1:port/x", "malformed"),
        ("postgresql://me:a@hunter2@127.0.0.1/x", "%40"),
        ("postgresql://me:hunter2@/x?host={}", "cannot .* the database postgresql://me"),
        ("postgresql://me@/x?host={}&password=hunter2", "cannot .* the database postgresql://me"),
    ],
)
def test_a_bad_place_is_named_and_a_password_is_not(tmp_path, source, cause):
    with pytest.raises(StoreError, match=cause) as raised:
        Store.open(source.format(tmp_path))
    assert "hunter2" not in str(raised.value)
    assert files(tmp_path) == {}


def test_a_wrong_password_is_not_repeated(postgres_url):
    url = sa.make_url(postgres_url).set(username="nobody", password="hunter2")
    with pytest.raises(StoreError, match="nobody") as raised:
        Store.open(url.render_as_string(hide_password=False))
    assert "hunter2" not in str(raised.value)


def test_the_default_is_the_variable_and_then_the_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    Store.open().close()
    monkeypatch.setenv("TILETUNE_DB", str(tmp_path / "a b?#%41.db"))
    with Store.open() as store, Store.open(store.url) as again:
        assert again.name == store.name
    made = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.db")}
    assert made == {"data/tiletune/tiletune.db", "a b?#%41.db"}


def test_read_only_creates_nothing_and_migrates_nothing(tmp_path):
    with pytest.raises(MissingStoreError):
        Store.open(tmp_path / "a.db", read_only=True)
    assert files(tmp_path) == {}
    make_first_revision(tmp_path / "a.db")
    before = files(tmp_path)
    with Store.open(tmp_path / "a.db", read_only=True) as store:
        assert winning_block(store, study()) == 64
        with pytest.raises(StoreError, match="read-only"):
            store.record(study(), [passed(128)])
    assert files(tmp_path) == before


UNPRIVILEGED = """
import os, sys
from tiletune.autotune.store.store import Store

Store.open(sys.argv[1], read_only=True).close()  # imports all that it needs while it may
if os.getuid() == 0:
    os.setuid(65534)
print(len(Store.open(sys.argv[1], read_only=True).evidence()))
Store.open(sys.argv[1])
"""


def test_a_database_in_a_folder_that_cannot_be_written_is_still_read():
    with tempfile.TemporaryDirectory() as folder:  # another user cannot enter tmp_path
        path = Path(folder, "a.db")
        with Store.open(path) as store:
            store.record(study(), [passed(64)])
        path.parent.chmod(0o555)
        command = [sys.executable, "-c", UNPRIVILEGED, path]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr
    assert "its folder" in done.stderr


@pytest.mark.parametrize("read_only", [False, True])
def test_a_lock_held_by_another_is_waited_for_only_so_long(tmp_path, read_only):
    Store.open(tmp_path / "a.db").close()
    with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match=r"locked for more than 0\.1 s"):
            Store.open(tmp_path / "a.db", read_only=read_only, wait_s=0.1)


def test_a_reader_is_not_held_up_by_a_writer(store):
    store.record(study(), [passed(64)])
    with store._database.writing() as connection:
        connection.execute(tables.winners.delete())
        with Store.open(store.url, read_only=True, wait_s=0.1) as reader:
            assert winning_block(reader, study()) == 64


def test_asking_whether_an_open_database_is_an_export_keeps_its_locks(tmp_path):
    path = tmp_path / "a.db"
    visit = (
        f"import sqlite3; c = sqlite3.connect({str(path)!r}); c.execute('SELECT * FROM counter'); c.close()"
    )
    with Store.open(path) as store, store._database.reading():
        assert not is_export(path)
        subprocess.run([sys.executable, "-c", visit], check=True)
        # The visitor deletes the log if it finds no other process's lock.
        assert (tmp_path / "a.db-wal").exists()


def test_opening_a_current_database_imports_neither_alembic_nor_torch(tmp_path):
    Store.open(tmp_path / "a.db").close()
    script = (
        "import sys; from tiletune.autotune.store.store import Store; Store.open(sys.argv[1]).close();"
        "sys.exit(bool({'alembic', 'torch'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "a.db"], env=environment()).returncode == 0
    )
