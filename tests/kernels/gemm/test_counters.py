"""No result depends on what scratch memory held, and every launch leaves its counters zero."""

import random
import threading
from types import SimpleNamespace

import pytest
import torch

import tiletune
from support.gemm import PATHS, assert_equal, expected, integers, operands
from tiletune.autotune.declare.runtime import INTERPRETING
from tiletune.kernels.gemm.device import slices
from tiletune.kernels.gemm.launch import counters
from tiletune.kernels.gemm.tuning import reference

GLUON = ["specialised", "dealt-split", "lockstep", "lockstep-split"]
COUNTING = ["split", "persistent-split", *(pytest.param(path, marks=pytest.mark.gpu) for path in GLUON)]
# As 64 bits: counts, all ones, and a count under the pattern of f16's -0.005 and NaNs.
LEFTOVERS = [1, 2 << 32 | 2, -1, 0x7FFB7FD39D << 24 | 1, 0x7FFB7FD39D << 24 | 0x102]


@pytest.fixture
def all_counters(monkeypatch, device):
    """A function that lists the memory of every counter handed out."""
    made, zeros = [], torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *size, **like: made.append(zeros(*size, **like)) or made[-1])
    if device.type != "cuda":
        return lambda: [tensor for tensor in made if tensor.dtype == torch.int32]
    return lambda: counters._reserves


@pytest.fixture
def no_reserve(monkeypatch):
    for name, empty in {"_unused": {}, "_well_stocked": set(), "_of_stream": {}}.items():
        monkeypatch.setattr(counters, name, empty)


def leave_in_new_tensors(monkeypatch, word):
    def spoiling(make):
        def spoiled(*args, **kwargs):
            tensor = make(*args, **kwargs)
            memory = torch.tensor([], dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            memory[: len(memory) // 8 * 8].view(torch.int64).fill_(word)
            return tensor

        return spoiled

    monkeypatch.setattr(torch, "empty", spoiling(torch.empty))
    monkeypatch.setattr(torch.Tensor, "new_empty", spoiling(torch.Tensor.new_empty))


@pytest.mark.parametrize("path", COUNTING)
def test_leftovers_change_nothing_and_the_counters_are_left_zero(device, monkeypatch, all_counters, path):
    size = ([3000, 0, 2100], 1000, 520) if device.type == "cuda" else ([20, 0, 3], 40, 104)
    a, b, offs = operands(*size, device, spare_rows=1)
    wanted = expected(a, b, offs)
    for word in LEFTOVERS:
        with monkeypatch.context() as patch:
            leave_in_new_tensors(patch, word)
            assert_equal(tiletune.grouped_gemm(a, b, offs, config=PATHS[path]), wanted)
    assert all_counters() and not any(map(torch.any, all_counters()))


@pytest.mark.parametrize("split", [2, 5, 24])
def test_a_list_ignores_leftovers_too(device, monkeypatch, all_counters, split):
    a, b = integers(9, 200, device=device), integers(200, 24, device=device)
    leave_in_new_tensors(monkeypatch, LEFTOVERS[-2])
    got = tiletune.grouped_gemm_list([a, a[:2]], [b, b], config={"split_k": split})
    assert_equal(got, reference.grouped_gemm_list([a, a[:2]], [b, b]))
    assert all_counters() and not any(map(torch.any, all_counters()))


class Turns:
    """The atomics on one counter, for threads that take turns in a seeded order."""

    def __init__(self, seed, parts):
        self.value, self._random = 0, random.Random(seed)
        self._turns = {part: threading.Semaphore(0) for part in range(parts)}
        self._haste = [self._random.random() ** 2 + 0.01 for _ in range(parts)]

    def run(self, program):
        def work(part):
            self._turns[part].acquire()
            try:
                results[part] = program(part)
            finally:
                del self._turns[part]
                self._pass()

        results = {}
        threads = [threading.Thread(target=work, args=(part,), daemon=True) for part in self._turns]
        for thread in threads:
            thread.start()
        self._pass()
        for thread in threads:
            thread.join(20)
        return results

    def _pass(self):
        if parts := list(self._turns):
            self._turns[self._random.choices(parts, [self._haste[part] for part in parts])[0]].release()

    def _change(self, part, change):
        self._pass()
        self._turns[part].acquire()
        before, self.value = self.value, int(change(self.value))
        return before

    def atomic_add(self, part, amount, sem):
        return self._change(part, lambda value: value + amount)

    def atomic_cas(self, part, old, new, sem):
        return self._change(part, lambda value: new if value == old else value)

    def store(self, part, new, mask):
        self._change(part, lambda value: new if mask else value)

    minimum = staticmethod(min)
    where = staticmethod(lambda condition, yes, no: yes if condition else no)
    debug_barrier = staticmethod(lambda: None)


@pytest.mark.parametrize(("parts", "pieces"), [(1, 2), (2, 2), (3, 2), (3, 4), (7, 4)])
def test_in_any_order_slices_add_each_piece_once_when_all_have_arrived(monkeypatch, parts, pieces):
    """The interpreter runs programs one by one, and a GPU cannot be told an order."""
    monkeypatch.setattr(slices, "INTERPRETING", False)
    monkeypatch.setattr(slices, "_GAVE_UP", slices._GAVE_UP.value)
    steps = set()
    for seed in range(60):
        turns, arrived = Turns(seed, parts), set()
        monkeypatch.setattr(slices, "tl", turns)
        monkeypatch.setattr(slices, "_POLLS", 3 ** (seed % 4))

        def program(part, arrived=arrived):
            arrived.add(part)
            first, step = slices.meet.fn(part, part, parts, SimpleNamespace(pieces=pieces))
            steps.add(step)
            return [(piece, len(arrived)) for piece in range(first, pieces, step)]

        added = turns.run(program)
        assert len(added) == parts and turns.value == 0
        assert sorted(pair for own in added.values() for pair in own) == [(i, parts) for i in range(pieces)]
    assert steps == {1, parts}


def test_small_tensors_that_come_and_go_between_calls_change_nothing(device):
    k, calls, config = (64, 6, PATHS["split"]) if INTERPRETING else (16384, 120, {"split_k": 8})
    a, b = (integers(*size, device=device, dtype=torch.float16) for size in ((16, k), (k, 256)))
    for _ in range(calls):
        a.random_(-2, 3)
        assert_equal(tiletune.gemm(a, b, config=config), reference.gemm(a, b))
        [torch.full((2,), -0.005, dtype=torch.float16, device=device) for _ in range(32)]


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["split", *GLUON])
@pytest.mark.parametrize("room", [True, False])
def test_graphs_captured_on_one_stream_replay_at_once(device, monkeypatch, path, room):
    a, b, offs = operands([300, 500], 1024, 2048, device)
    wanted, capturing = expected(a, b, offs), torch.cuda.Stream()
    tiletune.grouped_gemm(a, b, offs, config=PATHS[path])
    if not room:
        monkeypatch.setitem(counters._unused, device.index, counters._unused[device.index][:0])
    graphs, wrong = [torch.cuda.CUDAGraph() for _ in range(3)], torch.zeros(4, device=device)
    for i, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=capturing):
            for scale in (1.0, -2.0, 4.0):
                out = tiletune.grouped_gemm(a, b, offs, alpha=scale, config=PATHS[path])
                wrong[i] += (out != scale * wanted).sum()
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for _ in range(50):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(capturing):
            wrong[3] += (tiletune.grouped_gemm(a, b, offs, config=PATHS[path]) != wanted).sum()
    torch.cuda.synchronize()
    assert not wrong.any() and not any(map(torch.any, counters._reserves))


@pytest.mark.gpu
def test_only_a_capture_before_any_call_needs_a_launch_to_clear(device, no_reserve):
    a, b, offs = operands([30, 50], 128, 512, device)
    for kernels in (2, 1):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = tiletune.grouped_gemm(a, b, offs, config=PATHS["split"])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            graph.replay()
            torch.cuda.synchronize()
        assert sum(event.device_type.name == "CUDA" for event in profile.events()) == kernels
        assert_equal(out, expected(a, b, offs))
        tiletune.grouped_gemm(a, b, offs, config=PATHS["split"])


@pytest.mark.gpu
def test_a_reserve_that_captures_drain_is_restocked_by_the_next_call(device, monkeypatch, no_reserve):
    monkeypatch.setattr(counters, "_RESERVED", 1 << 15)
    taken = []
    for _ in range(20):
        counters.zeroed_counters(1, device)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            taken.append(counters.zeroed_counters(4096, device))
            torch.zeros(1, device=device)  # torch warns of an empty graph
    assert all(any(own._base is reserve for reserve in counters._reserves) for own in taken)
    assert len({own.data_ptr() for own in taken}) == 20


@pytest.mark.gpu
def test_the_reserve_stays_out_of_the_pool_of_compiled_graphs(device, no_reserve):
    a, b, offs = operands([30, 50], 128, 512, device)
    compiled = torch.compile(
        lambda a: tiletune.grouped_gemm(a, b, offs, config={"split_k": 4}), mode="reduce-overhead"
    )
    for _ in range(4):
        assert_equal(compiled(a.random_(-5, 6)), expected(a, b, offs))
    address = counters._unused[device.index].data_ptr()
    (segment,) = (s for s in torch.cuda.memory_snapshot() if 0 <= address - s["address"] < s["total_size"])
    assert tuple(segment["segment_pool_id"]) == (0, 0)
    torch._dynamo.reset()
