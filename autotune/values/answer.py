"""The answer to a look-up."""

from dataclasses import asdict, dataclass
from datetime import UTC
from typing import Any, Literal

from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Winner


@dataclass(frozen=True, slots=True)
class Answer:
    """A winner, offered for `shape`. Its figures are those of the shape that it was tuned on."""

    shape: Shape
    winner: Winner
    match: Literal["exact", "nearest"] = "exact"
    distance: float = 0.0
    stale: bool = False

    @property
    def config(self) -> Config:
        return self.winner.trial.config

    def to_json(self) -> dict[str, Any]:
        study, trial = self.winner.study, self.winner.trial
        return {
            "kernel": study.kernel,
            "device": study.device.name,
            "shape": self.shape,
            "config": trial.config,
            "match": self.match,
            "tuned_shape": study.shape,
            "distance": self.distance,
            "latency_us": trial.latency_us,
            "spread": trial.spread,
            "error": trial.error,
            "check": trial.check,
            "stale": self.stale,
            "simulated": study.device.simulated,
            "shipped": self.winner.shipped,
            "measured_at": trial.measured_at.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "environment": asdict(study.environment),
            "kernel_version": study.version,
        }
