import html
import re
import shutil

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from tiletune.service.app import create_app

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
PATIENCE_MS = 90_000


@pytest.fixture
def get(store):
    client = TestClient(create_app(store), base_url="http://localhost")
    return lambda path, headers=None, **query: client.get(path, params=query or None, headers=headers)


@pytest.fixture
def read(get):
    """The words of a page, with one space between them."""

    def words(path, **query):
        body = get(path, **query).text.partition("<main>")[2]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", re.sub(r"</?b>", "", body))).split())

    return words


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def screen():
    """A test parametrises this for a phone, or for dark mode."""
    return {}


@pytest.fixture
def page(browser, service, screen):
    """Fails the test on a script error, a breach of the page's policy, or a request to another host."""
    context = browser.new_context(
        base_url=service.url, permissions=["clipboard-read", "clipboard-write"], **screen
    )
    context.set_default_timeout(PATIENCE_MS)
    opened, faults = context.new_page(), []
    opened.on("pageerror", faults.append)
    opened.on("console", lambda line: "status of 4" in line.text or faults.append(line.text))
    opened.on("request", lambda sent: sent.url.startswith((service.url, "data:")) or faults.append(sent.url))
    yield opened
    context.close()
    assert not faults
