"""The tables as the newest migration leaves them. Shapes and configurations are stored as JSON text."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    UniqueConstraint,
    false,
)

from tiletune.autotune.store.columns import Id, Moment, Real, Text

metadata = MetaData()

# One row. See `revisions.advance`.
counter = Table(
    "counter",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("revision", Id, nullable=False),
)

# A random number for each of the latest revisions. See `revisions.follow`.
marks = Table(
    "marks",
    metadata,
    Column("slot", Integer, primary_key=True, autoincrement=False),
    Column("mark", Id, nullable=False),
)

kernels = Table(
    "kernels",
    metadata,
    Column("name", Text, primary_key=True),
    Column("version", Text, nullable=False),  # the latest seen
    Column("schema", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("nearest_space", Text),  # for the views: its space, where it declares `nearest`
)

environments = Table(
    "environments",
    metadata,
    Column("id", Id, primary_key=True),
    Column("triton", Text, nullable=False),
    Column("torch", Text, nullable=False),
    Column("runtime", Text, nullable=False),
    Column("driver", Text, nullable=False),
    UniqueConstraint("triton", "torch", "runtime", "driver", name="uq_environments"),
)

devices = Table(
    "devices",
    metadata,
    Column("id", Id, primary_key=True),
    Column("name", Text, nullable=False),
    Column("arch", Text, nullable=False),
    Column("multiprocessors", Integer, nullable=False),
    Column("environment_id", Id, ForeignKey("environments.id"), nullable=False),  # the last seen
    Column("bytes_per_s", Real),
    Column("flops_per_s", Real),
    Column("launch_us", Real),
    UniqueConstraint("name", "arch", "multiprocessors", name="uq_devices"),
)

# One kernel's shape on one device model. `key` is a digest of the three, since a shape's text can be
# longer than PostgreSQL will index. `revision` is when its winners or withdrawals last changed.
shapes = Table(
    "shapes",
    metadata,
    Column("id", Id, primary_key=True),
    Column("key", Text, nullable=False),
    Column("kernel", Text, nullable=False),
    Column("device_id", Id, ForeignKey("devices.id"), nullable=False),
    Column("shape", Text, nullable=False),
    Column("revision", Id, nullable=False, server_default="0"),
    UniqueConstraint("key", name="uq_shapes"),
    Index("ix_shapes_kernel", "kernel", "device_id", "revision"),
    Index("ix_shapes_revision", "revision"),
)

# A shape under one kernel version and environment. The columns named after statuses count its trials.
studies = Table(
    "studies",
    metadata,
    Column("id", Id, primary_key=True),
    Column("shape_id", Id, ForeignKey("shapes.id"), nullable=False),
    Column("version", Text, nullable=False),
    Column("environment_id", Id, ForeignKey("environments.id"), nullable=False),
    Column("name", Text),
    Column("flops", Real),
    Column("bytes", Real),
    Column("call_signature", Text),
    Column("ok", Integer, nullable=False, server_default="0"),
    Column("wrong", Integer, nullable=False, server_default="0"),
    Column("unfit", Integer, nullable=False, server_default="0"),
    Column("crashed", Integer, nullable=False, server_default="0"),
    Column("timeout", Integer, nullable=False, server_default="0"),
    Column("last_trial_at", Moment),
    UniqueConstraint("shape_id", "version", "environment_id", name="uq_studies"),
)

# Only appended to, but for `pruning`. `kernel` repeats the shape's, so that a page of one kernel's trials is
# one range of an index. `config` has its knobs sorted, so equal configurations have equal texts.
trials = Table(
    "trials",
    metadata,
    Column("id", Id, primary_key=True),
    Column("uid", Text, nullable=False),
    Column("study_id", Id, ForeignKey("studies.id"), nullable=False),
    Column("kernel", Text, nullable=False),
    Column("run_id", Id),
    Column("config", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("phase", Text, nullable=False),
    Column("latency_us", Real),
    Column("spread", Real),
    Column("error", Real),
    Column("detail", Text, nullable=False),
    Column("checked_by", Text, nullable=False),
    Column("timer", Text),
    Column("yardstick_us", Real),
    Column("clock_mhz", Integer),
    Column("throttle", Text, nullable=False),
    Column("timeout_s", Real),
    Column("measured_at", Moment, nullable=False),
    UniqueConstraint("uid", name="uq_trials"),
    Index("ix_trials_study", "study_id", "id"),
    Index("ix_trials_kernel", "kernel", "id"),
    Index("ix_trials_kernel_status", "kernel", "status", "id"),
    Index("ix_trials_status", "status", "id"),
    Index("ix_trials_run", "run_id", "id"),
)

# Derived from trials and baselines. The gains are default_us / latency_us and torch_us / latency_us.
winners = Table(
    "winners",
    metadata,
    Column("study_id", Id, ForeignKey("studies.id"), primary_key=True, autoincrement=False),
    Column("trial_id", Id, ForeignKey("trials.id"), nullable=False),
    Column("config", Text, nullable=False),
    Column("latency_us", Real),
    Column("measured_at", Moment, nullable=False),
    Column("default_us", Real),
    Column("torch_name", Text),  # the fastest baseline other than "default"
    Column("torch_us", Real),
    Index("ix_winners_trial", "trial_id"),  # or deleting a trial would scan the table for its foreign key
)

# Derived: the failed trials that bar their configurations from a shape, under their kernel versions.
withdrawals = Table(
    "withdrawals",
    metadata,
    Column("trial_id", Id, ForeignKey("trials.id"), primary_key=True, autoincrement=False),
    Column("shape_id", Id, ForeignKey("shapes.id"), nullable=False),
    Column("config", Text, nullable=False),
    Index("ix_withdrawals_shape", "shape_id"),
)

# The latest timing of each baseline.
baselines = Table(
    "baselines",
    metadata,
    Column("study_id", Id, ForeignKey("studies.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("run_id", Id),
    Column("latency_us", Real, nullable=False),
    Column("spread", Real),
    Column("timer", Text, nullable=False),
    Column("measured_at", Moment, nullable=False),
)

# The searches that ran to their end.
searches = Table(
    "searches",
    metadata,
    Column("study_id", Id, ForeignKey("studies.id"), primary_key=True),
    Column("digest", Text, primary_key=True),
)

# `study_id`, `config` and `tuned_us` are the winner's that was judged. `checked_study_id` and
# `trial_uid` say what was seen, and are NULL where it was skipped.
validations = Table(
    "validations",
    metadata,
    Column("id", Id, primary_key=True),
    Column("run_id", Id),
    Column("study_id", Id, ForeignKey("studies.id"), nullable=False),
    Column("config", Text, nullable=False),
    Column("tuned_us", Real),
    Column("verdict", Text, nullable=False),
    Column("detail", Text, nullable=False),
    Column("ratio", Real),
    Column("checked_study_id", Id, ForeignKey("studies.id")),
    Column("trial_uid", Text),
    Column("replacement", Text),
    Column("unchecked_version", Text),  # of a skip with no excuse: the kernel's version as last seen
    Column("created_at", Moment, nullable=False),
    UniqueConstraint("run_id", "study_id", name="uq_validations"),
    Index("ix_validations_study", "study_id", "id"),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("request", JSON, nullable=False),
    Column("results", JSON(none_as_null=True)),
    Column("error", Text, nullable=False, server_default=""),
    Column("created_at", Moment, nullable=False),
    Column("started_at", Moment),
    Column("finished_at", Moment),
    Column("kernel", Text),
    Column("idempotency_key", Text),
    Column("worker", Text),
    Column("durable", Boolean, nullable=False, server_default=false()),  # queued, not run by a command
    Column("cancelling", Boolean, nullable=False, server_default=false()),
    Column("claims", Integer, nullable=False, server_default="0"),  # only the latest claim may write
    Column("deaths", Integer, nullable=False, server_default="0"),  # leases that ran out
    Column("total", Integer, nullable=False, server_default="0"),
    Column("done", Real, nullable=False, server_default="0"),
    Column("lease_until", Real, nullable=False, server_default="0"),  # Unix time, by the database's clock
    Column("note", Text, nullable=False, server_default=""),
    Index("ix_runs_idempotency_key", "idempotency_key", unique=True),
    Index("ix_runs_state", "state", "id"),
)

# The winners that a validation set out to check. It changes what is served, so it cannot ask twice.
run_winners = Table(
    "run_winners",
    metadata,
    Column("run_id", Id, ForeignKey("runs.id"), primary_key=True),
    Column("trial_id", Id, ForeignKey("trials.id"), primary_key=True),
    Index("ix_run_winners_trial", "trial_id"),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("devices", JSON, nullable=False),
    Column("triton", Text, nullable=False),
    Column("kernels", JSON, nullable=False),
    Column("lease_until", Real, nullable=False),
)
