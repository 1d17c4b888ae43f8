"""Winners in memory, arranged so that a look-up reads only those that could answer it."""

from collections.abc import Hashable, Iterable, Iterator

from tiletune.autotune.lookup.neighbours import Layout, Point, Region, apart
from tiletune.autotune.store.stored import Standing, StoredDevice, StoredKernel
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device, Environment
from tiletune.autotune.values.schema import Schema


def distance(schema: Schema, a: Shape, b: Shape) -> float | None:
    """The sum of |log2 ratio| over the fields that may vary; None where a nearest match may not cross."""
    layout = Layout(schema)
    (region, point), (other_region, other_point) = layout.locate(a), layout.locate(b)
    return apart(point, other_point) if region == other_region else None


class Arrangement:
    """Standings by what a call can see of their shapes, and by where those lie."""

    def __init__(self, layout: Layout, standings: Iterable[Standing] = ()) -> None:
        self.layout = layout
        self._alike: dict[Hashable, tuple[Standing, ...]] = {}
        self._regions: dict[Hashable, Region] = {}
        for standing in standings:
            self.put(standing)

    def put(self, standing: Standing) -> None:
        visible = self.layout.visible(standing.shape)
        if visible not in self._alike:
            region, point = self.layout.locate(standing.shape)
            if region not in self._regions:
                self._regions[region] = Region(len(point))
            self._regions[region].add(visible, point)
        others = (s for s in self._alike.get(visible, ()) if _key(s) != _key(standing))
        self._alike[visible] = (*others, standing)

    def alike(self, shape: Shape) -> tuple[Standing, ...]:
        """The standings of the shapes that a call could not tell from this one."""
        return self._alike.get(self.layout.visible(shape), ())

    def withdrawn(self, shape: Shape) -> set[Config]:
        return {config for standing in self.alike(shape) for config in standing.withdrawn}

    def around(self, region: Hashable, point: Point, limit: float) -> Iterator[list[Standing]]:
        """The standings within `limit`, nearest first; those equally far come together."""
        if region in self._regions:
            for ring in self._regions[region].rings(point, limit):
                yield [standing for visible in ring for standing in self._alike[visible]]


class Shelf:
    """The standings of one kernel on one device."""

    def __init__(self) -> None:
        self.standings: dict[tuple[Device, Shape], Standing] = {}
        self._signed: dict[str, tuple[tuple[Device, Shape], ...]] = {}
        self._arrangement: Arrangement | None = None
        self._schema: Schema | None = None

    def put(self, standing: Standing) -> None:
        key = _key(standing)
        self.standings[key] = standing
        for winner in standing.winners:
            signature = winner.workload.call_signature
            if signature is not None and key not in self._signed.get(signature, ()):
                self._signed[signature] = (*self._signed.get(signature, ()), key)
        if self._arrangement:
            self._arrangement.put(standing)

    def signed(self, signature: str) -> list[Standing]:
        """The standings with a winner that was tuned on a call like this."""
        return [self.standings[key] for key in self._signed.get(signature, ())]

    def arranged(self, schema: Schema) -> Arrangement:
        """Arranged on first use, and by the asker's schema: a running kernel's may not be the stored one."""
        if self._arrangement is None or schema is not self._schema:
            layout = Layout(schema)
            if self._arrangement is None or self._arrangement.layout != layout:
                self._arrangement = Arrangement(layout, self.standings.values())
            self._schema = schema
        return self._arrangement


class Index:
    """All that one source knows. `environments` holds the last one seen on each device."""

    def __init__(self) -> None:
        self.kernels: dict[str, StoredKernel] = {}
        self.environments: dict[str, Environment] = {}
        self.shelves: dict[str, dict[str, Shelf]] = {}

    def update(
        self,
        kernels: dict[str, StoredKernel],
        devices: Iterable[StoredDevice],
        standings: Iterable[Standing],
    ) -> None:
        """A standing replaces the one before it for that kernel, device and shape."""
        self.kernels = self.kernels | kernels
        self.environments = self.environments | {d.device.name: d.environment for d in devices}
        for standing in standings:
            shelves = self.shelves.setdefault(standing.kernel, {})
            if standing.device.name not in shelves:
                shelves[standing.device.name] = Shelf()
            shelves[standing.device.name].put(standing)

    def shelf(self, kernel: str, device: str) -> Shelf | None:
        return self.shelves.get(kernel, {}).get(device)


def _key(standing: Standing) -> tuple[Device, Shape]:
    return standing.device, standing.shape
