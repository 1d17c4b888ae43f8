"""Any tensor, in any argument of any kernel, gives the right result or is refused by name."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore  # which also registers the back end
from torch.utils.flop_counter import FlopCounterMode

import tiletune
from support.gemm import assert_equal
from support.unusual import REFUSED, Tagged, negated
from tiletune.kernels.epilogue.gradient import activation_gradient

TILE = {"block_m": 16, "block_n": 16, "block_k": 16}


def grouped_gemm(**arguments):
    return [tiletune.grouped_gemm(**arguments, config=TILE)]


def gemm(**arguments):
    return [tiletune.gemm(**arguments, config=TILE)]


def grouped_gemm_list(first, a_list, b_list, alpha, out):
    """All but `first` belong to the second problem."""
    outs = [torch.empty_like(first), out]
    return tiletune.grouped_gemm_list(
        [first, a_list], [first, b_list], alpha=[1.0, alpha], out=outs, config=TILE
    )


def linear_combination(**arguments):
    return [tiletune.linear_combination(**arguments)]


def fast_divmod(x):
    return list(tiletune.fast_divmod(x, 3))


def fill_random(out):
    return [tiletune.fill_random_(out, seed=1)]


def rope(**arguments):
    return list(tiletune.rope_(**arguments))


SHAPES = {
    grouped_gemm: {"a": (4, 8), "b": (2, 8, 6), "offs": (2,), "bias": (2, 6), "source": (4, 6)}
    | {"alpha": (2,), "beta": (1,), "out": (4, 6)},
    gemm: {"a": (4, 8), "b": (8, 6)},
    grouped_gemm_list: {"first": (2, 2), "a_list": (4, 8), "b_list": (8, 6), "alpha": (1,), "out": (4, 6)},
    linear_combination: {"acc": (4, 6), "source": (4, 6), "alpha": (1,), "beta": (1,)},
    fast_divmod: {"x": (4, 6)},
    fill_random: {"out": (4, 6)},
    rope: {"q": (2, 3, 8), "k": (2, 1, 8), "positions": (2,), "cos_sin": (5, 8)},
}
PLACES = [(call, name) for call, shapes in SHAPES.items() for name in shapes if name != "first"]
every_argument = pytest.mark.parametrize(("call", "name"), PLACES)
# An input and an output of each operator, since compiling is slow.
some_arguments = pytest.mark.parametrize(
    ("call", "name"), [place for place in PLACES if place[1] in ("b_list", "source", "x", "k", "out")]
)


def arguments(call, device):
    torch.manual_seed(0)
    made = {name: torch.randint(1, 5, shape, device=device) for name, shape in SHAPES[call].items()}
    whole = ("offs", "positions", "x")
    return {name: x.sort().values.int() if name in whole else x.float() for name, x in made.items()}


def with_one_changed(call, name, change, device):
    given = arguments(call, device)
    return given | {name: change(given[name])}


def refusal(name):
    return pytest.raises(tiletune.InputError, match=rf"^{name}(\[1\])? ")


def compiled(call, device):
    torch.compiler.reset()
    return torch.compile(call, backend="inductor" if device.type == "cuda" else "aot_eager")


@pytest.fixture(scope="module")
def mesh(device):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield DeviceMesh(device.type, [0])
    dist.destroy_process_group()


@every_argument
@pytest.mark.parametrize(
    "wrap", [AsyncCollectiveTensor, lambda x: x.as_subclass(Tagged)], ids=["async", "tagged"]
)
def test_a_subclass_that_holds_plain_values_is_read_and_written(device, call, name, wrap):
    wanted = call(**arguments(call, device))
    assert_equal([x.clone() for x in call(**with_one_changed(call, name, wrap, device))], wanted)


@every_argument
def test_the_result_of_a_collective_is_waited_for(device, mesh, call, name):
    given = with_one_changed(call, name, lambda x: all_reduce(x, "sum", mesh), device)
    with pytest.MonkeyPatch.context() as patch:
        waits, wait = [], AsyncCollectiveTensor.trigger_wait
        patch.setattr(AsyncCollectiveTensor, "trigger_wait", lambda self: waits.append(self) or wait(self))
        call(**given)
    assert waits


@every_argument
@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
@pytest.mark.filterwarnings("ignore")
def test_any_other_is_refused_by_name_even_after_a_plain_call_of_its_size(device, mesh, call, name, mode):
    call(**arguments(call, device))
    for change in (*REFUSED.values(), lambda x: DTensor.from_local(x, mesh)):
        given, untouched = with_one_changed(call, name, change, device), arguments(call, device)
        with mode(), refusal(name):
            call(**given)
        del given[name], untouched[name]
        assert_equal(given, untouched)


@every_argument
def test_a_meta_tensor_is_not_mixed_with_real_ones(device, call, name):
    given = with_one_changed(call, name, lambda x: x.to("meta"), device)
    with pytest.raises(tiletune.InputError, match=r"meta|device"):
        call(**given)
    if len(given) > 1:  # an operator would take itself for a trace, and do nothing
        with FlopCounterMode(display=False), pytest.raises(tiletune.InputError, match=r"meta|device"):
            call(**given)


@every_argument
def test_vmap_is_refused(device, call, name):
    given = arguments(call, device)
    call(**given)
    with pytest.raises(tiletune.InputError, match=r"under torch\.vmap"):
        torch.vmap(lambda x: call(**given | {name: x}))(torch.stack([given[name]] * 2))


@pytest.mark.parametrize("call", SHAPES)
def test_functionalize_is_refused_since_it_would_wrap_a_new_output(device, call):
    given = arguments(call, device)
    with pytest.raises(tiletune.InputError, match=r"torch\.func transform"):
        torch.func.functionalize(lambda: call(**given))()


@some_arguments
@pytest.mark.filterwarnings("ignore")
def test_the_same_holds_under_torch_compile(device, mesh, call, name):
    wanted = call(**arguments(call, device))
    results = compiled(call, device)(**with_one_changed(call, name, AsyncCollectiveTensor, device))
    assert_equal([x.clone() for x in results], wanted)
    given = with_one_changed(call, name, negated, device)
    with pytest.raises(Exception, match=rf"InputError\('{name.removesuffix('_list')} is lazily negated"):
        compiled(call, device)(**given)
    with refusal(name):
        compiled(call, device)(**with_one_changed(call, name, lambda x: DTensor.from_local(x, mesh), device))


@pytest.mark.filterwarnings("ignore")
def test_vmap_is_refused_under_torch_compile(device):
    a, b = arguments(gemm, device).values()
    with pytest.raises(tiletune.InputError, match=r"under torch\.vmap"):
        compiled(torch.vmap(lambda b: gemm(a=a, b=b)), device)(torch.stack([b, b]))


def test_a_negated_tensor_inside_a_wrapper_is_refused_too(device):
    with refusal("k"):
        rope(**with_one_changed(rope, "k", lambda x: AsyncCollectiveTensor(negated(x)), device))


def results_with_gradients(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    b, ids = torch.randn(8, 8, device=device), torch.zeros(4, 1, dtype=torch.int32, device=device)
    yield x, tiletune.gemm(x, b)
    yield x, tiletune.gemm(x, b, activation="silu")
    yield x, tiletune.experts(x, b[None], b[None], ids, b[:4, :1])
    yield x, tiletune.rope_(x[:, None].clone(), b[:4, None].clone())[0]


def test_a_negated_gradient_is_read_with_its_sign_and_a_batch_of_them_is_refused(device):
    """Autograd makes both, so a user could not resolve the first."""
    for x, result in results_with_gradients(device):
        gradient, of_x = (
            torch.randn_like(result),
            functools.partial(torch.autograd.grad, result, x, retain_graph=True),
        )
        assert_equal(of_x(negated(gradient)), of_x(gradient))
        with pytest.raises(tiletune.InputError, match="batch of gradients"):
            of_x(torch.stack([gradient] * 2), is_grads_batched=True)


@pytest.mark.filterwarnings("ignore")
def test_no_compiler_gets_to_drop_the_sign_of_an_activations_gradient(device):
    x = torch.randn(8, device=device)
    assert_equal(activation_gradient(negated(x), negated(x), "silu"), activation_gradient(x, x, "silu"))
    with pytest.raises(Exception, match="gradient is lazily negated"):
        torch.compile(lambda gradient: activation_gradient(gradient, x, "silu"), fullgraph=True)(negated(x))


def test_the_real_part_of_a_conjugate_is_an_ordinary_view(device):
    a, b = arguments(gemm, device).values()
    assert_equal(gemm(a=torch.complex(a, a).conj().real, b=b), [a @ b])


def test_explain_takes_the_result_of_a_collective(device):
    a, b = arguments(gemm, device).values()
    assert tiletune.explain(tiletune.gemm, a, AsyncCollectiveTensor(b)) == tiletune.explain(
        tiletune.gemm, a, b
    )
