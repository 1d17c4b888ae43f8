"""Puts winners into a real store without measuring anything, for tests of how they are served."""

import itertools
import json
from datetime import UTC, datetime, timedelta

from tiletune.autotune.exchange.document import to_text
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Device, Environment, Phase, Status, Study, Trial, Workload

H100 = Device("NVIDIA H100 80GB HBM3", "sm_90", 132)
A100 = Device("NVIDIA A100-SXM4-80GB", "sm_80", 108)
SIMULATOR = Device("interpreter", "cpu", 0)
TODAY = Environment("3.6.0", "2.11.0", "13.0", "580.1")
_seconds = itertools.count()


def crown(store, schema, fields, config, *, device=H100, environment=TODAY, version="v1", signature=None):
    """Does to the store what a sweep does. Each winner is newer than the one before."""
    study = Study(schema.name, version, schema.parse(fields), device, environment)
    store.save_kernel(schema, version)
    store.note_device(device, environment)
    store.open_study(study, Workload(call_signature=signature))
    at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_seconds))
    store.record(study, [Trial(Config(config), Status.OK, Phase.FINAL, 9.2, 0.01, 0.002, measured_at=at)])
    return study


def withdraw(store, study, config):
    store.record(study, [Trial(Config(config), Status.WRONG, Phase.VALIDATION, detail="a wrong row")])


def exported(store, kernel=None, device=None):
    return json.loads("".join(to_text(store.snapshot(kernel, device))))
