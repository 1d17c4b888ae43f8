import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tiletune
from support.experts import LAYER_ROUNDINGS, layer_of
from support.gemm import assert_equal
from support.gradients import assert_gradients_match, recorded_gemms, result_and_gradients, some_gradient
from tiletune.kernels.experts import reference

NAMES = ("x", "gate_up", "down", "ids", "weights")
FLOATING = ("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias")
KINDS = {
    "silu": {},
    "gpt-oss": {"activation": "clamped_swiglu", "interleaved": True, "bias": True, "layout": "nn"},
    "gelu-interleaved": {"activation": "gelu", "interleaved": True},
    "no-gate": {"activation": "gelu_tanh", "gated": False, "bias": True},
}


def tensors_and_options(device, **changes):
    """Expert 1 gets no token. Two choices are other devices', and one token names an expert twice."""
    args, options = layer_of(device, **{"experts": 4, "dtype": torch.float32} | changes)
    tensors = dict(zip(NAMES, args, strict=True))
    tensors |= {name: options.pop(name) for name in FLOATING if name in options}
    ids = tensors["ids"]
    ids[ids == 1] = 0
    ids[:3, 0], ids[2:3, 1] = ids.new_tensor([-1, len(args[2]), 3])[: len(ids)], 3
    return tensors, options


def check(tensors, options, asked=None):
    ours, twin = (functools.partial(f, **options) for f in (tiletune.experts, reference.experts))
    return assert_gradients_match(ours, twin, tensors, asked, LAYER_ROUNDINGS)


@pytest.mark.parametrize("kind", KINDS)
def test_every_floating_input_with_an_idle_expert_and_other_devices_ids(device, kind):
    tensors, options = tensors_and_options(device, **KINDS[kind])
    got = check(tensors, options)
    assert not got["weights"][:2, 0].any() and not got["gate_up"][1].any() and not got["down"][1].any()
    assert [got[name].stride() for name in ("gate_up", "down")] == [
        tensors[n].stride() for n in ("gate_up", "down")
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_a_gate_wider_than_a_block(device, dtype):
    check(*tensors_and_options(device, dtype=dtype, hidden=24, width=264, bias=True))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["nt", "nn"])
def test_a_layer_large_enough_for_the_specialised_kernels_repeats_in_a_graph(device, layout):
    sizes = {"tokens": 3000, "experts": 12, "hidden": 712, "width": 584}
    tensors, options = tensors_and_options(device, dtype=torch.bfloat16, layout=layout, bias=True, **sizes)
    check(tensors, options)
    step = functools.partial(result_and_gradients, tiletune.experts, tensors, FLOATING, torch.ones_like)
    wanted = step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step()
    graph.replay()
    assert_equal(got, wanted)


def test_the_weight_of_another_devices_choice_is_never_read(device):
    tensors, _ = tensors_and_options(device, bias=True)
    wanted = result_and_gradients(tiletune.experts, tensors, FLOATING, some_gradient)
    tensors["weights"][:2, 0] = torch.nan
    assert_equal(result_and_gradients(tiletune.experts, tensors, FLOATING, some_gradient), wanted)


@pytest.mark.parametrize(
    ("asked", "gemms"),
    [
        ("x", [(21, 40), (21, 72)]),
        ("gate_up", [(21, 40), (4, 80, 72)]),
        ("down", [(4, 72, 40)]),
        ("weights", [(21, 40)]),
    ],
)
def test_only_what_is_asked_for_is_computed(device, asked, gemms):
    tensors, options = tensors_and_options(device)
    with recorded_gemms() as shapes:
        check(tensors, options, [asked])
    assert shapes[2:] == gemms


def test_nothing_of_a_hidden_row_for_each_choice_is_saved_and_a_retained_graph_runs_twice(device):
    (tensors, _), saved = tensors_and_options(device), []
    leaves = [tensors[name].requires_grad_() for name in FLOATING[:4]]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = tiletune.experts(**tensors).sum()
    new = [t.shape for t in saved if t.is_floating_point() and not any(t is leaf for leaf in leaves)]
    assert new == [(21, 80)]
    assert_equal(torch.autograd.grad(loss, leaves, retain_graph=True), torch.autograd.grad(loss, leaves))


def test_no_tokens_give_gradients_of_zero(device):
    tensors, _ = tensors_and_options(device, bias=True)
    tensors |= {name: tensors[name][:0] for name in ("x", "ids", "weights")}
    got = result_and_gradients(tiletune.experts, tensors, FLOATING, torch.ones_like)
    assert all(got[name].shape == tensors[name].shape and not got[name].any() for name in FLOATING)


@pytest.mark.parametrize(
    ("config", "message"), [("sort", "mapping of knobs"), ({"sort": "not now"}, "not now")]
)
def test_a_bad_config_is_named_as_with_no_gradient(device, config, message):
    tensors, _ = tensors_and_options(device)
    tensors["x"].requires_grad_()
    with pytest.raises(tiletune.InputError, match=message):
        tiletune.experts(**tensors, config=config)


def test_a_second_derivative_is_refused(device):
    tensors, _ = tensors_and_options(device)
    x = tensors["x"].requires_grad_()
    with pytest.raises(tiletune.InputError, match="no second derivative"):
        torch.autograd.grad(tiletune.experts(**tensors).sum(), x, create_graph=True)


@pytest.mark.parametrize("how", ["checkpointed", "compiled"])
def test_under_autocast_checkpointing_and_compiling_change_no_gradient(device, how):
    def by_hand(x, gate_up, down, **others):
        return tiletune.experts(x.bfloat16(), gate_up.bfloat16(), down.bfloat16(), **others)

    if how == "compiled":
        backend = "inductor" if device.type == "cuda" else "aot_eager"
        layer = torch.compile(tiletune.experts, fullgraph=True, dynamic=True, backend=backend)
    else:
        layer = functools.partial(checkpoint, tiletune.experts, use_reentrant=False)
    tensors, _ = tensors_and_options(device, bias=True)
    got = result_and_gradients(
        torch.autocast(device.type, torch.bfloat16)(layer), tensors, FLOATING, some_gradient
    )
    wanted = result_and_gradients(by_hand, tensors, FLOATING, some_gradient)
    assert_equal(got, wanted)
