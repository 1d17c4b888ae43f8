import ast
import re
import shlex
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from support.cli import tiletune_json
from support.results import BEST, begin, key, one_in_each_state
from support.servers import Service
from support.winners import H100
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Phase, Status, Timing, Trial, Workload
from tiletune.autotune.values.runs import Progress, RunState
from tiletune.autotune.values.schema import Schema

TOKEN = "open-sesame"
MARKUP = "<b>x</b><a href='/y'>'\"&amp;</a>%{x}"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("dashboard") / "results.db") as opened:
        yield opened


@pytest.fixture(scope="module")
def studies(results):
    return one_in_each_state(results)


@pytest.fixture(scope="module")
def service(results, studies):
    with Service(results.url, "--no-worker", "--public-reads", TILETUNE_TOKEN=TOKEN) as started:
        yield started


def give_token(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def hover(page, marker):
    """A layer lies over Plotly's markers to catch the mouse, so it is moved by coordinates."""
    marker.scroll_into_view_if_needed()
    box = marker.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)


def test_from_the_overview_to_a_winner_that_can_be_pasted(page, results):
    page.goto("/")
    page.get_by_role("link", name="1 stale").click()
    expect(page.locator("#shapes tbody tr")).to_have_count(1)
    hover(page, page.locator(".chart").first.locator(".scatterlayer .point").last)
    expect(page.locator(".hovertext")).to_contain_text("layer 20")
    page.mouse.down(), page.mouse.up()
    expect(page.locator("h1")).to_have_text("layer 20 stale")
    copied = []
    for button in page.locator("[data-copy]").all():
        button.click()
        expect(button).to_have_text("Copied")
        copied.append(page.evaluate("navigator.clipboard.readText()"))
    assert ast.literal_eval(copied[0].removeprefix("config=")) == BEST
    assert tiletune_json(*shlex.split(copied[1])[1:], TILETUNE_TOKEN=TOKEN)["config"] == BEST


def test_a_view_is_all_in_its_address(page, studies):
    page.goto(f"/shapes/{key(studies['stale'])}")
    page.get_by_label("Columns").select_option(label="swap")
    page.wait_for_url(re.compile("x=swap"))
    page.get_by_role("link", name="1 unfit").click()
    page.wait_for_url(re.compile("status=unfit"))
    address = page.url
    page.goto("/")
    page.goto(address)
    expect(page.locator("#tiles .xtitle")).to_have_text("swap")
    expect(page.locator("#tiles .annotation-text")).to_have_text(["60.0", "20.0"])
    expect(page.locator("#trials tbody .badge")).to_have_text(["unfit"])
    page.get_by_text("needs 20000 bytes of shared memory", exact=True).click()
    expect(page.get_by_text("in line 7")).to_be_visible()


def test_names_and_reasons_stay_text_in_pages_and_charts(page, results):
    schema = Schema(MARKUP, (Field("n"),), {MARKUP: (MARKUP, "plain"), "block": (1, 2)}, ("n",))
    study = begin(
        results, schema, {"n": 1}, Workload(MARKUP, 1e9, 1e6), environment=results.devices()[0].environment
    )
    good, bad = Config({MARKUP: MARKUP, "block": 1}), Config({MARKUP: "plain", "block": 2})
    results.record(study, [Trial(good, Status.OK, Phase.FINAL, 5.0), Trial(bad, Status.UNFIT, detail=MARKUP)])
    results.record_baselines(study, {MARKUP: Timing(50.0)})
    markup = page.locator("main b:text-is('x'), main a[href='/y'], .chart a")

    page.goto("/")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator(".legendtext").first).to_have_text(MARKUP)
    hover(page, page.locator(".chart").first.locator(".scatterlayer .point").last)
    expect(page.locator(".hovertext")).to_contain_text(MARKUP)
    expect(markup).to_have_count(0)

    page.goto(f"/shapes/{key(study)}")
    for place in ("#tiles .xtitle", "#tiles .xtick text >> nth=0", "#trials .reason"):
        expect(page.locator(place)).to_have_text(MARKUP)
    expect(markup).to_have_count(0)

    page.goto(f"/knobs?{urlencode({'kernel': MARKUP})}")
    expect(page.locator(".cause")).to_have_text(MARKUP)


def test_validate_asks_for_the_token_and_then_follows_the_run_live(page, results, studies):
    page.goto(f"/knobs?{urlencode({'kernel': 'matmul', 'device': H100.name})}")
    page.get_by_role("button", name="Validate").click()
    give_token(page, f"\N{LEFT DOUBLE QUOTATION MARK}{TOKEN}\N{RIGHT DOUBLE QUOTATION MARK}")
    expect(page.get_by_text("That token was refused")).to_be_visible()
    give_token(page, TOKEN)
    expect(page.locator("h1")).to_have_text("Validate matmul queued")
    expect(page.get_by_text("no worker is running")).to_be_visible()

    runs = results.queue
    run = runs.get(int(page.url.rpartition("/")[2]))
    assert run.request["device"] == H100.name
    claim = runs.claim(run.id)
    runs.renew(claim, Progress(1.5, 4, "layer 20"))
    expect(page.locator("progress")).to_have_attribute("value", "1.5")
    result = {"kernel": "matmul", "device": H100.name, "shape": studies["stale"].shape, "verdict": "slower"}
    runs.finish(claim, RunState.DONE, Progress(4, 4), [result])
    page.locator("#results").get_by_role("link", name="m=20").click()
    expect(page.locator("h1")).to_contain_text("layer 20")


def test_a_run_is_cancelled_from_the_list(page, results):
    page.goto("/runs")
    page.get_by_role("button", name="Validate every winner").click()
    give_token(page, TOKEN)
    page.wait_for_url(re.compile(r"/runs/\d+"))
    run_id = int(page.url.rpartition("/")[2])
    page.goto("/runs")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("tbody .badge").first).to_have_text("cancelled")
    assert results.queue.get(run_id).state is RunState.CANCELLED


def test_a_refusal_is_shown_in_the_services_words(page):
    page.goto("/runs")
    button = page.get_by_role("button", name="Validate every winner")
    button.evaluate("""button => button.dataset.body = '{"kind": "tune"}'""")
    button.click()
    give_token(page, TOKEN)
    expect(page.get_by_role("alert")).to_contain_text("a tune run needs kernel and shapes")
