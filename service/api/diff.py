"""What an upgrade or an edit has changed."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tiletune.autotune.exchange.diff import diff_setups
from tiletune.service.api.parameters import current_winners, known_schema
from tiletune.service.models.common import Text
from tiletune.service.models.diff import Diff
from tiletune.service.responses import tagged

router = APIRouter(tags=["records"])
Versions = Annotated[Text | None, Query(description="Such as triton=3.6,driver=580 or version=1a2b.")]


@router.get("/v1/diff", response_model=Diff)
def diff(
    request: Request,
    old: Versions = None,
    new: Versions = None,
    kernel: Text | None = None,
    device: Text | None = None,
) -> Response:
    """What broke, slowed or sped up between two sets of versions; by default, each kernel's last two."""
    if kernel:
        known_schema(current_winners(request), kernel)
    found = diff_setups(request.app.state.store, old or None, new or None, kernel or None, device or None)
    return tagged(request, found.to_json())
