"""A filter that is left blank filters nothing."""

import pytest

from support.databases import database_url, store  # noqa: F401
from support.served import tune_scale
from support.servers import Service

QUERIES = {
    "/v1/trials": "kernel=&status=&run=&device=",
    "/v1/runs": "state=",
    "/v1/stats/overview": "kernel=&device=",
    "/v1/stats/shapes": "kernel=&device=&state=",
    "/v1/stats/failures": "kernel=&device=",
}


@pytest.mark.usefixtures("database_url")
def test_blank_filters_give_what_none_give(store):  # noqa: F811
    tune_scale(store)
    with Service(store.url, "--no-worker") as service:
        for route, query in QUERIES.items():
            reply = service.get(f"{route}?{query}")
            assert (reply.status_code, reply.json()) == (200, service.get(route).json()), route
        assert service.get("/v1/trials?run=-1").status_code == 422
