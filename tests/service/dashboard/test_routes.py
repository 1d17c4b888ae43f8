import json
import re
import shutil
from dataclasses import replace

import pytest
from fastapi.testclient import TestClient

from support.cli import ROOT
from support.results import BEST, MATMUL, SECOND, THIRD, begin, key, one_in_each_state, tune, validate
from support.servers import refusal
from support.winners import A100, H100
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import Config
from tiletune.autotune.values.records import Limits, Phase, Status, Timing, Trial, Workload
from tiletune.autotune.values.schema import Schema
from tiletune.service.app import create_app
from tiletune.service.dashboard import kernel_pages


def charts(response):
    assert response.status_code == 200, response.text
    return [json.loads(text) for text in re.findall(r"data-chart='([^']*)'", response.text)]


def points(chart):
    return {series["name"]: [(p["x"], p["y"]) for p in series["points"]] for series in chart["series"]}


def test_an_empty_database_says_what_to_run_and_has_empty_stats(store, get, read):
    assert f"tiletune tune --suite quick --db {store.name.replace(':***', '')}" in read("/")
    assert "No runs yet" in get("/runs").text
    assert [get(f"/v1/stats/{name}").json()["items"] for name in ("overview", "shapes", "failures")] == [
        []
    ] * 3


def test_stats_give_what_is_stored_and_a_new_etag_when_it_changes(store, get):
    studies = one_in_each_state(store)
    response = get("/v1/stats/overview", device=H100.name)
    counts = {"shapes": 5, "tuned": 4, "stale": 1, "slower": 1, "broken": 1, "untuned": 1}
    assert response.json()["items"][0].items() >= counts.items()
    assert [s["shape"]["m"] for s in get("/v1/stats/shapes", state="stale").json()["items"]] == [20]
    assert get(f"/v1/stats/shapes/{key(studies['slower'])}").json()["verdicts"][0]["ratio"] == 1.25
    assert [f["status"] for f in get("/v1/stats/failures").json()["items"]] == ["wrong", "unfit", "crashed"]
    assert get("/v1/stats/knobs", kernel="matmul", device=H100.name).json()["knobs"][0]["knob"] == "block_m"
    held = {"If-None-Match": response.headers["ETag"]}
    assert get("/v1/stats/overview", held, device=H100.name).status_code == 304
    tune(store, 70)
    assert get("/v1/stats/overview", held, device=H100.name).status_code == 200


def test_shapes_are_filtered_sorted_and_paged(store, get):
    for m in (3, 1, 12, 2):
        tune(store, m)

    def sizes(**query):
        page = get("/v1/stats/shapes", kernel="matmul", sort="-latency", **query).json()
        return [row["shape"]["m"] for row in page["items"]], page["next"]

    first, cursor = sizes(limit=3)
    assert (first, sizes(limit=3, cursor=cursor)) == ([12, 3, 2], ([1], None))
    assert sizes(q="m=1 dtype=bfloat16")[0] == [1]
    assert sizes(q="LAYER 1")[0] == [12, 1]


def test_bad_parameters_are_refused_with_the_cause(store, get):
    shape = key(tune(store, 10))
    tune(store, 10, device=A100)
    assert A100.name in refusal(get("/v1/stats/knobs", kernel="matmul"), 422)
    assert "needs a kernel" in refusal(get("/v1/stats/shapes", q="m=1"), 422)
    assert "printable" in refusal(get("/v1/stats/failures", kernel="a\0b"), 422)
    assert "no shape" in refusal(get("/v1/stats/shapes/absent"), 404)
    pages = {
        "/shapes": (422, "kernel"),
        "/shapes?kernel=absent": (404, "nothing is stored"),
        "/shapes?kernel=matmul&page=0": (422, "page"),
        "/shapes?kernel=matmul&q=m=big": (422, "whole number"),
        "/knobs?kernel=matmul&device=absent": (404, "nothing is stored"),
        "/shapes/%00": (422, "printable"),
        f"/shapes/{shape}?x=blok_m": (422, "did you mean"),
        f"/shapes/{shape}?study={10**30}": (404, "no such study"),
        f"/runs/{10**30}": (422, "id"),
        "/runs/7": (404, "no run 7"),
    }
    for path, (status, cause) in pages.items():
        response = get(path)
        assert (response.status_code, response.headers["content-type"][:9]) == (status, "text/html"), path
        assert cause in response.text
    assert get("/static/absent.js").status_code == 404


def test_the_roofline_places_a_shape_and_its_baselines_under_the_measured_roof(store, get):
    tune(store, 10)
    assert "tiletune bench" in get("/shapes", kernel="matmul").text
    store.record_limits(H100, Limits(bytes_per_s=2e12, flops_per_s=4e14, launch_us=4))
    roofline, gains = charts(get("/shapes", kernel="matmul"))
    drawn = points(roofline)
    assert roofline["y"]["title"] == "TFLOP/s"
    assert (drawn["winner"], drawn["default"]) == ([(1000, 100)], [(1000, 50)])
    assert [y for _, y in drawn["measured limit"]] == pytest.approx([400 / 1.5, 400, 400])
    assert drawn["measured limit"][1][0] == 200
    assert points(gains)["over torch.mm"] == [(10, 1)]


def test_a_peer_that_is_not_torch_goes_by_its_own_name(store, read):
    study = begin(store, MATMUL, {"m": 1})
    store.record(study, [Trial(BEST, Status.OK, Phase.FINAL, 10.0)])
    store.record_baselines(study, {"default": Timing(20.0), "bundled": Timing(15.0)})
    pages = [read("/"), read("/shapes", kernel="matmul"), read(f"/shapes/{key(study)}")]
    assert not any("over torch" in page for page in pages)
    assert all("Gain over peer 1.50× bundled" in page for page in pages[1:])


def test_many_shapes_are_paged_and_sampled(store, get, monkeypatch):
    monkeypatch.setattr(kernel_pages, "MAX_PLOTTED", 3)
    monkeypatch.setattr(kernel_pages, "PAGE_SHAPES", 2)
    for m in range(1, 6):
        tune(store, m)
    response = get("/shapes", kernel="matmul", page=99)
    assert [x for x, _ in points(charts(response)[1])["over default"]] == [1, 3, 5]
    assert "3 of 5 shapes" in response.text
    assert re.findall(r">(layer \d)</a>", response.text) == ["layer 5"]


def test_a_shape_maps_its_tiles_and_draws_latency_against_split_k(store, get):
    tiles, curve = charts(get(f"/shapes/{key(tune(store, 10))}"))
    assert (tiles["y"]["title"], tiles["x"]["title"], curve["x"]["title"]) == (
        "block_m",
        "block_n",
        "split_k",
    )
    cells = [[cell and (cell["label"], cell["winner"]) for cell in row] for row in tiles["cells"]]
    assert cells == [[("30.0", False), None], [("10.0", True), ("unfit", False)]]
    assert points(curve)["the fastest"] == [(0, 15), (1, 10)]


def test_a_withdrawn_configuration_is_marked_and_left_off_the_charts(store, get):
    studies = one_in_each_state(store)
    searched = get(f"/v1/stats/shapes/{key(studies['broken'])}").json()["studies"][0]["study_id"]
    response = get(f"/shapes/{key(studies['broken'])}", study=searched)
    assert ">withdrawn<" in response.text
    assert points(charts(response)[1])["the fastest"] == [(0, 60), (1, 120)]


def test_a_kernel_with_other_knobs_and_no_flops_gets_the_charts_that_fit(store, get):
    schema = Schema("copy", (Field("n"),), {"mode": ("a", None, 3)}, ("n",))
    study = begin(store, schema, {"n": 1}, Workload(bytes=4e7))
    store.record(study, [Trial(Config(mode=mode), Status.OK, Phase.FINAL, 20.0) for mode in ("a", None, 3)])
    (curve,) = charts(get(f"/shapes/{key(study)}"))
    assert curve["x"]["labels"] == ["3", "a", "none"]
    (roofline,) = charts(get("/shapes", kernel="copy"))
    assert (roofline["y"]["title"], points(roofline)) == ("GB/s", {"winner": [(40, 2000)]})


def test_pages_hold_where_figures_are_zero_or_missing(store, get):
    studies = [begin(store, MATMUL, {"m": m}, Workload(flops=0, bytes=0)) for m in range(3)]
    for study, us in zip(studies, (0.0, None), strict=False):
        store.record(study, [Trial(Config(), Status.OK, Phase.FINAL, us)])
        store.record_baselines(study, {"default": Timing(0.0)})
    paths = ["/", "/shapes?kernel=matmul", "/knobs?kernel=matmul", *(f"/shapes/{key(s)}" for s in studies)]
    assert [get(path).status_code for path in paths] == [200] * 6


def test_simulated_figures_are_marked_and_real_ones_are_not(store, get):
    studies = one_in_each_state(store)
    for name, marked in (("simulated", True), ("current", False)):
        place = {"kernel": "matmul", "device": studies[name].device.name}
        for page in (get("/shapes", **place), get("/knobs", **place), get(f"/shapes/{key(studies[name])}")):
            assert ("is-simulated" in page.text) is marked


def test_after_an_edit_is_undone_a_shape_shows_the_version_that_is_served(store, get, read):
    study = tune(store, 10)
    edited = replace(study, version="v2")
    store.save_kernel(MATMUL, "v2")
    store.record(edited, [Trial(c, Status.OK, latency_us=70.0) for c in (SECOND, THIRD)])
    store.record(edited, [Trial(BEST, Status.WRONG), Trial(SECOND, Status.OK, Phase.FINAL, 70.0)])
    assert "1 wrong" in read(f"/shapes/{key(study)}")
    store.save_kernel(MATMUL, "v1")
    assert "wrong" not in read(f"/shapes/{key(study)}")
    store.save_kernel(MATMUL, "v3")
    store.record(replace(study, version="v3"), [Trial(BEST, Status.OK, Phase.VALIDATION, 10.0)])
    page = read(f"/shapes/{key(study)}")
    assert "wrong" not in page and "last checked under other versions than these" in page


def test_history_names_what_broke_and_under_which_version(store, read):
    study = validate(store, tune(store, 10), "broken", replacement=SECOND)
    assert f"version v1 a wrong row Withdrew {BEST} Replaced by {SECOND}" in read(f"/shapes/{key(study)}")


def test_a_stale_winner_that_is_not_served_says_so_and_can_be_validated(store, get, read):
    study = tune(store, 10)
    store.save_kernel(replace(MATMUL, nearest=()), "v2")
    page = read(f"/shapes/{key(study)}")
    assert "Validate Stale, and not served" in page and "config=" not in page
    assert "stale not served" in read("/shapes", kernel="matmul")
    assert "1 stale 1 not served" in read("/")


def test_a_filter_too_wide_for_one_run_offers_no_validation_of_something_else(store, get, monkeypatch):
    monkeypatch.setattr(kernel_pages, "MAX_RUN_SHAPES", 2)
    for m in (1, 10, 11, 2):
        tune(store, m)
    assert "data-post" not in get("/shapes", kernel="matmul", q="1").text


def test_an_unknown_address_is_a_page_for_a_browser_and_json_for_a_program(get):
    browser = {"Accept": "text/html,*/*"}
    assert "there is no page at /run/7" in get("/run/7", browser).text
    assert get("/run/7", browser).status_code == 404
    assert refusal(get("/run/7"), 404) and refusal(get("/v1/absent", browser), 404)


def test_a_diff_with_nothing_to_compare_or_a_slip_says_so(store, get, read):
    tune(store, 10)
    assert "Nothing to compare" in read("/diff")
    assert get("/diff", old="triton=9", new="3.6").status_code == 422
    assert "Compare nothing was measured under 'triton=9'" in read("/diff", old="triton=9", new="3.6")


@pytest.mark.parametrize(
    "database", sorted(ROOT.glob("tests/fixtures/*/results.db")), ids=lambda db: db.parent.name
)
def test_a_released_database_that_cannot_be_migrated_has_every_page(database, tmp_path):
    with Store.open(shutil.copy(database, tmp_path), read_only=True) as store:
        client = TestClient(create_app(store, read_only=True), base_url="http://localhost")
        (shape, *_), runs = client.get("/v1/stats/shapes").json()["items"], store.queue.page().items
        paths = ["/", "/runs", "/diff", f"/shapes/{shape['shape_key']}", *(f"/runs/{run.id}" for run in runs)]
        paths += [f"/{page}?kernel={shape['kernel']}" for page in ("shapes", "knobs")]
        assert {path: client.get(path).status_code for path in paths} == dict.fromkeys(paths, 200)
        assert {each.outcome for run in runs for each in store.stats.run_so_far(run)} == {"ok", "same"}
