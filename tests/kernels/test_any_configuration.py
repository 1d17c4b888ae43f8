"""`nearest` lets a winner run on shapes that it never met, so every legal one must be right on them all."""

import contextlib
import itertools
import random

import pytest
import torch

import tiletune
from support.experts import assert_near_exact, layer_of
from support.gemm import assert_equal, integers, of_any_form
from tiletune.autotune.values.mappings import Config
from tiletune.kernels.experts.schema import EXPERTS, GEMM_KNOBS, GEMMS, SWITCHES, knobs_of
from tiletune.kernels.gemm.schedules import SCHEDULES, STACK_SCHEDULES
from tiletune.kernels.gemm.schema import BATCHED, RAGGED_K
from tiletune.kernels.rope.schema import ROPE
from tiletune.kernels.rope.tiles import check_tile

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
SIZES = (1, 2, 3, 7, 8, 17, 31, 40, 65)
GUARD = 3
FOR_PLAIN = [name for name, schedule in SCHEDULES.items() if "plain" in schedule.formats]


def awkward_view(chance, shape):
    """A buffer's shape, and how to take from it a view of `shape` with gaps, steps and its own order."""
    order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.4 else range(len(shape))
    if chance.random() < 0.4:
        start, count = chance.choice([0, 1, 16]), torch.Size(shape).numel()
        return (start + count + GUARD,), lambda buffer: buffer[start : start + count].view(shape)
    cuts = [(chance.choice([0, 0, 1, 8]), chance.choice([1, 1, 2]), shape[dim]) for dim in order]
    slices = tuple(slice(start, start + step * size, step) for start, step, size in cuts)
    back = [list(order).index(dim) for dim in range(len(shape))]
    return [cut.stop + chance.choice([0, GUARD]) for cut in slices], lambda x: x[slices].permute(back)


def elementwise_shape(chance):
    return chance.choice(
        [[chance.randint(1, 20_000)], chance.choices(SIZES, k=2), chance.choices(SIZES[:7], k=3)]
    )


# Each gives its tensors' shapes and dtypes, and its other arguments.
def rope(chance):
    tokens, dim, dtype = (
        chance.choice(SIZES[:6]),
        chance.choice([2, 6, 20, 64, 97, 300]),
        chance.choice(FLOATS),
    )
    tensors = {name: ((tokens, chance.choice(SIZES[:5]), dim), dtype) for name in chance.choice(["q", "qk"])}
    width = chance.choice([dim // 2, chance.randint(1, dim // 2)]) * 2
    style = chance.choice(["half", "interleaved"])
    return tensors, {"rotary_dim": width, "style": style, "offset": chance.randrange(10**6)}


def fill_random(chance):
    out = elementwise_shape(chance), chance.choice([torch.int32, *FLOATS])
    return {"out": out}, {"seed": chance.getrandbits(8), "offset": chance.getrandbits(64)}


def fast_divmod(chance):
    divisor = chance.getrandbits(chance.randint(1, 32)) or 1
    return {"x": (elementwise_shape(chance), torch.int32)}, {"divisor": divisor}


def linear_combination(chance):
    shape, activation = elementwise_shape(chance), chance.choice([None, "relu", "silu", "gelu", "gelu_tanh"])
    tensors = {name: (shape, chance.choice(FLOATS)) for name in ("acc", "source")}
    return tensors, {"alpha": 1.5, "beta": -0.5, "activation": activation, "out_dtype": chance.choice(FLOATS)}


def filled(shape, dtype, device):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=device)
    return torch.randint(-(2**31), 2**31, shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("rope_", rope),
        ("fill_random_", fill_random),
        ("fast_divmod", fast_divmod),
        ("linear_combination", linear_combination),
    ],
)
@pytest.mark.parametrize("seed", range(20))
def test_random_legal_configurations_are_right_on_random_awkward_shapes(device, name, draw, seed):
    chance, function = random.Random(seed), getattr(tiletune, name)
    torch.manual_seed(seed)
    tensors, options = draw(chance)
    ours, theirs, given, twins = [], [], {}, {}
    for argument, (shape, dtype) in tensors.items():
        whole, view = awkward_view(chance, shape)
        ours.append(filled(whole, dtype, device))
        theirs.append(ours[-1].clone())
        given[argument], twins[argument] = view(ours[-1]), view(theirs[-1])
    schema, shape = function.tunable.schema, tiletune.explain(function, **given, **options).shape
    drawn = (
        Config({knob: chance.choice(values) for knob, values in schema.space.items()}) for _ in range(99)
    )
    result = function(**given, **options, config=next(c for c in drawn if schema.allows(c, shape)))
    wanted = function.tunable.reference(**twins, **options)
    if wanted is not None:
        torch.testing.assert_close(result, wanted)
    torch.testing.assert_close(ours, theirs)


def gemm_tensors(chance, dtype, device, m, n, k, *groups):
    """Small integers, so that sums are exact. `out` is a view of the buffer that comes with them."""
    shapes = {"a": (m, k), "b": (*groups, k, n), "bias": (*groups, n), "source": (m, n), "out": (m, n)}
    tensors, aligned = {}, k % 8 == 0 and n % 8 == 0
    for name, shape in shapes.items():
        if aligned:
            transposed = name in ("a", "b") and chance.random() < 0.4
            buffer = tensors[name] = integers(*shape, device=device, dtype=dtype, transposed=transposed)
        else:
            whole, view = awkward_view(chance, shape)
            buffer = integers(*whole, device=device, dtype=dtype)
            tensors[name] = view(buffer)
    return tensors, buffer


def compiles_soon(knobs, shape):
    """A thread's products are unrolled. In f32 each is an instruction, and 65,536 of them take minutes."""
    products = knobs["block_m"] * knobs["block_n"] * knobs["block_k"] // (32 * knobs["num_warps"])
    return products <= (1024 if shape["dtype"] == "f32" else 16384)


def legal_gemm_configs(chance, schema, shape, schedule):
    space = dict(schema.space)
    if schedule:
        space["schedule"] = [schedule]
    if schedule == "rowwise":  # or few draws would be legal
        space |= {"block_m": [1], "block_n": [1, 2, 4, 8], "block_k": [16, 128, 1024], "split_k": [1]}
    if schedule == "paired":
        space |= {"block_m": [128], "block_n": [256], "split_k": [1]}
    for _ in range(10_000):
        config = Config({knob: chance.choice(values) for knob, values in space.items()})
        if schema.allows(config, shape):
            yield config


@pytest.mark.parametrize(
    ("name", "schedule"),
    [*itertools.product(["gemm", "grouped_gemm"], FOR_PLAIN), *[("grouped_gemm_list", None)] * 2],
)
def test_random_legal_gemm_configurations_are_right_on_random_awkward_shapes(device, request, name, schedule):
    chance, function = random.Random(request.node.name), getattr(tiletune, name)
    torch.manual_seed(0)
    for sides in (SIZES, (8, 24, 72, 136)):  # the second kind of rows can be read through TMA
        dtype = chance.choice(FLOATS if schedule in (None, "tiled", "persistent", "rowwise") else FLOATS[:2])
        groups = [chance.randint(1, 4)] if name == "grouped_gemm" else []
        problems, buffers = [], []
        for _ in range(1 if schedule else 3):
            m, n, k = chance.choice(SIZES), chance.choice(sides), chance.choice(sides)
            if schedule == "rowwise":
                m, k = chance.randint(1, max(groups, default=1) + 1), k * 8
            tensors, buffer = gemm_tensors(chance, dtype, device, m, n, k, *groups)
            problems.append(tensors)
            buffers.append(buffer)
        given = (
            dict(problems[0]) if schedule else {key: [one[key] for one in problems] for key in problems[0]}
        )
        operands, out = [given.pop("a"), given.pop("b")], given.pop("out")
        if groups:
            ends = sorted(chance.choices([*range(m), *[m] * m], k=groups[0]))
            operands.append(torch.tensor(ends, dtype=torch.int32, device=device))
        given |= {"alpha": 2.0, "beta": -1.0, "activation": chance.choice([None, "relu"])}

        wanted, before = function.tunable.reference(*operands, **given), [x.clone() for x in buffers]
        shape = tiletune.explain(function, *operands, **given, out=out).shape
        for config in legal_gemm_configs(chance, function.tunable.schema, shape, schedule):
            try:
                assert_equal(function(*operands, **given, out=out, config=config), wanted)
                break
            except tiletune.InputError as error:
                assert "does not fit the device" in str(error)
        else:
            pytest.fail("no configuration ran")
        for one, buffer, old in zip(problems, buffers, before, strict=True):
            view = one["out"]
            old.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(view)
            assert_equal(buffer, old)  # nothing around `out` was written


@pytest.mark.parametrize("schema", [RAGGED_K, BATCHED], ids=lambda schema: schema.name)
@pytest.mark.parametrize("schedule", STACK_SCHEDULES)
@pytest.mark.parametrize("sides", [SIZES, (8, 24, 72, 136)], ids=["odd", "aligned"])
def test_random_legal_configurations_are_right_on_random_awkward_stacks(
    device, request, schema, schedule, sides
):
    chance = random.Random(request.node.name)
    torch.manual_seed(0)
    groups, (m, n, k), dtype = chance.randint(1, 4), chance.choices(sides, k=3), chance.choice(FLOATS[:2])
    lead = (groups,) if schema is BATCHED else ()
    shapes = {"a": (*lead, k, m), "b": (*lead, k, n), "bias": (groups, n), "source": (groups, m, n)}
    given = {"alpha": 2.0, "beta": -1.0}
    for name, shape in (shapes | {"out": shapes["source"]}).items():
        whole, view = awkward_view(chance, shape) if sides is SIZES else (shape, lambda x: x)
        buffer = integers(*whole, device=device, dtype=dtype)
        given[name] = view(buffer).mT if name == "a" else view(buffer)
    if not lead:
        given["offs"] = torch.randint(k + 1, (groups,), dtype=torch.int32, device=device).sort().values
    out, wanted = given.pop("out"), buffer.clone()
    view(wanted).copy_(of_any_form(**given))
    shape = tiletune.explain(tiletune.grouped_gemm, **given, out=out).shape
    for config in legal_gemm_configs(chance, schema, shape, schedule):
        try:
            tiletune.grouped_gemm(**given, out=out, config=config)
            break
        except tiletune.InputError as error:
            assert "does not fit the device" in str(error)
    assert_equal(buffer, wanted)


@pytest.mark.parametrize("width", [2, 64, 66, 128, 130, 1024])
def test_ropes_legal_tiles_are_those_that_it_can_launch(width):
    shape = ROPE.parse({"tokens": 1, "q_heads": 1, "head_dim": width})
    for values in itertools.product(*ROPE.space.values()):
        config = Config(zip(ROPE.space, values, strict=True))
        with contextlib.nullcontext() if ROPE.allows(config, shape) else pytest.raises(tiletune.InputError):
            check_tile(**config, rotary_dim=width)


@pytest.mark.parametrize("seed", range(12))
def test_random_legal_configurations_are_right_on_random_awkward_layers(device, seed):
    chance = random.Random(seed)
    sort, gated = seed % 4 > 0, chance.random() < 0.8
    hidden, width = chance.choices(SIZES[3:] if seed % 2 else (8, 24, 72), k=2)
    args, options = layer_of(
        device,
        **{"tokens": chance.choice(SIZES[:7]) if sort else 1, "experts": chance.randint(1, 4)},
        **{"hidden": hidden, "width": width, "gated": gated, "interleaved": gated and chance.random() < 0.5},
        **{"dtype": chance.choice(FLOATS), "layout": chance.choice(["nt", "nn"]), "bias": True},
    )
    for place in chance.sample(range(5), 2):
        whole, view = awkward_view(chance, args[place].shape)
        args[place] = view(args[place].new_zeros(whole)).copy_(args[place])
    shape = tiletune.explain(tiletune.experts, *args, **options).shape
    for _ in range(20):
        config = {"sort": sort} | {switch: not sort or chance.random() < 0.7 for switch in SWITCHES[1:]}
        for step in GEMMS:
            schedule = chance.choice(["tiled", "persistent"]) if sort else "rowwise"
            while True:
                drawn = {
                    f"{step}_{knob}": chance.choice(EXPERTS.space[f"{step}_{knob}"]) for knob in GEMM_KNOBS
                }
                drawn |= {f"{step}_schedule": schedule, f"{step}_split_k": chance.choice([1, 1, 3])}
                if EXPERTS.allows(config | drawn, shape) and compiles_soon(knobs_of(step, drawn), shape):
                    break
            config |= drawn
        try:
            return assert_near_exact(tiletune.experts(*args, **options, config=config), args, options)
        except tiletune.InputError as error:
            assert "does not fit the device" in str(error)
    pytest.fail("no configuration ran")
