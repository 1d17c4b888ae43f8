"""Runs the migrations on the connection, and inside the transaction, that the store provides."""

from alembic import context

from tiletune.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
