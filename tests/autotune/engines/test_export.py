import json

import pytest

from tiletune.autotune.engines.counts import USUAL_COUNTS, layer_of, nearest, served_ranges, shapes_at
from tiletune.autotune.engines.engine import FileLayout, engine_named
from tiletune.autotune.engines.export import LayerFiles, plan_files, write_files
from tiletune.autotune.engines.tables import by_layer
from tiletune.autotune.store.store import Store
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.records import Device, Environment, Phase, Status, Study, Trial, Workload
from tiletune.autotune.values.work import LoadedKernel
from tiletune.kernels.engines.entries import config_of

ENGINE = engine_named("sglang")
H100, SOFTWARE = Device("NVIDIA H100", "sm_90", 132), Environment("3.6.0", "2.11.0")
LAYER = layer_of(ENGINE.schema.parse({"experts": 8, "width": 64, "hidden": 64, "top_k": 2, "tokens": 1}))
NAMES = "configs/triton_3_6_0/ours.json", "configs/triton_3_6_0/ours_down.json"


def entry(n):
    return {
        "BLOCK_SIZE_M": 16,
        "BLOCK_SIZE_N": n,
        "BLOCK_SIZE_K": 64,
        "GROUP_SIZE_M": 1,
        "num_warps": 4,
        "num_stages": 3,
    }


def config(n):
    return config_of(entry(n), None, usual_tma=False)


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path / "results.db") as store:
        store.save_kernel(ENGINE.schema, "1.0")
        store.note_device(H100, SOFTWARE)
        yield store


@pytest.fixture
def layout(tmp_path):
    (folder := tmp_path / "bundled/configs/triton_3_2_0").mkdir(parents=True)
    (folder / "other.json").write_text(json.dumps({"1": entry(256)}))
    (folder / "ours.json").write_text(json.dumps({"7": entry(256)}))
    return FileLayout(NAMES, "3.6.0", tmp_path / "bundled", hidden="configs")


def record(store, counts, n=32, only=None, status=Status.OK, layer=LAYER):
    for shape in shapes_at(layer, counts):
        if only in (None, shape["tokens"]):
            study = Study(ENGINE.schema.name, "1.0", shape, H100, SOFTWARE)
            store.open_study(study, Workload())
            store.record(study, [Trial(config(n), status, Phase.FINAL, 9.0 if status is Status.OK else None)])


def table(store, version="1.0", triton="3.6.0"):
    (layer,) = by_layer(store.evidence())
    return layer.table(version, triton)


def export(store, layout, folder, force=False):
    (layer,) = by_layer(store.evidence())
    write_files(store, ENGINE, [LayerFiles(layer, layout, table(store))], folder, None, force)


def test_an_entry_is_checked_up_to_where_its_neighbour_takes_over():
    ranges = served_ranges(USUAL_COUNTS)
    for tokens in range(1, 8194):
        fewest, most = nearest(ranges, tokens)
        assert fewest <= tokens <= most


@pytest.mark.parametrize("now", [{"version": "1.1"}, {"triton": "3.8.0"}])
def test_an_upgrade_leaves_nothing_to_export(store, now):
    record(store, [1, 32])
    assert table(store) == {1: config(32), 32: config(32)}
    with pytest.raises(InputError, match="stale"):
        table(store, **now)


def test_a_neighbour_does_not_stand_in_for_a_withdrawn_winner(store):
    record(store, [1, 32, 512])
    record(store, [1, 32, 512], only=32, status=Status.WRONG)
    with pytest.raises(InputError, match=r"entry for 1 would serve 1 to 256 tokens.*--tokens 1,32,512"):
        table(store)


def test_a_failure_within_an_entrys_range_bars_it(store):
    record(store, [1, 32])
    record(store, [20], status=Status.WRONG)
    with pytest.raises(InputError, match="entry for 32"):
        table(store)


def test_bundled_files_stay_visible_and_a_users_own_stay_as_they_are(store, layout, tmp_path):
    record(store, [1])
    (own := tmp_path / "out/configs/triton_3_2_0/ours.json").parent.mkdir(parents=True)
    own.write_text("{}")
    export(store, layout, tmp_path / "out")
    assert json.loads(own.with_name("other.json").read_text()) == {"1": entry(256)}
    assert own.read_text() == "{}"
    assert [json.loads((tmp_path / "out" / name).read_text()) for name in NAMES] == [{"1": entry(32)}] * 2


def test_an_earlier_export_and_a_copy_of_a_bundled_file_are_replaced(store, layout, tmp_path):
    (main := tmp_path / "out" / NAMES[0]).parent.mkdir(parents=True)
    main.write_bytes((layout.bundled / "configs/triton_3_2_0/ours.json").read_bytes())
    for n in (32, 64):
        record(store, [1], n)
        export(store, layout, tmp_path / "out")
        assert json.loads(main.read_text()) == {"1": entry(n)}


@pytest.mark.parametrize(
    "text", [json.dumps({"1": entry(128)}), json.dumps({"1": entry(32), "9": entry(32)}), '{"1": ', "notes"]
)
def test_anything_else_takes_force_and_stops_the_whole_export(store, layout, tmp_path, text):
    record(store, [1])
    (down := tmp_path / "out" / NAMES[1]).parent.mkdir(parents=True)
    down.write_text(text)
    with pytest.raises(InputError, match="left untouched"):
        export(store, layout, tmp_path / "out")
    assert list((tmp_path / "out").rglob("*.json")) == [down] and down.read_text() == text
    export(store, layout, tmp_path / "out", force=True)
    assert json.loads(down.read_text()) == {"1": entry(32)}


def test_two_layers_that_share_a_file_name_are_not_mixed(store, layout):
    class Installed:
        def load(self, target):
            return LoadedKernel(ENGINE.schema, "1.0", "")

        def prepare(self, *_):
            return layout

    record(store, [1])
    record(store, [1], layer=LAYER.replace({"hidden": 128}))
    with pytest.raises(InputError, match=r"two layers.*with hidden=\d+ and with hidden=\d+"):
        plan_files(Installed(), ENGINE, by_layer(store.evidence()))
