"""Alembic's scripts. They run when a database is opened, from `store.opening`."""

# Not Alembic's usual name, so that another program's database is never taken for ours.
VERSION_TABLE = "tiletune_version"
