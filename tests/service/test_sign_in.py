"""With a token, a stranger learns only that the service is up."""

import re
import time

import pytest
from fastapi.testclient import TestClient

from support.cli import tiletune, tiletune_json
from support.served import tune_scale
from support.servers import Service, refusal
from support.winners import H100
from tiletune import Client
from tiletune.autotune.store.store import Store
from tiletune.service.app import create_app

TOKEN = "sésame “ouvre-toi”"
BROWSER = {"Accept": "text/html,*/*"}
VALIDATE = {"kind": "validate"}


@pytest.fixture
def results(tmp_path):
    with Store.open(tmp_path / "results.db") as store:
        tune_scale(store)
        yield store


@pytest.fixture
def http(results):
    return TestClient(create_app(results, token=TOKEN), "http://localhost:8000", follow_redirects=False)


def test_every_route_but_the_health_check_needs_the_token(http):
    documented = http.app.openapi()["paths"]
    routes = [
        (method, re.sub("{.*?}", "1", path)) for path, methods in documented.items() for method in methods
    ]
    pages = "/", "/runs", "/docs", "/openapi.json", "/static/dashboard.css", "/no-such-page", "/healthz/"
    routes += [("get", page) for page in pages]
    for headers in ({}, {"Authorization": "Bearer sesame"}, {"Cookie": "tiletune-8000=9999999999.00"}):
        answered = [
            path for verb, path in routes if http.request(verb, path, headers=headers).status_code != 401
        ]
        assert answered == ["/healthz"]
    assert "TILETUNE_TOKEN" in refusal(http.get("/v1/trials"), 401)


def test_a_failing_health_check_names_no_path(http, results, tmp_path):
    (tmp_path / "results.db").unlink()
    assert refusal(http.get("/healthz"), 503) == "the database cannot be read"
    assert results.name in refusal(
        http.get("/healthz", headers={"Authorization": f"Bearer {TOKEN}".encode()}), 503
    )
    assert not (tmp_path / "results.db").exists()


def test_a_browser_signs_in_lands_where_it_was_going_and_signs_out(http):
    asked = http.get("/runs?state=done&page=1", headers=BROWSER)
    assert asked.status_code == 401 and 'name="then" value="/runs?state=done&amp;page=1"' in asked.text
    refused = http.post("/sign-in", data={"token": "a guess", "then": '/"><b>'})
    assert refused.status_code == 401 and "was refused" in refused.text and "<b>" not in refused.text
    accepted = http.post("/sign-in", data={"token": f" {TOKEN} ", "then": "/runs?state=done"})
    assert accepted.headers["location"] == "/runs?state=done"
    assert "HttpOnly" in accepted.headers["set-cookie"] and "same" not in accepted.headers["set-cookie"]
    assert http.get("/runs", headers=BROWSER).status_code == 200
    http.post("/sign-in", data={"sign_out": "yes"})
    assert http.get("/runs", headers=BROWSER).status_code == 401


@pytest.mark.parametrize("then", ["//elsewhere.test", "/\\elsewhere.test", "/\t/x", "http://elsewhere.test"])
def test_signing_in_never_leads_to_another_site(http, then):
    assert http.post("/sign-in", data={"token": TOKEN, "then": then}).headers["location"] == "/"


def test_a_signed_in_browser_starts_runs_only_from_our_own_pages(http):
    http.post("/sign-in", data={"token": TOKEN})
    for headers in ({"Origin": "http://localhost:9000"}, {"Sec-Fetch-Site": "same-site"}):
        refusal(http.post("/v1/runs", json=VALIDATE, headers=headers), 403)
    assert (
        http.post("/v1/runs", json=VALIDATE, headers={"Origin": "http://localhost:8000"}).status_code == 202
    )


def test_a_sign_in_ends_after_a_week_or_with_its_token(http, results, monkeypatch):
    cookie = {"Cookie": http.post("/sign-in", data={"token": TOKEN}).headers["set-cookie"].partition(";")[0]}
    http.cookies.clear()
    assert http.get("/v1/runs", headers=cookie).status_code == 200
    refusal(TestClient(create_app(results, token="new"), http.base_url).get("/v1/runs", headers=cookie), 401)
    later = time.time() + 8 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    refusal(http.get("/v1/runs", headers=cookie), 401)


def test_our_own_clients_send_the_token(results):
    with Service(results.url, "--no-worker", TILETUNE_TOKEN=TOKEN) as service:
        best = "best", "scale", "n=1024", "--db", service.url, "--device"
        assert tiletune_json(*best, H100.name, TILETUNE_TOKEN=f"{TOKEN}\n")["config"] == {"block": 2}
        assert f"records on {H100.name}" in tiletune(*best, "other", status=1, TILETUNE_TOKEN=TOKEN).stderr
        assert "set TILETUNE_TOKEN" in tiletune(*best, H100.name, status=2).stderr
        assert "cret" not in tiletune(*best, H100.name, status=2, TILETUNE_TOKEN="se\ncret").stderr
        with Client(service.url, token=TOKEN) as client:
            assert client.best("scale", n=1024).config == {"block": 2}
