"""The dashboard in a browser, on a desk and on a phone, over results of a real size."""

import re

import pytest
from playwright.sync_api import expect

from support.large_results import model_after_an_upgrade
from support.results import key
from support.servers import Service, until
from tiletune.autotune.runs.request import RunRequest
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.runs import Progress

SHAPES = "/shapes?kernel=grouped_gemm"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
on_a_phone = pytest.mark.parametrize("screen", [PHONE], ids=["phone"])
# A run of letters or digits that lies on two lines, or outside its cell. Snippets are meant to wrap.
SPLIT_WORDS = """() => {
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), split = [];
  for (let text; (text = texts.nextNode()); ) {
    if (text.parentElement.closest("pre, svg, option")) continue;
    const cell = text.parentElement.closest("td")?.getBoundingClientRect();
    for (const word of text.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(text, word.index), range.setEnd(text, word.index + word[0].length);
      const boxes = range.getClientRects();
      if (boxes.length > 1 || boxes[0]?.right > cell?.right) split.push(word[0]);
    }
  }
  return split;
}"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with Store.open(tmp_path_factory.mktemp("large") / "results.db") as opened:
        yield opened


@pytest.fixture(scope="module")
def studies(results):
    return model_after_an_upgrade(results)


@pytest.fixture(scope="module")
def service(results, studies):
    with Service(results.url, "--no-worker") as started:
        yield started


@pytest.fixture
def _no_charts(page):
    """Plotly takes most of a page's time."""
    page.route(
        re.compile(r"/(plotly.min|charts)\.js"), lambda route: route.fulfill(content_type="text/javascript")
    )


def type_filter(page, text):
    with page.expect_navigation():
        page.get_by_label("Filter").fill(text)
        page.keyboard.press("Enter")


@pytest.mark.usefixtures("_no_charts")
def test_a_double_click_validates_the_filtered_shapes_once(page, results):
    page.goto(SHAPES)
    names = page.locator("#shapes .name").all_inner_texts()
    assert len(set(names)) == len(names) == 50
    type_filter(page, "N = 768, kk=4096")
    expect(page.locator("#slip")).to_contain_text("did you mean 'k'")
    expect(page.get_by_label("Filter")).to_have_value("N = 768, kk=4096")
    expect(page.get_by_label("Filter")).to_be_in_viewport()
    type_filter(page, "N = 768, k=4096")
    before = sum(results.queue.counts().values())
    button = page.get_by_role("button", name="Validate 20 shapes")
    button.scroll_into_view_if_needed()
    box = button.bounding_box()
    page.mouse.dblclick(box["x"] + box["width"] - 20, box["y"] + box["height"] / 2, delay=80)
    expect(page.locator("#results tbody tr")).to_have_count(20)
    assert sum(results.queue.counts().values()) == before + 1
    run = results.queue.page(limit=1).items[0]
    assert [(shape["n"], shape["k"]) for shape in run.request["shapes"]] == [(768, 4096)] * 20
    page.go_back()
    expect(button).to_be_enabled()


def test_after_back_the_selectors_name_what_is_shown(page, studies):
    page.goto(f"/shapes/{key(studies[0])}")
    page.get_by_label("Columns").select_option(label="num_stages")
    expect(page.locator("#tiles .xtitle")).to_have_text("num_stages")
    page.go_back()
    expect(page.locator("#tiles .xtitle")).to_have_text("block_n")
    assert page.get_by_label("Columns").evaluate("select => select.selectedOptions[0].text") == "block_n"


def test_the_fastest_cell_is_the_strongest_blue_as_in_the_captions_scale(page, studies):
    page.goto(f"/shapes/{key(studies[0])}")
    for scheme, paper in (("light", "#ffffff"), ("dark", "#171b23")):
        page.emulate_media(color_scheme=scheme)
        chart = page.locator("#tiles .chart")
        until(lambda c=chart, p=paper: c.evaluate("chart => chart.layout?.paper_bgcolor") == p, "the chart")
        scale = chart.evaluate("chart => chart.data[0].colorscale")
        fast, *_, slow = drawn = [tuple(bytes.fromhex(colour[1:])) for _, colour in scale]
        assert fast[2] - fast[0] > 100 and slow[2] - slow[0] < 25
        caption = page.locator(".heat-scale").evaluate("scale => getComputedStyle(scale).backgroundImage")
        assert re.findall(r"rgb(\(.*?\))", caption) == list(map(str, drawn))


@pytest.mark.usefixtures("_no_charts")
def test_the_diff_shows_what_an_upgrade_did(page):
    page.goto("/")
    page.get_by_role("link", name="Diff").click()
    expect(page.locator("#compared")).to_contain_text("Triton 3.6.0 → 3.8.0")
    page.get_by_label("Old versions").select_option(index=1)
    page.get_by_label("New versions").select_option(index=2)
    page.get_by_role("button", name="Compare").click()
    expect(page.locator("#compared")).to_contain_text("Triton 3.8.0 → 3.6.0")
    page.go_back()
    expect(page.get_by_label("Old versions")).to_have_value("")
    page.get_by_role("link", name="1 slower").click()
    expect(page.locator("#changes tbody tr")).to_have_text([re.compile("1.25×")])
    page.locator("#changes tbody a").click()
    expect(page.locator("h1 .badge")).to_have_text("slower")


@on_a_phone
def test_no_word_is_split_and_no_page_is_wider_than_the_screen(page, studies):
    for path in ("/", SHAPES, "/knobs?kernel=grouped_gemm", f"/shapes/{key(studies[0])}", "/diff", "/runs"):
        page.goto(path)
        assert page.evaluate(SPLIT_WORDS) == [], path
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"], path


@on_a_phone
def test_a_swipe_across_a_chart_scrolls_the_page(page):
    page.goto(SHAPES)
    chart, touch = page.locator(".chart").first, page.context.new_cdp_session(page)
    expect(chart.locator(".xtitle")).to_be_visible()
    chart.evaluate("chart => chart.scrollIntoView()")
    view = "chart => [scrollY, chart.layout.yaxis.range]"
    top, axis = chart.evaluate(view)
    for kind, y in [("touchStart", 260), *(("touchMove", y) for y in range(240, 100, -20))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": 200, "y": y}]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert chart.evaluate(view)[0] > top
    assert chart.evaluate(view)[1] == axis


@on_a_phone
def test_a_live_table_stays_where_it_was_scrolled_to(page, results):
    claim = results.queue.claim(results.queue.submit(RunRequest("validate").to_json(), None, 100))
    page.goto("/runs")
    page.locator(".scroll").evaluate("table => table.scrollLeft = 200")
    results.queue.renew(claim, Progress(1, 60, "the second layer"))
    expect(page.locator("#live")).to_contain_text("the second layer")
    assert page.locator(".scroll").evaluate("table => table.scrollLeft") == 200
