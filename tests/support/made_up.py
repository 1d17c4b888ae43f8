"""Made-up records, for tests of storing and moving them."""

import itertools
from datetime import UTC, datetime, timedelta

from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Phase, Status, Study, Trial
from tiletune.autotune.values.schema import Schema

GPU = Device("Test GPU", "sm_90", 132)
OTHER_GPU = Device("Other GPU", "sm_80", 108)
OLD = Environment("3.6.0", "2.11.0", "12.8", "570.1")
NEW = Environment("3.8.0", "2.14.0", "13.0", "580.2")
SCHEMA = Schema(
    "scale",
    (Field("n"), Field("dtype", "dtype", "bf16")),
    {"block": (64, 128, 256), "num_warps": (4, 8)},
    ("n",),
    target="/home/someone/my.py:scale_rows",
)
_ticks = itertools.count()


def study(n=1000, *, kernel="scale", version="v1", device=GPU, environment=OLD, **fields):
    return Study(kernel, version, Shape({"n": n, "dtype": "bf16"} | fields), device, environment)


def config(block):
    return Config(block=block, num_warps=4)


def _trial(block, status, phase, **more):
    """Each is measured a second after the one made before it."""
    at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_ticks))
    return Trial(config(block), Status(status), Phase(phase), **({"measured_at": at} | more))


def passed(block, latency_us=10.0, phase="final", **more):
    return _trial(block, "ok", phase, latency_us=latency_us, spread=0.01, error=0.001, timer="graph", **more)


def failed(block, status="crashed", phase="screen", detail="it failed", **more):
    return _trial(block, status, phase, detail=detail, **more)


def winning_block(store, of):
    winner = store.winner(of)
    return winner and winner.trial.config["block"]
