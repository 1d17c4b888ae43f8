import contextlib
import itertools
import random

import pytest
import torch

import tiletune
from support.gemm import assert_equal, integers
from tiletune.kernels.common import overlap
from tiletune.kernels.common.overlap import access, check_all_apart, check_distinct_elements, check_pair_apart

TILE = {"block_m": 16, "block_n": 16, "block_k": 16}


def random_view(chance, buffer, steps):
    typed = buffer.view(chance.choice([torch.float16, torch.float32]))
    shape = [chance.randint(1, 4) for _ in range(chance.randint(0, 3))]
    return typed.as_strided(shape, [chance.choice(steps) for _ in shape], chance.randrange(max(steps) * 3))


def bytes_of(view):
    """With repeats, where elements share memory."""
    places = itertools.product(*map(range, view.shape))
    offsets = (sum(i * step for i, step in zip(place, view.stride(), strict=True)) for place in places)
    return [view.data_ptr() + offset * view.itemsize + i for offset in offsets for i in range(view.itemsize)]


def is_refused(check, *arguments):
    with contextlib.suppress(tiletune.InputError):
        check(*arguments)
        return False
    return True


def test_the_checks_agree_with_sets_of_bytes():
    chance, buffer, verdicts = random.Random(0), torch.empty(4096), set()
    for _ in range(2000):
        steps = chance.choice([range(14), (1, 24, 48), (1, 2, 32), (1, 7, 64)])
        views = [random_view(chance, buffer, steps) for _ in range(chance.randint(2, 6))]
        listed, writes = [bytes_of(view) for view in views], [chance.random() < 0.4 for _ in views]
        sets = [set(places) for places in listed]
        itself, pair = len(sets[0]) < len(listed[0]), bool(sets[0] & sets[1])
        any_two = any(writes[i] and sets[i] & sets[j] for i, j in itertools.permutations(range(len(sets)), 2))
        assert is_refused(check_distinct_elements, "x", views[0]) == itself
        assert is_refused(check_pair_apart, "x", views[0], "y", views[1]) == pair
        assert is_refused(check_all_apart, list(map(access, "uvwxyz", views, writes))) == any_two
        verdicts.add((itself, pair, any_two))
    assert len(verdicts) == 8


ARRANGEMENTS = {
    "rows": lambda x: x.view(4096, -1).split(1),
    "columns": lambda x: x.view(-1, 8192).split(2, dim=1),
    "every nth column": lambda x: [x.view(4, -1)[:, i::4096] for i in range(4096)],
    "tiles": lambda x: [tile for rows in x.view(256, 256).split(4) for tile in rows.split(4, dim=1)],
    "transposed": lambda x: x.view(-1, 8192).mT.split(2),
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
def test_thousands_of_slices_of_one_buffer_need_no_comparison_of_pairs(arrange, monkeypatch):
    views = arrange(torch.empty(65_536 + 3)[3:])
    accesses = [access(f"x[{i}]", view, writes=i % 3 > 0) for i, view in enumerate(views)]
    with pytest.raises(tiletune.InputError, match=r"x\[2000\] overlaps y"):
        check_all_apart([*accesses, access("y", views[2000][-1, -1])])
    monkeypatch.setattr(overlap, "_meet", None)
    check_all_apart(accesses)


def test_thousands_that_cannot_be_sorted_out_are_refused_in_linear_time():
    buffer = torch.empty(50_000)
    nested = [buffer.as_strided([2], [40_000 - 2 * i], i) for i in range(10_000)]
    with pytest.raises(tiletune.InputError, match="too tangled"):
        check_all_apart([access("x", view, writes=True) for view in nested])


def test_out_may_interleave_with_an_input_but_not_overlap_it_on_a_later_call(device):
    wide, b = integers(8, 48, device=device), integers(16, 16, device=device)
    a = wide[:, :16]
    assert_equal(tiletune.gemm(a, b, out=wide[:, 16:32], config=TILE), (a.float() @ b.float()).bfloat16())
    before = wide.clone()
    with pytest.raises(tiletune.InputError, match=r"^out overlaps a "):
        tiletune.gemm(a, b, out=wide[:, 8:24], config=TILE)
    assert_equal(wide, before)


@pytest.mark.parametrize("name", ["a", "b", "offs", "bias", "source", "alpha", "beta"])
def test_out_overlaps_no_input_of_a_grouped_gemm(device, name):
    buffer = torch.zeros(5, 8, device=device)
    inside = {"a": buffer[:4, :4], "b": buffer[None, :4, 3:7], "offs": buffer.view(torch.int32)[2, 3:4]}
    inside |= {
        "bias": buffer[1:2, 2:6],
        "source": buffer[1:, :4].mT,
        "alpha": buffer[4, 3],
        "beta": buffer[1, :1],
    }
    apart = {key: view.clone() for key, view in inside.items()}
    with pytest.raises(tiletune.InputError, match=f"^out overlaps {name} "):
        tiletune.grouped_gemm(**apart | {name: inside[name]}, out=buffer[1:, :4])


def test_out_may_be_another_view_of_source_or_overlap_one_that_is_not_read(device):
    a, b, y = (integers(rows, 16, device=device, dtype=torch.float32) for rows in (4, 16, 5))
    wanted = a @ b + y[:4]
    assert_equal(tiletune.gemm(a, b, source=y[:4], beta=1.0, out=y[:4]), wanted)
    assert_equal(tiletune.grouped_gemm_list([a], [b], source=[y[:4]], beta=1, out=[y[:4]]), [wanted + a @ b])
    assert_equal(tiletune.gemm(a, b, source=y[1:], out=y[:4]), a @ b)


@pytest.mark.parametrize("name", ["a_list", "b_list", "bias", "source", "out"])
def test_an_out_overlaps_nothing_of_another_problem(device, name):
    def lists():
        square = {
            key: list(torch.ones(2, 4, 4, device=device)) for key in ("a_list", "b_list", "source", "out")
        }
        return square | {"bias": list(torch.ones(2, 4, device=device))}

    tiletune.grouped_gemm_list(**lists(), beta=1.0)
    given = lists()
    given[name][0] = given["out"][1][2] if name == "bias" else given["out"][1]
    with pytest.raises(tiletune.InputError, match=rf"^out\[.\] overlaps {name}\[.\] "):
        tiletune.grouped_gemm_list(**given, beta=1.0)


def test_a_list_writes_column_slices_beside_the_input_that_its_problems_share(device):
    wide, b = (integers(*size, device=device, dtype=torch.float32) for size in ((4, 32), (8, 24)))
    a, *outs = wide.split(8, dim=1)
    tiletune.grouped_gemm_list([a] * 3, list(b.split(8, dim=1)), out=outs)
    assert_equal(wide[:, 8:], a @ b)


@pytest.mark.parametrize(
    ("message", "others"),
    [
        ("k overlaps q", lambda qkv: {"k": qkv[:, 1:3]}),
        ("k overlaps q", lambda qkv: {"k": qkv.view(8, 2, 8)[1:5]}),
        ("q overlaps positions", lambda qkv: {"positions": qkv.view(torch.int32)[:, 1, 3]}),
        ("k overlaps cos_sin", lambda qkv: {"k": qkv[:, 2:3], "cos_sin": qkv[:, 2]}),
    ],
)
def test_rope_turns_nothing_twice_and_nothing_that_it_reads(device, message, others):
    qkv = torch.ones(4, 4, 8, device=device)
    tiletune.rope_(qkv[:, :2], qkv[:, 2:], offset=1)
    before = qkv.clone()
    with pytest.raises(tiletune.InputError, match=f"^{message} "):
        tiletune.rope_(qkv[:, :2], **others(qkv))
    assert_equal(qkv, before)


@pytest.mark.parametrize("strides", [(0, 1), (3, 1), (4, 2)])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: tiletune.gemm(x.clone(), x.clone(), out=x),
        lambda x: tiletune.grouped_gemm_list([x.clone()], [x.clone()], out=[x]),
        lambda x: tiletune.fill_random_(x, seed=0),
        lambda x: tiletune.rope_(x[None]),
    ],
)
def test_an_output_may_not_overlap_itself(device, write, strides):
    with pytest.raises(tiletune.InputError, match="some of its elements share memory"):
        write(torch.ones(32, device=device).as_strided((4, 4), strides))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, at: tiletune.gemm(x[:, :16], x[:, 32:], out=x[:, at : at + 16], config=TILE),
        lambda x, at: tiletune.grouped_gemm_list(
            [x[:, 32:]] * 2, [x[:, 32:]] * 2, out=[x[:, :16], x[:, at : at + 16]], config=TILE
        ),
        lambda x, at: tiletune.rope_(x[:, None, :16], x[:, None, at : at + 16], offset=1),
    ],
    ids=["gemm", "list", "rope"],
)
def test_a_compiled_call_tells_interleaving_from_overlap(device, step):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=False)
    ours = integers(16, 48, device=device, dtype=torch.float32)
    theirs = ours.clone()
    compiled(ours, 16)
    step(theirs, 16)
    assert_equal(ours, theirs)
    before = ours.clone()
    try:
        compiled(ours, 8)
    except tiletune.InputError as error:
        assert "overlaps" in str(error)
    else:  # the compiler had the kernel write to a copy
        assert_equal(ours[:, 8:24], before[:, :16] @ before[:, 32:])
