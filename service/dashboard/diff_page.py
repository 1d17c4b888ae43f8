"""What an upgrade or an edit changed."""

from fastapi import Request, Response

from tiletune.autotune.exchange.diff import Diff, Outcome, diff_setups
from tiletune.autotune.store.studies import shape_key
from tiletune.autotune.values.errors import InputError
from tiletune.service.dashboard import finding
from tiletune.service.dashboard.rendering import Paged, PageNumber, page_router, render
from tiletune.service.models.common import Text

PAGE_CHANGES = 100
router = page_router()


@router.get("/diff")
def diff(
    request: Request,
    old: Text = "",
    new: Text = "",
    kernel: Text = "",
    device: Text = "",
    verdict: Outcome | None = None,
    page: PageNumber = 1,
) -> Response:
    store = request.app.state.store
    try:
        found, slip = diff_setups(store, old or None, new or None, kernel or None, device or None), None
    except InputError as error:
        found, slip = Diff([]), str(error)
    uses = store.setups()
    table = Paged([each for each in found.changes if verdict in (None, each.outcome)], page, PAGE_CHANGES)
    setups = (use.setup for use in uses if kernel in ("", use.kernel) and device in ("", use.device))
    return render(
        request,
        "diff.html",
        422 if slip else 200,
        diff=found,
        slip=slip,
        asked={"old": old, "new": new, "kernel": kernel, "device": device},
        kernels=sorted({use.kernel for use in uses}),
        devices=sorted({use.device for use in uses}),
        setups={setup.selector: str(setup) for setup in setups},
        verdict=verdict,
        table=table,
        shape_key=shape_key,
        schemas=finding.schemas_of(request, (each.study.kernel for each in table.rows)),
    )
