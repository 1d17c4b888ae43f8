"""Trials in T4, the results format that auto-tuners such as Kernel Tuner and KTT share."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TextIO

from tiletune.autotune.values.records import Status, Study, Trial
from tiletune.autotune.values.stored import StudyRecord

_INVALIDITY = {
    Status.OK: "correct",
    Status.WRONG: "correctness",
    Status.UNFIT: "compile",
    Status.CRASHED: "runtime",
    Status.TIMEOUT: "timeout",
}


def write(rows: Sequence[tuple[StudyRecord, Trial]], file: TextIO) -> None:
    file.write('{"schema_version": "1.0.0", "metadata": {"timeunit": "milliseconds"}, "results": [')
    for number, (record, trial) in enumerate(rows):
        file.write((",\n" if number else "\n") + json.dumps(result(record.study, trial)))
    file.write("\n]}\n")


def result(study: Study, trial: Trial) -> dict[str, Any]:
    times_ms = [trial.latency_us / 1000] if trial.ok and trial.latency_us is not None else []
    return {
        "timestamp": trial.measured_at.isoformat(),
        "configuration": trial.config,
        "objectives": ["time"],
        "times": {"runtimes": times_ms},
        "invalidity": _INVALIDITY[trial.status],
        "correctness": int(trial.ok),
        "measurements": [{"name": "time", "value": ms, "unit": "ms"} for ms in times_ms],
        # T4 expects one problem a file, so it has no place of its own for these.
        "tiletune": {
            "kernel": study.kernel,
            "kernel_version": study.version,
            "shape": study.shape,
            "device": study.device.name,
            "simulated": study.device.simulated,
            "environment": asdict(study.environment),
            "phase": trial.phase,
            "check": trial.check,
            "detail": trial.detail,
        },
    }
