import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import tiletune
from support.gemm import assert_equal, of_any_form
from support.gradients import assert_gradients_match, recorded_gemms, result_and_gradients, some_gradient
from tiletune.kernels.gemm.autograd import differentiable_gemm

# Of a, b, the bias and the result. Four groups cut 20 places of 24.
SHAPES = {
    "dense": ((24, 40), (40, 16), (16,), (24, 16)),
    "cuts_m": ((24, 40), (4, 40, 16), (4, 16), (24, 16)),
    "cuts_k": ((40, 24), (24, 16), (4, 16), (4, 40, 16)),
    "cuts_n": ((4, 16, 40), (40, 24), (4, 16), (16, 24)),
    "batched": ((4, 24, 40), (4, 40, 16), (4, 16), (4, 24, 16)),
}


def tensors_of(form, device, dtype=torch.float32, names=("a", "b"), transposed=""):
    torch.manual_seed(0)
    factor = (1,) if form == "dense" else (4,)
    shapes = dict(
        zip(("a", "b", "bias", "source", "alpha", "beta"), (*SHAPES[form], factor, factor), strict=True)
    )
    made = {name: torch.randn(shapes[name], device=device).to(dtype) for name in names}
    made["b"] /= 4
    made |= {name: made[name].mT.contiguous().mT for name in transposed}
    if form.startswith("cuts"):
        made["offs"] = torch.tensor([0, 7, 7, 20], dtype=torch.int32, device=device)
    return made


def function_of(form):
    return tiletune.gemm if form == "dense" else tiletune.grouped_gemm


EVERYTHING = ("a", "b", "bias", "source", "alpha", "beta")


@pytest.mark.parametrize("form", SHAPES)
@pytest.mark.parametrize("activation", [None, "silu"])
def test_every_floating_input_of_every_form(device, form, activation):
    ours, twin = (functools.partial(f, activation=activation) for f in (function_of(form), of_any_form))
    assert_gradients_match(ours, twin, tensors_of(form, device, names=EVERYTHING))


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_activation_gives_the_result_that_it_gives_with_no_gradient(device, activation, dtype):
    tensors = tensors_of("cuts_m", device, dtype, ("a", "b", "bias", "source"))
    options = {"activation": activation, "alpha": 1.5, "beta": -0.5}
    ours = functools.partial(tiletune.grouped_gemm, config={"block_k": 32, "split_k": 1}, **options)
    got = assert_gradients_match(ours, functools.partial(of_any_form, **options), tensors)
    assert_equal(got["result"], ours(**tensors))


@pytest.mark.parametrize("form", ["dense", "cuts_m", "cuts_k", "batched"])
@pytest.mark.parametrize("transposed", ["a", "b"])
def test_the_gradient_of_a_stack_or_a_weight_is_laid_out_like_it(device, form, transposed):
    tensors = tensors_of(form, device, torch.float16, transposed=transposed)
    got = assert_gradients_match(function_of(form), of_any_form, tensors)
    for name in "ab":
        if tensors[name].ndim == 3 or form == "dense":
            assert got[name].stride() == tensors[name].stride()


def test_one_factor_for_all_groups_and_a_wider_result(device):
    tensors = tensors_of("cuts_m", device, torch.bfloat16, ("a", "b", "source"))
    tensors |= {"alpha": torch.tensor(0.5, device=device), "beta": torch.zeros(1, 1, device=device)}
    assert_gradients_match(
        functools.partial(tiletune.grouped_gemm, out_dtype=torch.float32), of_any_form, tensors
    )


def test_rows_of_no_group_give_and_get_no_gradient(device):
    tensors = tensors_of("cuts_m", device, names=EVERYTHING)
    wanted = result_and_gradients(tiletune.grouped_gemm, tensors, EVERYTHING, torch.ones_like)
    tensors["a"][20:] = tensors["source"][20:] = torch.nan
    gradient = torch.ones(24, 16, device=device)
    gradient[20:] = torch.nan
    assert_equal(result_and_gradients(tiletune.grouped_gemm, tensors, EVERYTHING, lambda _: gradient), wanted)


@pytest.mark.parametrize(("asked", "kept", "made"), [("a", "b", (24, 40)), ("b", "a", (4, 40, 16))])
def test_only_what_is_asked_for_is_saved_and_computed(device, asked, kept, made):
    tensors, saved = tensors_of("cuts_m", device, names=("a", "b", "bias")), []
    tensors[asked].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        result = tiletune.grouped_gemm(**tensors)
    with recorded_gemms() as shapes:
        result.sum().backward()
    assert (saved, shapes) == ([tensors[kept].shape, (4,)], [made])


def test_a_second_derivative_is_right_or_refused(device):
    def penalty(function, **tensors):
        (gradient,) = torch.autograd.grad(function(**tensors).square().sum(), tensors["b"], create_graph=True)
        return gradient

    tensors = tensors_of("cuts_m", device, names=("a", "b", "bias"))
    assert_gradients_match(
        *(functools.partial(penalty, f) for f in (tiletune.grouped_gemm, of_any_form)), tensors
    )
    with pytest.raises(tiletune.InputError, match="no second derivative"):
        penalty(
            functools.partial(tiletune.grouped_gemm, activation="gelu"),
            **tensors | {"b": tensors["b"].requires_grad_()},
        )


def test_an_input_that_was_overwritten_since_fails_the_backward_pass(device):
    a, b = tensors_of("dense", device).values()
    result = tiletune.gemm(a, b.requires_grad_())
    a += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_what_is_forward_only_raises_even_after_the_same_call_under_no_grad(device):
    a, b = tensors_of("dense", device).values()
    out = torch.empty(24, 16, device=device)
    b.requires_grad_()
    for call in (
        lambda: tiletune.gemm(a, b, out=out),
        lambda: tiletune.grouped_gemm_list([a], [b]),
        lambda: tiletune.linear_combination(b),
    ):
        with torch.no_grad():
            call()
        with pytest.raises(tiletune.InputError, match="requires a gradient"):
            call()


@pytest.mark.parametrize("form", ["dense", "cuts_m"])
def test_autocast_is_followed_as_by_torchs_matmul(device, form):
    tensors, function = tensors_of(form, device, names=("a", "b", "bias")), function_of(form)
    assert function(**tensors).dtype == torch.float32

    def by_hand(a, b, **others):
        return function(a.bfloat16(), b.bfloat16(), **others)

    asked = ["a", "b", "bias"]
    wanted = result_and_gradients(by_hand, tensors, asked, some_gradient)
    with torch.autocast(device.type, torch.bfloat16):
        assert_equal(function(**tensors), wanted["result"])
        assert_equal(result_and_gradients(function, tensors, asked, some_gradient), wanted)
        assert tiletune.explain(function, **tensors).shape["dtype"] == "bf16"
        assert function(**tensors, out=torch.empty(24, 16, device=device)).dtype == torch.float32


def two_layers(a, b, bias, offs):
    hidden = tiletune.grouped_gemm(a, b, offs, bias=bias, activation="gelu")
    return tiletune.gemm(hidden, b[0].mT, source=a, beta=1.0)


def keep_gemms():
    def policy(context, operator, *args, **kwargs):
        is_gemm = operator is torch.ops.tiletune.differentiable_gemm.default
        return CheckpointPolicy.MUST_SAVE if is_gemm else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": keep_gemms}],
)
def test_activation_checkpointing_changes_no_bit(device, options):
    tensors = tensors_of("cuts_m", device, names=("a", "b", "bias"))
    wanted = result_and_gradients(two_layers, tensors, ["a", "b", "bias"], torch.ones_like)
    leaves = {name: tensors[name].requires_grad_() for name in ("a", "b", "bias")}
    result = checkpoint(two_layers, *tensors.values(), **options)
    result.sum().backward()
    assert_equal({"result": result.detach()} | {name: leaf.grad for name, leaf in leaves.items()}, wanted)


@pytest.mark.parametrize(
    "form", ["cuts_n", *(pytest.param(f, marks=pytest.mark.gpu) for f in ("cuts_m", "cuts_k"))]
)
def test_both_passes_compile_as_one_graph_under_autocast(device, form):
    torch.compiler.reset()
    layer = functools.partial(tiletune.grouped_gemm, activation="silu")
    backend = "inductor" if device.type == "cuda" and form == "cuts_m" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    tensors, found = tensors_of(form, device, names=EVERYTHING), []
    for function in (compiled, layer):
        under_autocast = torch.autocast(device.type, torch.bfloat16)(function)
        found.append(result_and_gradients(under_autocast, tensors, EVERYTHING, some_gradient))
    assert found[0]["result"].dtype == torch.bfloat16
    torch.testing.assert_close(*found)


def test_the_operator_passes_opcheck(device):
    a, b, bias, offs = tensors_of("cuts_m", device, names=("a", "b", "bias")).values()
    arguments = (
        a.requires_grad_(),
        b.requires_grad_(),
        offs,
        bias,
        None,
        None,
        None,
        1.0,
        0.0,
        "silu",
        *[None] * 5,
        a.dtype,
    )
    assert set(torch.library.opcheck(differentiable_gemm, arguments).values()) == {"SUCCESS"}
