"""Kernels, devices, studies, trials and what is derived from them."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
MOMENT = sa.DateTime(timezone=True)


def _required(kind: Any, *names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, **options) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _id() -> sa.Column[int]:
    return sa.Column("id", ID, primary_key=True)


def _reference(name: str, table: str, **options: Any) -> sa.Column[int]:
    options = {"nullable": False, "autoincrement": False} | options
    return sa.Column(name, ID, sa.ForeignKey(f"{table}.id"), **options)


def upgrade() -> None:
    _registry()
    _studies()
    _trials()
    _derived()
    _runs()


def _registry() -> None:
    counter = op.create_table(
        "counter",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        *_required(ID, "revision"),
    )
    op.bulk_insert(counter, [{"id": 1, "revision": 0}])
    op.create_table(
        "kernels",
        sa.Column("name", sa.Text, primary_key=True),
        *_required(sa.Text, "version", "schema", "target"),
    )
    op.create_table(
        "environments",
        _id(),
        *_required(sa.Text, "triton", "torch", "runtime", "driver"),
        sa.UniqueConstraint("triton", "torch", "runtime", "driver", name="uq_environments"),
    )
    op.create_table(
        "devices",
        _id(),
        *_required(sa.Text, "name", "arch"),
        *_required(sa.Integer, "multiprocessors"),
        _reference("environment_id", "environments"),
        *_optional(sa.Double, "bytes_per_s", "flops_per_s", "launch_us"),
        sa.UniqueConstraint("name", "arch", "multiprocessors", name="uq_devices"),
    )


def _studies() -> None:
    op.create_table(
        "shapes",
        _id(),
        *_required(sa.Text, "key", "kernel"),
        _reference("device_id", "devices"),
        *_required(sa.Text, "shape"),
        *_required(ID, "revision", server_default="0"),
        sa.UniqueConstraint("key", name="uq_shapes"),
    )
    op.create_index("ix_shapes_kernel", "shapes", ["kernel", "device_id"])
    op.create_index("ix_shapes_revision", "shapes", ["revision"])
    op.create_table(
        "studies",
        _id(),
        _reference("shape_id", "shapes"),
        *_required(sa.Text, "version"),
        _reference("environment_id", "environments"),
        *_optional(sa.Text, "name"),
        *_optional(sa.Double, "flops", "bytes"),
        *_optional(sa.Text, "call_signature"),
        *_required(sa.Integer, "ok", "wrong", "unfit", "crashed", "timeout", server_default="0"),
        *_optional(MOMENT, "last_trial_at"),
        sa.UniqueConstraint("shape_id", "version", "environment_id", name="uq_studies"),
    )
    op.create_table(
        "searches",
        _reference("study_id", "studies", primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
    )


def _trials() -> None:
    op.create_table(
        "trials",
        _id(),
        *_required(sa.Text, "uid"),
        _reference("study_id", "studies"),
        *_required(sa.Text, "kernel"),
        *_optional(ID, "run_id"),
        *_required(sa.Text, "config", "status", "phase"),
        *_optional(sa.Double, "latency_us", "spread", "error"),
        *_required(sa.Text, "detail", "checked_by"),
        *_optional(sa.Text, "timer"),
        *_optional(sa.Double, "yardstick_us"),
        *_optional(sa.Integer, "clock_mhz"),
        *_required(sa.Text, "throttle"),
        *_optional(sa.Double, "timeout_s"),
        *_required(MOMENT, "measured_at"),
        sa.UniqueConstraint("uid", name="uq_trials"),
    )
    op.create_index("ix_trials_study", "trials", ["study_id", "id"])
    op.create_index("ix_trials_kernel", "trials", ["kernel", "id"])
    op.create_index("ix_trials_kernel_status", "trials", ["kernel", "status", "id"])
    op.create_index("ix_trials_status", "trials", ["status", "id"])
    op.create_index("ix_trials_run", "trials", ["run_id", "id"])
    op.create_table(
        "baselines",
        _reference("study_id", "studies", primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        *_optional(ID, "run_id"),
        *_required(sa.Double, "latency_us"),
        *_optional(sa.Double, "spread"),
        *_required(sa.Text, "timer"),
        *_required(MOMENT, "measured_at"),
    )


def _derived() -> None:
    op.create_table(
        "winners",
        _reference("study_id", "studies", primary_key=True),
        _reference("trial_id", "trials"),
        *_required(sa.Text, "config"),
        *_optional(sa.Double, "latency_us"),
        *_required(MOMENT, "measured_at"),
        *_optional(sa.Double, "default_us"),
        *_optional(sa.Text, "torch_name"),
        *_optional(sa.Double, "torch_us"),
    )
    op.create_table(
        "withdrawals",
        _reference("trial_id", "trials", primary_key=True),
        _reference("shape_id", "shapes"),
        *_required(sa.Text, "config"),
    )
    op.create_index("ix_withdrawals_shape", "withdrawals", ["shape_id"])


def _runs() -> None:
    op.create_table(
        "runs",
        _id(),
        *_required(sa.Text, "kind", "state"),
        *_required(sa.JSON, "request"),
        *_optional(sa.JSON, "results"),
        *_required(sa.Text, "error", server_default=""),
        *_required(MOMENT, "created_at"),
        *_optional(MOMENT, "started_at", "finished_at"),
    )
    op.create_table(
        "validations",
        _id(),
        *_optional(ID, "run_id"),
        _reference("study_id", "studies"),
        *_required(sa.Text, "config"),
        *_optional(sa.Double, "tuned_us"),
        *_required(sa.Text, "verdict", "detail"),
        *_optional(sa.Double, "ratio"),
        _reference("checked_study_id", "studies", nullable=True),
        *_optional(sa.Text, "trial_uid", "replacement"),
        *_required(MOMENT, "created_at"),
        sa.UniqueConstraint("run_id", "study_id", name="uq_validations"),
    )
    op.create_index("ix_validations_study", "validations", ["study_id", "id"])
