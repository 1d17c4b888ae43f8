import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tiletune
from support.cli import tiletune_json
from support.dropin import latest, screened, statuses, winner
from tiletune.autotune.exchange.loading import read_export
from tiletune.autotune.exchange.writing import Format, export
from tiletune.autotune.store.store import Store

N = 300


@triton.jit
def add_into(x, out, n, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 16, "16 is too few")
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + at, tl.load(x + at, at < n), at < n)


def tuned(blocks=(64, 128, 256), hook=None, **options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=hook) for block in blocks]
    return tiletune.triton_autotune(configs, ["n"], **options)(add_into)


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


@pytest.fixture
def x(device):
    return torch.arange(1.0, N + 1, device=device)


def added(kernel, x):
    """What one call adds to an output of ones."""
    out = torch.ones_like(x)
    kernel[grid](x, out, x.numel())
    return out - 1


def test_it_takes_tritons_arguments_and_is_tritons_class():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert parameters(tiletune.triton_autotune) == parameters(triton.autotune)
    assert isinstance(tuned(), triton.runtime.Autotuner)


@pytest.mark.parametrize("options", [{}, {"restore_value": ["out"]}])
def test_a_kernel_that_works_in_place_takes_effect_once(options, x, db):
    kernel = tuned(**options)
    assert torch.equal(added(kernel, x), x)
    assert torch.equal(added(kernel, x), x)
    assert (winner(db).check, winner(db).config["BLOCK"]) == ("majority", kernel.best_config.kwargs["BLOCK"])
    assert len(kernel.configs_timings) == 3


def test_reset_to_zero_acts_alike_whether_the_winner_is_found_or_recalled(x):
    for _ in range(2):
        assert torch.equal(added(tuned(reset_to_zero=["out"]), x), x - 1)


def test_autograd_and_inference_mode_do_not_notice_the_tuning(x):
    out = torch.ones_like(x, requires_grad=True)
    loss = out.square().sum()
    tuned()[grid](x, out, N)
    loss.backward()
    with torch.inference_mode():
        frozen = torch.zeros_like(x)
    tuned()[grid](x, frozen, 200)
    assert torch.equal(frozen[:200], x[:200])


def test_a_stored_winner_is_launched_once_and_nothing_else(x):
    added(first := tuned(), x)
    launches = []
    added(tuned(hook=lambda args: launches.append(args["BLOCK"])), x)
    assert launches == [first.best_config.kwargs["BLOCK"]]


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("imported", [False, True])
def test_an_exported_winner_is_launched_with_no_tuning(x, db, monkeypatch, caplog, everything, imported):
    added(first := tuned(), x)
    with Store.open(db) as store:
        export(
            store.snapshot(everything=everything),
            str(source := db.with_name("a.json")),
            Format.JSON,
            everything,
        )
    if imported:
        snapshot, source = read_export(source), db.with_name("other.db")
        with Store.open(source) as store:
            store.merge(snapshot)
    monkeypatch.setenv("TILETUNE_DB", str(source))
    launches = []
    assert torch.equal(added(tuned(hook=lambda args: launches.append(args["BLOCK"])), x), x)
    assert (launches, caplog.text) == ([first.best_config.kwargs["BLOCK"]], "")
    assert torch.equal(added(tuned(), x[:99]), x[:99])
    assert ("will not be kept" in caplog.text) == (not imported)


def test_a_new_key_or_dtype_is_tuned(x, db):
    counts = []
    for data in (x, x[:99], x.double(), x):
        added(tuned(), data)
        counts.append(screened(db))
    assert counts == [3, 6, 9, 9]


def test_the_command_line_answers_for_it(x):
    added(kernel := tuned(), x)
    name = f"{__name__}.add_into"
    answer = tiletune_json("best", name, f"n={N}")
    assert answer["config"] == kernel.best_config.all_kwargs()
    assert (answer["check"], answer["stale"]) == ("majority", False)
    assert answer["shape"] == {"n": N, "dtypes": "f32,f32"}
    assert {item["config"]["BLOCK"] for item in tiletune_json("trials", name)["items"]} == {64, 128, 256}


def test_one_that_does_not_compile_is_unfit(x, db):
    assert torch.equal(added(tuned((16, 64, 128)), x), x)
    assert statuses(db, "BLOCK") == {16: "unfit", 64: "ok", 128: "ok"}
    assert "16 is too few" in latest(db, "BLOCK")[16].detail


def test_a_mistake_in_the_call_is_raised_and_blames_no_configuration(x, db):
    with pytest.raises(TypeError, match="'n'"):
        tuned()[(1,)](x, x)
    with pytest.raises(ValueError, match="Conflicting meta-parameters: BLOCK"):
        tuned()[(1,)](x, x, N, BLOCK=8)
    assert not db.exists()


def test_pruning_decides_what_is_tried(x, db):
    pruning = {
        "early_config_prune": lambda configs, args, **_: [
            c for c in configs if c.kwargs["BLOCK"] < args["n"]
        ],
        "perf_model": lambda BLOCK, **_: -BLOCK,
        "top_k": 2,
    }
    added(tuned((64, 128, 256, 512), prune_configs_by=pruning), x)
    assert set(statuses(db, "BLOCK")) == {128, 256}


def test_hooks_come_in_pairs_and_then_one_reset(x):
    calls = []
    kernel = tuned(
        pre_hook=lambda args, reset_only=False: calls.append("reset" if reset_only else "pre"),
        post_hook=lambda args, exception: calls.append("post"),
    )
    added(kernel, x)
    assert len(calls) > 6
    assert calls == ["pre", "post"] * (len(calls) // 2) + ["reset"]


@pytest.mark.parametrize("blocks", [(64, 128, 256), (16, 64, 128)], ids=["all fit", "one is unfit"])
def test_no_tensor_is_kept_alive(blocks, device):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    kernel = tiletune.triton_autotune(configs, ["x"], restore_value=["out"])(add_into)
    x, out = torch.ones(N, device=device), torch.ones(N, device=device)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, out)]
    kernel[grid](x, out, N)
    del x, out
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


def test_heuristics_may_wrap_it(x):
    out = torch.zeros_like(x)
    triton.heuristics({"n": lambda args: args["x"].numel()})(tuned())[grid](x, out=out)
    assert torch.equal(out, x)


def test_a_warm_up_tunes_nothing(x, db):
    kernel = triton.heuristics({})(tuned())
    kernel.warmup(torch.float32, torch.float32, N, grid=(1,))
    assert not db.exists()
    assert torch.equal(added(kernel, x), x)
    assert winner(db).check == "majority"


@triton.jit
def copy_tiles(source, target, ROWS: tl.constexpr):
    target.store([tl.program_id(0) * ROWS, 0], source.load([tl.program_id(0) * ROWS, 0]) + (ROWS == 32))


def test_tensors_behind_descriptors_are_voted_on(device, db):
    def set_blocks(args):
        args["source"].block_shape = args["target"].block_shape = [args["ROWS"], 16]

    x, out = torch.randn(64, 16, device=device), torch.zeros(64, 16, device=device)
    configs = [triton.Config({"ROWS": rows}, pre_hook=set_blocks) for rows in (8, 16, 32)]
    descriptors = [TensorDescriptor.from_tensor(tensor, [8, 16]) for tensor in (x, out)]
    with pytest.warns(RuntimeWarning, match="ROWS=32"):
        tiletune.triton_autotune(configs, [])(copy_tiles)[lambda meta: (64 // meta["ROWS"],)](*descriptors)
    assert statuses(db, "ROWS") == {8: "ok", 16: "ok", 32: "wrong"}
    assert torch.equal(out, x)


@pytest.mark.parametrize("source", ["{}/missing/x.db", "{}", "{}/journal.txt", "mysql://localhost/x"])
def test_a_database_that_cannot_be_used_costs_one_warning(source, x, tmp_path, monkeypatch, caplog):
    (tmp_path / "journal.txt").write_text("not a database")
    monkeypatch.setenv("TILETUNE_DB", source.format(tmp_path))
    kernel = tuned()
    assert torch.equal(added(kernel, x), x)
    assert torch.equal(added(kernel, x[:99]), x[:99])
    assert caplog.text.count("will not be kept") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["journal.txt"]


@pytest.mark.gpu
def test_threads_that_meet_at_a_new_key_tune_it_once(x, db):
    kernel = tuned()
    with ThreadPoolExecutor(4) as threads:
        assert all(torch.equal(result, x) for result in threads.map(added, [kernel] * 4, [x] * 4))
    assert screened(db) == 3


@pytest.mark.gpu
def test_nothing_is_tuned_while_a_graph_is_captured(x, db):
    kernel, out, graph = tuned((16, 64, 128)), torch.zeros_like(x), torch.cuda.CUDAGraph()
    with pytest.warns(RuntimeWarning, match="neither tuned nor checked"), torch.cuda.graph(graph):
        kernel[grid](x, out, N)
    graph.replay()
    assert torch.equal(out, x)
    assert not db.exists()
    added(kernel, x)
    assert winner(db).timer == "events"


@pytest.mark.gpu
def test_torch_compile_accepts_it(x):
    kernel = tuned(reset_to_zero=["out"])

    def through_kernel(x):
        out = torch.zeros_like(x)
        kernel[lambda meta: (triton.cdiv(N, meta["BLOCK"]),)](x, out, N)
        return out + 1

    assert torch.equal(torch.compile(through_kernel, fullgraph=True, backend="aot_eager")(x), x + 1)


@triton.jit
def square(a, out, n, TILE: tl.constexpr):
    rows, total = tl.arange(0, 128), tl.zeros((128, 128), tl.float32)
    for start in range(0, n, TILE):
        tile = tl.load(a + rows[:, None] * n + start + tl.arange(0, TILE))
        other = tl.load(a + rows * n + start + tl.arange(0, TILE)[:, None])
        total = tl.dot(tile, other, total)
    tl.store(out + rows[:, None] * 128 + rows, total)


@pytest.mark.gpu
def test_too_much_shared_memory_is_unfit(device, db):
    configs = [triton.Config({"TILE": tile}, num_stages=4) for tile in (256, 16, 32)]
    a, out = torch.randn(128, 1024, device=device).half(), torch.zeros(128, 128, device=device)
    tiletune.triton_autotune(configs, ["n"])(square)[(1,)](a, out, 1024)
    assert statuses(db, "TILE") == {256: "unfit", 16: "ok", 32: "ok"}
    assert "shared memory" in latest(db, "TILE")[256].detail
    assert winner(db).check == "majority"
