"""What a run was asked to do, and which workers may do it."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from tiletune.autotune.values.mappings import Shape
from tiletune.autotune.values.releases import is_release
from tiletune.autotune.values.runs import WorkerRecord


@dataclass(frozen=True)
class RunRequest:
    """`kernel` is a registered name. A validation with no `shapes` checks every stored winner."""

    kind: Literal["tune", "validate"]
    kernel: str | None = None
    shapes: tuple[Shape, ...] = ()
    device: str | None = None
    triton: str | None = None
    budget: int | None = None
    strategy: str | None = None
    retune: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"shapes": [dict(shape) for shape in self.shapes]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {**data, "shapes": tuple(map(Shape, data["shapes"]))}
        return cls(**values)

    def obstacle(self, worker: WorkerRecord) -> str | None:
        """Why `worker` may not take this, if it may not."""
        if self.device and self.device not in worker.devices:
            return f"has the device {' and '.join(worker.devices)}, not {self.device}"
        if self.triton and not is_release(worker.triton, self.triton):
            return f"has Triton {worker.triton}, not {self.triton}"
        if self.kind == "tune" and self.kernel not in worker.kernels:
            return f"has not loaded {self.kernel}: pass its file to --load"
        return None

    def reach(self, worker: WorkerRecord, tuned: Collection[tuple[str, str]]) -> int:
        """Of the kernels and devices with records, how many this validation could check on `worker`."""
        if self.obstacle(worker):
            return 0
        return sum(
            self.kernel in (None, kernel) and self.device in (None, device)
            for kernel, device in tuned
            if kernel in worker.kernels and device in worker.devices
        )
