"""From a request's parameters to shapes, for the pages and the stats routes alike."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import Query, Request
from starlette.exceptions import HTTPException

from tiletune.autotune.lookup.winners import AmbiguousDeviceError
from tiletune.autotune.store.stats import summaries
from tiletune.autotune.store.stats.history import ShapeHistory
from tiletune.autotune.store.stats.shapes import ShapeRow, ShapeState
from tiletune.autotune.values.errors import UnknownNameError
from tiletune.autotune.values.fields import MAX_TEXT
from tiletune.autotune.values.records import Limits
from tiletune.autotune.values.schema import Schema
from tiletune.service.api.parameters import current_winners
from tiletune.service.dashboard.filters import ShapeFilter

Search = Annotated[
    str,
    Query(max_length=MAX_TEXT, description="FIELD=VALUE terms, and words of a shape's name or its values."),
]


def schema_of(request: Request, kernel: str) -> Schema:
    """Trials may be stored before their kernel's schema is, or be imported without it."""
    try:
        return current_winners(request).schema(kernel)
    except UnknownNameError:
        return Schema(kernel, (), {}, ())


def schemas_of(request: Request, kernels: Iterable[str]) -> dict[str, Schema]:
    return {kernel: schema_of(request, kernel) for kernel in set(kernels)}


def one_group(request: Request, kernel: str, device: str | None) -> summaries.KernelShapes:
    """With no `device`, the only one that has the kernel is meant."""
    groups = request.app.state.summaries.groups(kernel, device)
    if not groups:
        raise HTTPException(404, f"nothing is stored for {kernel}{f' on {device}' if device else ''}")
    if len(groups) > 1:
        raise AmbiguousDeviceError(kernel, [group.summary.device for group in groups])
    return groups[0]


def search(
    groups: list[summaries.KernelShapes], schema: Schema | None, state: ShapeState | None, q: str
) -> list[ShapeRow]:
    return ShapeFilter.parse(q, schema).apply(summaries.select(groups, state))


def known_history(request: Request, key: str) -> ShapeHistory:
    found = request.app.state.store.stats.history(key)
    if found is None:
        raise HTTPException(404, f"no shape has the key {key[:80]!r}")
    return found


def limits_of(request: Request, device: str) -> Limits | None:
    """None until `tiletune bench` has measured them."""
    measured = (d.limits for d in request.app.state.store.devices() if d.device.name == device)
    return next((limits for limits in measured if limits and limits.bytes_per_s and limits.flops_per_s), None)
