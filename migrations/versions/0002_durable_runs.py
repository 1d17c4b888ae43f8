"""The queue of runs, the workers that take from it, and their leases."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    for name in ("kernel", "idempotency_key", "worker"):
        op.add_column("runs", sa.Column(name, sa.Text))
    for name in ("durable", "cancelling"):
        op.add_column("runs", sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    for name in ("claims", "deaths", "total"):
        op.add_column("runs", sa.Column(name, sa.Integer, nullable=False, server_default="0"))
    for name in ("done", "lease_until"):
        op.add_column("runs", sa.Column(name, sa.Double, nullable=False, server_default="0"))
    op.add_column("runs", sa.Column("note", sa.Text, nullable=False, server_default=""))
    op.create_index("ix_runs_idempotency_key", "runs", ["idempotency_key"], unique=True)
    op.create_index("ix_runs_state", "runs", ["state", "id"])
    op.create_table(
        "run_winners",
        sa.Column("run_id", ID, sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column("trial_id", ID, sa.ForeignKey("trials.id"), primary_key=True),
    )
    op.create_table(
        "workers",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("devices", sa.JSON, nullable=False),
        sa.Column("triton", sa.Text, nullable=False),
        sa.Column("kernels", sa.JSON, nullable=False),
        sa.Column("lease_until", sa.Double, nullable=False),
    )
