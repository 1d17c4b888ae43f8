"""The versions that a measurement was made under, and how a user names some of them."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Self

from tiletune.autotune.values.errors import InputError, unknown
from tiletune.autotune.values.records import Environment, Study
from tiletune.autotune.values.releases import is_release

LABELS = {
    "triton": "Triton",
    "torch": "torch",
    "runtime": "runtime",
    "driver": "driver",
    "kernel_version": "kernel version",
}
_ALIASES = {"version": "kernel_version", "kernel-version": "kernel_version", "cuda": "runtime"}


@dataclass(frozen=True, slots=True)
class Setup:
    """A kernel version in an environment."""

    version: str
    environment: Environment

    @classmethod
    def of(cls, study: Study) -> Self:
        return cls(study.version, study.environment)

    def to_json(self) -> dict[str, str]:
        return {**asdict(self.environment), "kernel_version": self.version}

    def differences(self, later: "Setup") -> dict[str, tuple[str, str]]:
        now = later.to_json()
        return {name: (then, now[name]) for name, then in self.to_json().items() if then != now[name]}

    def change_to(self, later: "Setup") -> str:
        """Such as "Triton 3.6.0 → 3.8.0"; empty where nothing differs."""
        changes = self.differences(later).items()
        return ", ".join(
            f"{LABELS[name]} {then or 'none'} → {now or 'none'}" for name, (then, now) in changes
        )

    @property
    def selector(self) -> str:
        """The text from which `SetupFilter.parse` picks this one."""
        return ",".join(f"{name}={value}" for name, value in self.to_json().items())

    def __str__(self) -> str:
        return ", ".join(f"{LABELS[name]} {value}" for name, value in self.to_json().items() if value)


@dataclass(frozen=True, slots=True)
class SetupUse:
    """How much of a kernel was measured on a device under one setup, and when last."""

    kernel: str
    device: str
    setup: Setup
    shapes: int
    last_trial_at: datetime


@dataclass(frozen=True)
class SetupFilter:
    """Versions, or their starts, by the names in `LABELS`."""

    wanted: Mapping[str, str]

    @classmethod
    def parse(cls, text: str) -> Self:
        """`triton=3.6,driver=580`. With no name, a dotted number is Triton's and any other the kernel's."""
        wanted = {}
        for part in text.split(","):
            name, equals, value = (piece.strip() for piece in part.partition("="))
            if not equals:
                name, value = "triton" if re.match(r"\d+\.\d", name) else "kernel_version", name
                if not value:
                    raise InputError(f"expected versions such as triton=3.6,driver=580, got {text[:80]!r}")
            name = _ALIASES.get(name.lower(), name.lower())
            if name not in LABELS:
                raise unknown("kind of version", name, LABELS)
            wanted[name] = value
        return cls(wanted)

    def admits(self, setup: Setup) -> bool:
        versions = setup.to_json()
        return all(_matches(name, versions[name], start) for name, start in self.wanted.items())


def _matches(name: str, version: str, start: str) -> bool:
    if name == "kernel_version":
        return version.startswith(start)
    return version == start if "+" in start else is_release(version, start)
