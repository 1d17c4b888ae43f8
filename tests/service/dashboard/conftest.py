import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
PATIENCE_MS = 90_000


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
def page(browser, service):
    """Fails the test on a script error, a breach of the page's policy, or a request to another host."""
    context = browser.new_context(base_url=service.url, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    opened, faults = context.new_page(), []
    opened.on("pageerror", faults.append)
    opened.on("console", lambda line: "status of 4" in line.text or faults.append(line.text))
    opened.on("request", lambda sent: sent.url.startswith((service.url, "data:")) or faults.append(sent.url))
    yield opened
    context.close()
    assert not faults
