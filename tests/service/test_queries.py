"""Look-ups and records, from a real server over each kind of database."""

import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.cli import tiletune, tiletune_json
from support.databases import _fresh_postgres
from support.served import SCALE, tune_scale
from support.servers import Service, refusal
from support.winners import A100, H100, crown, withdraw
from tiletune import Client
from tiletune.autotune.exchange.winners_file import load_winners
from tiletune.autotune.store.store import Store
from tiletune.client import ServiceError


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def store(request, tmp_path_factory):
    sqlite = [tmp_path_factory.mktemp("queries") / "results.db"]
    for source in sqlite if request.param == "sqlite" else _fresh_postgres():
        with Store.open(source) as opened:
            tune_scale(opened)
            yield opened


@pytest.fixture(scope="module")
def service(store):
    with Service(store.url, "--no-worker") as running:
        yield running


def renamed(name):
    return dataclasses.replace(SCALE, name=name)


def test_the_answer_is_the_command_lines(service, store):
    answer = service.get("/v1/best/scale?n=1024").json()
    assert (answer["config"], answer["match"], answer["stale"]) == ({"block": 2}, "exact", False)
    assert answer == tiletune_json("best", "scale", "n=1024", "--device", H100.name, "--db", store.url)
    assert answer == tiletune_json("best", "scale", "n=1024", "--device", H100.name, TILETUNE_URL=service.url)


def test_a_shape_nearby_gets_the_nearest_winner_and_one_far_away_gets_none(service):
    near = service.get("/v1/best/scale?n=4000").json()
    assert (near["match"], near["tuned_shape"]["n"], near["config"]) == ("nearest", 4096, {"block": 4})
    assert "no winner" in refusal(service.get("/v1/best/scale?n=1"), 404)
    assert H100.name in refusal(service.get("/v1/best/scale?n=1024&device=other"), 404)


def test_a_kernel_that_lends_no_winners_does_not_claim_to_have_none_nearby(service, store):
    crown(store, dataclasses.replace(renamed("strict"), nearest=()), {"n": 8}, {"block": 1})
    assert "no winner for that shape (" in refusal(service.get("/v1/best/strict?n=9"), 404)
    assert "or one near it" in refusal(service.get("/v1/best/scale?n=1"), 404)


def test_another_triton_makes_an_answer_stale(service):
    assert service.get("/v1/best/scale?n=1024&triton=3.8").json()["stale"]


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/v1/best/scael?n=1", 404, "did you mean 'scale'"),
        ("/v1/best/scale?nn=1", 422, "did you mean 'n'"),
        ("/v1/best/scale", 422, "needs n"),
        ("/v1/best/scale?n=-1", 422, "negative"),
        ("/v1/best/scale?n=1&n=2", 422, "twice"),
        ("/v1/best/scale?n=1&dtype=f17", 422, "dtype"),
        ("/v1/best/scale?n=1&device=%00", 422, "printable"),
        ("/v1/best/scale?n=1024&triton=latest", 422, "a version such as 3.6"),
        ("/v1/trials?status=fine", 422, "status"),
        ("/v1/trials?cursor=x", 422, "cursor"),
        ("/v1/trials?limit=1001", 422, "1000"),
        ("/v1/trials?n=1024", 422, "kernel="),
        ("/v1/trials?kernel=scale'%20OR%201=1--", 404, "unknown kernel"),
        (f"/v1/runs/{2**63 - 1}", 404, "no run"),
        (f"/v1/runs/{2**63}", 422, "id"),
        ("/v1/nothing", 404, "Not Found"),
    ],
)
def test_a_bad_request_is_told_its_cause(service, path, status, cause):
    assert cause in refusal(service.get(path), status)


def test_the_largest_cursor_is_a_number_like_any_other(service):
    assert service.get(f"/v1/trials?cursor={2**63 - 1}&run={2**63 - 1}").json() == {"items": [], "next": None}
    assert service.get(f"/v1/runs?cursor={2**63 - 1}").status_code == 200


def test_with_two_devices_one_must_be_named(service, store):
    for device in (H100, A100):
        crown(store, renamed("shared"), {"n": 8}, {"block": 1}, device=device)
    response = service.get("/v1/best/shared?n=8")
    assert (response.status_code, response.json()["error"]["choices"]) == (422, [A100.name, H100.name])
    assert service.get("/v1/best/shared", params={"n": 8, "device": A100.name}).json()["device"] == A100.name


def test_a_withdrawal_is_seen_by_the_next_request_whatever_the_client_holds(service, store):
    study = crown(store, renamed("fragile"), {"n": 8}, {"block": 1})
    held = {"If-None-Match": service.get("/v1/best/fragile?n=8").headers["ETag"]}
    unchanged = service.get("/v1/best/fragile?n=8", headers=held)
    assert (unchanged.status_code, unchanged.content) == (304, b"")
    assert load_winners(service.get("/v1/winners?kernel=fragile").json()).evidence[0].winners
    withdraw(store, study, {"block": 1})
    refusal(service.get("/v1/best/fragile?n=8", headers=held), 404)
    assert not load_winners(service.get("/v1/winners?kernel=fragile").json()).evidence[0].winners


def test_a_batch_answers_in_order_and_one_bad_item_spoils_nothing(service):
    asked = [("scale", 4096), ("scale", 1), ("scale", "x"), ("nope", 1), ("scale", 1024)]
    body = {"items": [{"kernel": kernel, "shape": {"n": n}} for kernel, n in asked]}
    items = service.post("/v1/best", json=body).json()["items"]
    assert [item["status"] for item in items] == [200, 404, 422, 404, 200]
    assert items[4]["answer"] == service.get("/v1/best/scale?n=1024").json()


def test_trials_are_filtered_and_paged_without_gap_or_repeat(service):
    first = service.get("/v1/trials?kernel=scale&limit=3").json()
    second = service.get(f"/v1/trials?kernel=scale&limit=3&cursor={first['next']}").json()
    assert first["items"] + second["items"] == service.trials(kernel="scale")
    assert (len(second["items"]), second["next"]) == (1, None)
    (unfit,) = service.trials(kernel="scale", status="unfit", n=4096)
    assert unfit["detail"] == "<b>out of shared memory</b>"


def test_a_trial_reads_as_on_the_command_line(service, store):
    assert service.trials(kernel="scale") == tiletune_json("trials", "scale", "--db", store.url)["items"]


def test_readers_meet_no_error_while_winners_are_written(service, store):
    def read(_):
        return {service.get(path).status_code for path in ("/v1/best/scale?n=1000", "/v1/trials", "/v1/runs")}

    with ThreadPoolExecutor(32) as readers:
        statuses = readers.map(read, range(64))
        for n in range(20):
            crown(store, renamed("busy"), {"n": n}, {"block": 1})
        assert set().union(*statuses) == {200}


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_load_balancer_can_ask_for_health(service, method):
    assert service.http.request(method, "/healthz").status_code == 200


def test_metrics_count_look_ups_under_the_routes_pattern(service):
    def samples():
        families = text_string_to_metric_families(service.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    before = samples().get(("tiletune_lookups_total", "exact"), 0)
    service.get("/v1/best/scale?n=1024")
    assert samples()["tiletune_lookups_total", "exact"] == before + 1
    assert ("tiletune_http_request_duration_seconds_count", "/v1/best/{kernel}", "200") in samples()


def test_the_client_gives_typed_values(service):
    with Client(service.url) as client:
        assert client.best("scale", n=1024).config == {"block": 2}
        assert client.best("scale", n=1) is None
        assert [a and a.match for a in client.best_many("scale", [{"n": 1000}, {"n": 1}])] == [
            "nearest",
            None,
        ]
        assert len(list(client.trials("scale", limit=1))) == 4
        assert {kernel.name: kernel.installed for kernel in client.kernels()}.items() >= {
            ("scale", False),
            ("rope", True),
        }
        assert H100.name in [device.name for device in client.devices()]
        with pytest.raises(ServiceError, match="did you mean 'scale'"):
            client.best("scael", n=1)
        with pytest.raises(ServiceError, match=r"shapes\[1\]: n cannot be negative"):
            client.best_many("scale", [{"n": 1}, {"n": -1}])


def test_an_export_is_served_read_only(tmp_path):
    export = tmp_path / "winners.json"
    with Store.open(tmp_path / "results.db") as source:
        tune_scale(source)
    tiletune("export", export, "--db", source.url)
    before = export.read_bytes()
    with Service(export) as service:
        assert service.get("/v1/best/scale?n=1024").json()["config"] == {"block": 2}
        assert "export" in refusal(service.post("/v1/runs", json={"kind": "validate"}), 409)
        assert not service.children()
    assert export.read_bytes() == before


def test_the_client_says_so_when_nothing_listens():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with Client(url) as client, pytest.raises(ServiceError, match="no answer from"):
            client.validate()
