"""Winners in memory, arranged so that a look-up reads only those that could answer it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from tiletune.autotune.lookup.neighbours import FieldRoles, Point, Region, apart
from tiletune.autotune.values.evidence import Failure, ShapeEvidence, is_fault, may_be_same
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment, Winner
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.stored import StoredDevice, StoredKernel


def distance(schema: Schema, a: Shape, b: Shape) -> float | None:
    """The sum of |log2 ratio| over the fields that may vary; None where a nearest match may not cross."""
    roles = FieldRoles(schema)
    (region, point), (other_region, other_point) = roles.locate(a), roles.locate(b)
    return apart(point, other_point) if region == other_region else None


class ShapeIndex:
    """Evidence by what a call can see of its shapes, and by where those lie."""

    def __init__(self, roles: FieldRoles, shapes: Iterable[ShapeEvidence] = ()) -> None:
        self.roles = roles
        self._alike: dict[Hashable, tuple[ShapeEvidence, ...]] = {}
        self._regions: dict[Hashable, Region] = {}
        for evidence in shapes:
            self.put(evidence)

    def put(self, evidence: ShapeEvidence) -> None:
        visible = self.roles.visible(evidence.shape)
        if visible not in self._alike:
            region, point = self.roles.locate(evidence.shape)
            if region not in self._regions:
                self._regions[region] = Region(len(point))
            self._regions[region].add(visible, point)
        others = (each for each in self._alike.get(visible, ()) if _key(each) != _key(evidence))
        self._alike[visible] = (*others, evidence)

    def alike(self, shape: Shape) -> Sequence[ShapeEvidence]:
        """Of the shapes that a call could not tell from this one."""
        return self._alike.get(self.roles.visible(shape), ())

    def same(self, shape: Shape) -> Sequence[ShapeEvidence]:
        """Those that also have the hidden fields that `shape` gives."""
        hidden = {name: shape[name] for name in self.roles.hidden & shape.keys()}
        return [each for each in self.alike(shape) if hidden.items() <= each.shape.items()]

    def around(self, region: Hashable, point: Point, limit: float) -> Iterator[list[ShapeEvidence]]:
        """Of the shapes within `limit`, nearest first; those equally far come together."""
        if region in self._regions:
            for ring in self._regions[region].rings(point, limit):
                yield [evidence for visible in ring for evidence in self._alike[visible]]


class KernelWinners:
    """The evidence of one kernel on one device."""

    def __init__(self) -> None:
        self.shapes: dict[tuple[Device, Shape], ShapeEvidence] = {}
        self._signed: dict[str, tuple[tuple[Device, Shape], ...]] = {}
        self._faults: dict[str, Counter[Config]] = defaultdict(Counter)
        self._index: ShapeIndex | None = None
        self._schema: Schema | None = None

    def put(self, evidence: ShapeEvidence) -> None:
        key = _key(evidence)
        if key in self.shapes:
            self._count_faults(self.shapes[key], -1)
        self.shapes[key] = evidence
        self._count_faults(evidence, 1)
        described: list[Winner | Failure] = [*evidence.winners, *evidence.failures]
        for signature in {each.workload.call_signature for each in described}:
            if signature is not None and key not in self._signed.get(signature, ()):
                self._signed[signature] = (*self._signed.get(signature, ()), key)
        if self._index:
            self._index.put(evidence)

    def _count_faults(self, evidence: ShapeEvidence, step: int) -> None:
        for failure in evidence.failures:
            if is_fault(failure.trial):
                self._faults[failure.study.version][failure.trial.config] += step

    def has_gone_wrong(self, version: str, config: Config) -> bool:
        """Whether that version was wrong, or crashed, with this configuration on any shape."""
        faults = self._faults.get(version, Counter())
        return any(shapes and may_be_same(config, faulty) for faulty, shapes in faults.items())

    def signed(self, signature: str) -> list[ShapeEvidence]:
        """Of the shapes that were tuned on a call like this."""
        return [self.shapes[key] for key in self._signed.get(signature, ())]

    def indexed(self, schema: Schema) -> ShapeIndex:
        """Indexed on first use, and by the asker's schema: a running kernel's may not be the stored one."""
        if self._index is None or schema is not self._schema:
            roles = FieldRoles(schema)
            if self._index is None or self._index.roles != roles:
                self._index = ShapeIndex(roles, self.shapes.values())
            self._schema = schema
        return self._index


class EvidenceIndex:
    """All that one source knows. `environments` holds the last one seen on each device."""

    def __init__(self) -> None:
        self.kernels: dict[str, StoredKernel] = {}
        self.environments: dict[str, Environment] = {}
        self.winners: dict[str, dict[str, KernelWinners]] = {}

    def update(
        self,
        kernels: dict[str, StoredKernel],
        devices: Iterable[StoredDevice],
        shapes: Iterable[ShapeEvidence],
    ) -> None:
        """Evidence replaces that held before for its kernel, device and shape."""
        self.kernels = self.kernels | kernels
        self.environments = self.environments | {d.device.name: d.environment for d in devices}
        for evidence in shapes:
            by_device = self.winners.setdefault(evidence.kernel, {})
            if evidence.device.name not in by_device:
                by_device[evidence.device.name] = KernelWinners()
            by_device[evidence.device.name].put(evidence)

    def of(self, kernel: str, device: str) -> KernelWinners | None:
        return self.winners.get(kernel, {}).get(device)


def _key(evidence: ShapeEvidence) -> tuple[Device, Shape]:
    return evidence.device, evidence.shape
