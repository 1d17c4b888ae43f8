"""The sign-in, in a real browser."""

import pytest
from playwright.sync_api import expect

from support.results import tune
from support.servers import Service
from tiletune.autotune.store.store import Store


@pytest.fixture
def service(tmp_path):
    with Store.open(tmp_path / "results.db") as store:
        tune(store, 10)
    with Service(store.url, "--no-worker", TILETUNE_TOKEN="sesame") as started:
        yield started


def test_one_sign_in_opens_the_pages_and_lets_them_start_runs(page):
    page.goto("/")
    for token, seen in (("a “guess”", "That token was refused"), ("sesame", "matmul")):
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text(seen).first).to_be_visible()
    page.get_by_role("button", name="Validate").first.click()
    page.wait_for_url("**/runs/1")
