"""What several routes take."""

from collections.abc import Collection
from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import BeforeValidator
from starlette.exceptions import HTTPException

from tiletune.autotune.lookup.winners import WinnerLookup
from tiletune.autotune.values.errors import InputError, UnknownNameError
from tiletune.autotune.values.fields import MAX_INT
from tiletune.autotune.values.schema import Schema
from tiletune.service.limits import MAX_PAGE

Fields = dict[str, Any]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_INT, description="`next` from the page before.")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most items on a page.")]
# A script that fills in a template such as `?status=&run=` leaves blank the filters that it does not want.
BLANK_IS_NONE = BeforeValidator(lambda value: None if value == "" else value)


def query_fields(request: Request, reserved: Collection[str]) -> Fields:
    """The shape fields in a query: every parameter but the route's own."""
    fields: Fields = {}
    for name, value in request.query_params.multi_items():
        if name in fields:
            raise InputError(f"{name[:80]} is given twice")
        fields[name] = value
    return {name: value for name, value in fields.items() if name not in reserved}


def current_winners(request: Request) -> WinnerLookup:
    """The winners as of this moment, so that a withdrawal by any process is seen at once."""
    lookup: WinnerLookup = request.app.state.lookup
    lookup.refresh()
    return lookup


def known_schema(lookup: WinnerLookup, kernel: str) -> Schema:
    """A kernel that does not exist is a 404, where a field that does not exist is a 422."""
    try:
        return lookup.schema(kernel)
    except UnknownNameError as error:
        raise HTTPException(404, str(error)) from None


def cursor_text(cursor: int | None) -> str | None:
    return None if cursor is None else str(cursor)


def with_fields(**example: Any) -> dict[str, Any]:
    """Tells OpenAPI of what `query_fields` reads."""
    description = "The shape, as FIELD=VALUE parameters. /v1/kernels lists each kernel's fields."
    parameter = {"name": "fields", "in": "query", "description": description, "example": example}
    return {"parameters": [parameter | {"style": "form", "explode": True, "schema": {"type": "object"}}]}
