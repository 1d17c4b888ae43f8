"""What the service refuses, and what it never does."""

import re
import socket

import psutil
import pytest

from support.cli import tiletune
from support.served import tune_scale
from support.servers import Service, refusal
from tiletune import Client
from tiletune.autotune.store.store import Store
from tiletune.service import limits

VALIDATE = {"kind": "validate"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("safety") / "results.db") as store:
        tune_scale(store)
    with Service(store.url, "--no-worker") as running:
        yield running


@pytest.fixture(autouse=True)
def _no_run_is_left_queued(service):
    yield
    assert service.get("/v1/runs?state=queued").json()["items"] == []


def test_it_listens_on_loopback_only(service):
    sockets = psutil.Process(service.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_another_address_is_refused_without_a_token(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that even a faulty service could not listen
        address = ["--host", "0.0.0.0", "--port", taken.getsockname()[1]]
        done = tiletune("serve", *address, "--db", tmp_path / "db", status=2, TILETUNE_TOKEN=" ")
    assert "TILETUNE_TOKEN" in done.stderr
    assert not (tmp_path / "db").exists()


def test_a_busy_port_is_a_clear_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = tiletune("serve", "--port", taken.getsockname()[1], "--db", tmp_path / "db", status=2)
    assert "already in use" in done.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://elsewhere.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "elsewhere.test", "Origin": "http://elsewhere.test"},
        {"Host": "127.0.0.1.elsewhere.test"},
    ],
)
def test_a_page_on_another_site_can_neither_start_nor_cancel_a_run(service, headers):
    refusal(service.post("/v1/runs", json=VALIDATE, headers=headers), 403)
    refusal(service.post("/v1/runs/1/cancel", headers=headers), 403)


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded", "multipart/form-data"])
def test_a_form_cannot_start_a_run(service, kind):
    refusal(service.post("/v1/runs", content='{"kind": "validate"}', headers={"Content-Type": kind}), 415)


def test_its_own_page_can_start_and_cancel_a_run(service):
    headers = {"Origin": service.url, "Sec-Fetch-Site": "same-origin"}
    place = service.post("/v1/runs", json=VALIDATE, headers=headers).headers["Location"]
    assert service.post(f"{place}/cancel", headers=headers).json()["state"] == "cancelled"


def test_with_public_reads_a_token_guards_only_runs(tmp_path):
    with Service(tmp_path / "db", "--no-worker", "--public-reads", TILETUNE_TOKEN="sesame") as service:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer é".encode()}):
            refusal(service.post("/v1/runs", json=VALIDATE, headers=headers), 401)
            refusal(service.post("/v1/runs/1/cancel", headers=headers), 401)
        assert service.get("/v1/runs", headers={"Host": "tuner.test"}).json()["items"] == []
        with Client(service.url, token="sesame") as client:
            assert client.cancel(client.validate().id).state == "cancelled"


@pytest.mark.parametrize("kind", ["tune", "validate"])
@pytest.mark.parametrize("kernel", ["my.py:scale", "my:scale"])
def test_a_request_cannot_name_a_file_or_module(service, kind, kernel):
    body = {"kind": kind, "kernel": kernel, "shapes": [{"n": 1}]}
    assert "unknown kernel" in refusal(service.post("/v1/runs", json=body), 422)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"kind": "tune", "kernel": "scale"}, "needs kernel and shapes"),
        ({"kind": "validate", "shapes": [{"n": 1}]}, "need a kernel"),
        ({"kind": "validate", "budget": 3}, "for a tune run"),
        ({"kind": "validate", "load": "my.py"}, "load"),
        ({"kind": "validate", "triton": "latest"}, "a version such as 3.6"),
        ({"kind": "tune", "kernel": "scale", "shapes": [{"n": 1}], "budget": 0}, "budget"),
        (
            {"kind": "tune", "kernel": "scale", "shapes": [{"n": 1}, {"n": -1}]},
            "shapes.1: n cannot be negative",
        ),
        ({"kind": "tune", "kernel": "scale", "shapes": [{"n": limits.MAX_SIZE + 1}]}, "too large"),
        ({"kind": "tune", "kernel": "gemm", "shapes": [dict.fromkeys("mnk", 10**6)]}, "too large"),
        ({"kind": "tune", "kernel": "scale", "shapes": [{"n": 1}] * (limits.MAX_RUN_SHAPES + 1)}, "at most"),
    ],
)
def test_a_bad_run_is_refused_with_its_cause(service, body, cause):
    assert cause in refusal(service.post("/v1/runs", json=body), 422)


@pytest.mark.parametrize(
    "text", ["{", "[" * 100_000, '{"kind": "tune", "kernel": "scale", "shapes": [{"\\ud800": NaN}]}'], ids=len
)
def test_damaged_json_is_the_clients_fault(service, text):
    response = service.post("/v1/runs", content=text, headers={"Content-Type": "application/json"})
    assert response.json()["error"]["code"] in ("invalid", "bad_request")


def test_a_batch_may_reach_its_limit_but_not_pass_it(service):
    items = [{"kernel": "scale", "shape": {"n": 1024}}] * limits.MAX_LOOKUPS
    assert len(service.post("/v1/best", json={"items": items}).json()["items"]) == limits.MAX_LOOKUPS
    assert str(limits.MAX_LOOKUPS) in refusal(
        service.post("/v1/best", json={"items": [*items, items[0]]}), 422
    )


def test_a_body_past_the_limit_is_refused_whether_or_not_it_states_its_length(service):
    body = b" " * (limits.MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        refusal(service.post("/v1/best", content=content, headers={"Content-Type": "application/json"}), 413)


def test_the_queue_has_a_limit_and_a_retry_is_answered_even_then(service):
    keyed = {"json": VALIDATE, "headers": {"Idempotency-Key": "once"}}
    runs = [service.post("/v1/runs", **keyed).json()["id"]]
    runs += [service.start(**VALIDATE) for _ in range(limits.MAX_QUEUED_RUNS - 1)]
    refusal(service.post("/v1/runs", json=VALIDATE), 429)
    assert service.post("/v1/runs", **keyed).json()["id"] == runs[0]
    refusal(service.post("/v1/runs", json={**VALIDATE, "retune": True}, headers=keyed["headers"]), 409)
    for run in runs:
        service.post(f"/v1/runs/{run}/cancel")


def test_the_docs_page_needs_nothing_from_elsewhere(service):
    assets = re.findall(r'(?:src|href)="([^"]+)"', service.get("/docs").text)
    assert len(assets) == 3
    for asset in assets:
        assert "//" not in asset
        assert len(service.get(f"/{asset}").content) > 1000
