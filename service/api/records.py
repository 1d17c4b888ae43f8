"""What is stored: kernels, devices and trials."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tiletune.autotune.runs.report import timestamp
from tiletune.autotune.values.catalog import installed_targets
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import MAX_INT
from tiletune.autotune.values.records import Status
from tiletune.autotune.values.schema import Schema
from tiletune.autotune.values.stored import StoredKernel, StoredTrial
from tiletune.service.api.parameters import (
    BLANK_IS_NONE,
    Cursor,
    Limit,
    current_winners,
    cursor_text,
    known_schema,
    query_fields,
    with_fields,
)
from tiletune.service.models.common import Text
from tiletune.service.models.records import Devices, Kernels, Trials
from tiletune.service.responses import tagged

router = APIRouter(tags=["records"])


@router.get("/v1/kernels", response_model=Kernels)
def kernels(request: Request) -> Response:
    """What can be tuned: the installed kernels, and users' kernels that were tuned or loaded."""
    lookup, stored, installed = (
        current_winners(request),
        request.app.state.store.kernels(),
        installed_targets(),
    )
    items = [
        _kernel(schema, stored.get(name), name in installed) | {"devices": lookup.devices(name)}
        for name, schema in sorted(lookup.schemas().items())
    ]
    return tagged(request, {"items": items})


@router.get("/v1/devices", response_model=Devices)
def devices(request: Request) -> Response:
    """The models of device that have been measured on."""
    items = [
        {**asdict(each.device), "simulated": each.device.simulated, "environment": asdict(each.environment)}
        for each in request.app.state.store.devices()
    ]
    return tagged(request, {"items": items})


@router.get("/v1/trials", response_model=Trials, openapi_extra=with_fields())
def trials(
    request: Request,
    kernel: Annotated[Text | None, Query(examples=["gemm"])] = None,
    status: Annotated[Status | None, BLANK_IS_NONE] = None,
    run: Annotated[Annotated[int, Field(ge=0, le=MAX_INT)] | None, BLANK_IS_NONE] = None,
    device: Text | None = None,
    cursor: Cursor = None,
    limit: Limit = 100,
) -> Response:
    """Trials in the order stored, failures too. With `kernel`, shape fields filter them further."""
    fields = query_fields(request, ("kernel", "status", "run", "device", "cursor", "limit"))
    if kernel:
        fields = known_schema(current_winners(request), kernel).parse_some(fields)
    elif fields:
        raise InputError(f"unknown parameter {next(iter(fields))[:80]!r}; a shape's fields need kernel= too")
    page = request.app.state.store.trials(kernel or None, fields, status, run, device or None, cursor, limit)
    return tagged(request, {"items": [_trial(item) for item in page.items], "next": cursor_text(page.next)})


def _kernel(schema: Schema, stored: StoredKernel | None, installed: bool) -> dict[str, Any]:
    fields = [
        {
            "name": field.name,
            "kind": field.kind,
            "required": field.required and field.default is None,
            "default": field.default,
            "choices": field.choices,
        }
        for field in schema.fields
    ]
    return {
        "name": schema.name,
        "installed": installed,
        "version": stored.version if stored else None,
        "fields": fields,
        "space": dict(schema.space),
        "nearest": schema.nearest,
    }


def _trial(stored: StoredTrial) -> dict[str, Any]:
    study, trial = stored.study, stored.trial
    figures = ("config", "status", "latency_us", "spread", "error", "detail", "phase", "check", "timer")
    return {
        "id": stored.id,
        "run": stored.run,
        "kernel": study.kernel,
        "device": study.device.name,
        "shape": study.shape,
        **{name: getattr(trial, name) for name in figures},
        "simulated": study.device.simulated,
        "measured_at": timestamp(trial.measured_at),
        "environment": asdict(study.environment),
        "kernel_version": study.version,
    }
