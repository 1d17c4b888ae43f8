import itertools

import pytest
import torch

import tiletune
from support.experts import EVERY_WAY, WAYS, assert_near_exact, layer_of
from support.unusual import REFUSED
from tiletune.kernels.experts import cache, reference
from tiletune.kernels.experts.layer import Layer

GPT_OSS = {"activation": "clamped_swiglu", "interleaved": True, "bias": True}


def test_the_reference_is_the_sum_that_the_contract_gives():
    (x, gate_up, down, ids, weights), _ = layer_of("cpu", dtype=torch.float64, tokens=2, hidden=5, width=3)
    expected = torch.zeros_like(x)
    for token, choice in itertools.product(range(2), range(3)):
        gate, up = (gate_up[ids[token, choice]] @ x[token]).split(3)
        expected[token] += weights[token, choice] * down[ids[token, choice]] @ (gate * gate.sigmoid() * up)
    torch.testing.assert_close(reference.experts(x, gate_up, down, ids, weights), expected)


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize("gate", [{"bias": True}, GPT_OSS], ids=["apart", "interleaved"])
def test_every_way_takes_both_orders_of_the_gate_in_both_layouts(device, way, layout, gate):
    args, options = layer_of(device, way, layout=layout, **gate)
    args[3][0] = torch.tensor([1, -1, 1])  # an expert twice, and another device's
    assert_near_exact(tiletune.experts(*args, **options, config=WAYS[way]), args, options)


@pytest.mark.parametrize("way", ["tiled", "unfused", "unsorted"])
@pytest.mark.parametrize(
    ("activation", "gated", "dtype"),
    [(None, True, torch.float32), ("gelu", True, torch.float16), ("relu", False, torch.bfloat16)],
)
def test_other_activations_and_dtypes_with_and_without_a_gate(device, way, activation, gated, dtype):
    args, options = layer_of(
        device, way, activation=activation, gated=gated, dtype=dtype, hidden=19, width=11
    )
    assert_near_exact(tiletune.experts(*args, **options, config=WAYS[way]), args, options)


@pytest.mark.parametrize("way", ["tiled", "copied", "unsorted"])
def test_any_strides_will_do(device, way):
    args, options = layer_of(device, way, hidden=16, width=8, bias=True)

    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1] if isinstance(tensor, torch.Tensor) else tensor

    strided = {name: spread(value) for name, value in options.items()}
    assert_near_exact(tiletune.experts(*map(spread, args), **strided, config=WAYS[way]), args, options)


@pytest.mark.parametrize("way", ["tiled", "unsorted"])
@pytest.mark.parametrize("foreign", [-1, 12, 2**32])
def test_another_devices_expert_adds_nothing_whatever_its_weight(device, way, foreign):
    (*operands, ids, weights), options = layer_of(device, way, hidden=16, width=8, bias=True)
    ids[0], weights[0] = foreign, torch.nan
    out = tiletune.experts(*operands, ids, weights, **options, config=WAYS[way])
    assert not out[0].any()
    assert_near_exact(out, (*operands, ids, weights), options)


@pytest.mark.parametrize("empty", ["tokens", "top_k", "hidden", "width"])
def test_any_size_may_be_zero(device, empty):
    args, options = layer_of(device, **{"tokens": 1, empty: 0}, bias=True)
    assert_near_exact(tiletune.experts(*args, **options), args, options)


@pytest.mark.parametrize("way", ["tiled", "split", "unsorted"])
def test_a_second_call_reads_its_own_arguments_and_a_third_repeats_the_first(device, way):
    args, options = layer_of(device, way, hidden=64, width=8)
    others = [tensor.flip(0) for tensor in args]
    first, second, third = (tiletune.experts(*a, **options, config=WAYS[way]) for a in (args, others, args))
    assert_near_exact(second, others, options)
    assert torch.equal(first, third)


@pytest.mark.parametrize("gate", [{}, GPT_OSS, {"gated": False}])
def test_saving_gives_the_sorted_rows_before_the_gate(device, gate):
    args, options = layer_of(device, "unsorted", **gate)
    out, before, routing = cache.run_saving(Layer(*args, **options), None)
    assert_near_exact(out, args, options)
    chosen = args[3].flatten()[routing.slots]
    exact = (args[1][chosen].double() @ args[0][routing.tokens, :, None].double())[..., 0]
    exact += options["gate_up_bias"][chosen] if "gate_up_bias" in options else 0
    torch.testing.assert_close(before.double(), exact, rtol=2**-8, atol=1e-5)


def test_it_compiles_as_one_graph_for_any_number_of_tokens(device):
    def layer(x, ids, weights):
        return tiletune.experts(x, args[1], args[2], ids, weights, **options)

    args, options = layer_of(device, **GPT_OSS)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (7, 4):
        call = [args[i][:count] for i in (0, 3, 4)]
        assert torch.equal(compiled(*call), layer(*call))


def test_its_operator_is_sound(device):
    args, _ = layer_of(device, experts=3, tokens=2)
    tiletune.experts(*args)
    torch.library.opcheck(
        torch.ops.tiletune.experts, (*args, "silu", False, None, None, 1.702, 7.0, True, *[None] * 5)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_a_captured_layer_follows_new_routing(device, way):
    args, options = layer_of(device, way, bias=True)
    tiletune.experts(*args, **options, config=WAYS[way])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tiletune.experts(*args, **options, config=WAYS[way])
    args[3].copy_(11 - args[3])
    graph.replay()
    assert_near_exact(out, args, options)
    assert torch.equal(out, tiletune.experts(*args, **options, config=WAYS[way]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.zeros(7)}, "^x has shape"),
        ({"gate_up": torch.zeros(12, 80, 72)}, "^gate_up has dtype"),
        ({"gate_up": torch.zeros(12, 81, 72).bfloat16()}, "^gate_up has 81 rows"),
        ({"down": torch.zeros(12, 40, 72).bfloat16()}, "^down has shape"),
        ({"ids": torch.zeros(7, 3)}, "^ids has dtype"),
        ({"ids": [[0, 1, 2]]}, "^ids must be a tensor"),
        ({"weights": torch.zeros(7, 2)}, "^weights has shape"),
        ({"gate_up_bias": torch.zeros(12, 40)}, "^gate_up_bias has shape"),
        ({"down_bias": torch.zeros(72)}, "^down_bias has shape"),
        ({"activation": "swish"}, "^activation must be"),
        ({"interleaved": "no"}, "^interleaved must be"),
        ({"limit": -1.0}, "^limit must be above 0"),
        ({"alpha": torch.ones(())}, "^alpha must be a number"),
        ({"gate_up": torch.zeros(12, 40, 72).bfloat16(), "interleaved": True}, "^interleaved needs a gate"),
        ({"config": {"sort": False}}, "sort=false needs .*; one token"),
        ({"config": {"down_block_m": 48}}, "for the down GEMM, block_m must be a power of two"),
        ({"config": {"sort": True, "up_schedule": "rowwise"}}, "up_schedule must be rowwise where"),
        ({"config": {"block_m": 16}}, "knob of experts"),
    ],
)
def test_a_bad_argument_is_named(device, changes, message):
    args, _ = layer_of(device, tokens=7, hidden=72, width=40)
    changes = {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in changes.items()}
    with pytest.raises(tiletune.InputError, match=message):
        tiletune.experts(**dict(zip(Layer._fields, args, strict=False)) | changes)


@pytest.mark.parametrize("place", range(5))
@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_is_not_in_its_memory_is_refused_after_a_plain_one_was_taken(device, place):
    args, _ = layer_of(device, experts=3, tokens=2, hidden=8, width=8)
    tiletune.experts(*args)
    for change in REFUSED.values():
        with pytest.raises(tiletune.InputError, match=f"^{Layer._fields[place]} "):
            tiletune.experts(*args[:place], change(args[place]), *args[place + 1 :])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gather", "layout", "gate"), [(True, "nt", {}), (False, "nt", GPT_OSS), (True, "nn", GPT_OSS)]
)
def test_many_waves_of_paired_tiles(device, gather, layout, gate):
    config = WAYS["specialised"] | {"up_schedule": "paired", "down_schedule": "paired", "gather": gather}
    for tokens, hidden, width in ((12_000, 312, 168), (12_050, 384, 192), (12_100, 520, 136)):
        args, options = layer_of(device, tokens=tokens, hidden=hidden, width=width, layout=layout, **gate)
        args[3][::7, 1] = -1
        assert_near_exact(tiletune.experts(*args, **options, config=config), args, options)
