"""A kernel's shapes against the device's limits and against their baselines."""

from collections.abc import Sequence
from typing import NamedTuple

from tiletune.autotune.store.stats.shapes import ShapeRow
from tiletune.autotune.values.records import Limits
from tiletune.autotune.values.schema import Schema
from tiletune.service.dashboard import formats
from tiletune.service.dashboard.charts import Axis, Point, Role, Scatter, Series

_MARGIN = 1.5


class Mark(NamedTuple):
    """A shape that has a winner. `flops` and `bytes` are 0 where the kernel does not declare them."""

    row: ShapeRow
    fields: str
    us: float
    flops: float
    bytes: float

    def at(self, x: float, y: float, note: str) -> Point:
        return Point(
            x, y, list(filter(None, (self.row.name, self.fields, note))), f"/shapes/{self.row.shape_key}"
        )


def marks(rows: Sequence[ShapeRow], schema: Schema) -> list[Mark]:
    return [
        Mark(r, formats.words(formats.brief(r.shape, schema)), us, r.flops or 0, r.bytes or 0)
        for r in rows
        if (us := r.latency_us)
    ]


def roofline(shapes: Sequence[Mark], limits: Limits | None) -> Scatter | None:
    """A kernel that declares only its bytes gets the memory roof alone, and one with neither gets none."""
    if computing := [(s, s.flops / s.bytes, s.flops) for s in shapes if s.flops > 0 and s.bytes > 0]:
        knee = (limits.flops_per_s / limits.bytes_per_s, limits.flops_per_s) if limits else None
        return _under_roof("Roofline", "FLOP per byte", "FLOP", computing, knee)
    letter, scale = formats.prefix(max((s.bytes for s in shapes), default=0) / 10)
    if moving := [(s, s.bytes / scale, s.bytes) for s in shapes if s.bytes > 0]:
        # Left of this knee, an empty launch takes longer than moving the bytes would.
        knee = (limits.bytes_per_s * limits.launch_us / 1e6 / scale, limits.bytes_per_s) if limits else None
        return _under_roof("Memory roofline", f"{letter}B moved", "B", moving, knee)
    return None


def _under_roof(
    title: str, along: str, unit: str, work: list[tuple[Mark, float, float]], knee: tuple[float, float] | None
) -> Scatter:
    """`work` gives each shape's place along the axis and its amount of `unit`. The roof rises to `knee`."""
    letter, scale = formats.prefix(max(amount / shape.us for shape, _, amount in work) * 1e5)
    points: dict[Role, list[Point]] = {"default": [], "peer": [], "winner": []}
    for shape, x, amount in work:
        timings: list[tuple[Role, str | None, float | None]] = [
            ("default", "default", shape.row.default_us),
            ("peer", shape.row.torch_name, shape.row.torch_us),
            ("winner", "winner", shape.us),
        ]
        for role, name, us in timings:
            if us:
                note = f"{name}: {formats.latency(us)}, {formats.rate(amount, us, unit)}"
                points[role].append(shape.at(x, amount / us * 1e6 / scale, note))
    names = {"peer": _peer([shape for shape, _, _ in work])}
    series = [Series(names.get(role, role), role, found) for role, found in points.items()]
    if knee and min(knee) > 0:
        places = [knee[0], *(x for _, x, _ in work)]
        corners = (min(places) / _MARGIN, knee[0], max(places) * _MARGIN)
        roof = [Point(x, knee[1] * min(1, x / knee[0]) / scale, []) for x in corners]
        series.insert(0, Series("measured limit", "limit", roof))
    return Scatter(title, Axis(along), Axis(f"{letter}{unit}/s"), series)


def speedups(shapes: Sequence[Mark]) -> Scatter | None:
    def over(shape: Mark, name: str | None, gain: float) -> Point:
        return shape.at(shape.us, gain, f"{formats.times(gain)} over {name}, at {formats.latency(shape.us)}")

    default = [over(s, "default", gain) for s in shapes if (gain := s.row.gain_over_default)]
    peer = [over(s, s.row.torch_name, gain) for s in shapes if (gain := s.row.gain_over_torch)]
    if not default and not peer:
        return None
    latencies = [shape.us for shape in shapes]
    par = [Point(us, 1, []) for us in (min(latencies) / _MARGIN, max(latencies) * _MARGIN)]
    series = [
        Series("as fast", "limit", par),
        Series("over default", "default", default),
        Series(f"over {_peer(shapes)}", "peer", peer),
    ]
    return Scatter("Gain over the baselines", Axis("winner's latency, µs"), Axis("gain, ×"), series)


def _peer(shapes: Sequence[Mark]) -> str:
    names = {shape.row.torch_name for shape in shapes if shape.row.torch_name}
    return names.pop() if len(names) == 1 else "the fastest peer"
