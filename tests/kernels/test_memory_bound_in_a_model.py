"""What a model needs of `rope_`, `fill_random_`, `fast_divmod` and `linear_combination`, each alike."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tiletune
from support.layouts import random_floats

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


# Each takes an f32 tensor [tokens, 6, 16], may write to it, and returns tensors.
def rope(x, config=None):
    positions = x[:, 5, 0].abs().mul(100).long()
    options = {"base": 150_000, "scaling": YARN, "style": "half"}
    tiletune.rope_(x[:, :3], x[:, 3:5], positions=positions, config=config, **options)
    return (x,)


def fill_random(x, config=None):
    tiletune.fill_random_(x[:, 1:], key=0xC8E4FD154CE32F6D, offset=2**63 + 1, low=-1, high=3.5, config=config)
    return (x,)


def fast_divmod(x, config=None):
    return tiletune.fast_divmod(x.view(torch.int32).transpose(0, 1), 2**31 + 1, config=config)


def linear_combination(x, config=None):
    options = {"alpha": x[0, 0, 0], "beta": 0.5, "activation": "gelu", "out_dtype": torch.float16}
    return (tiletune.linear_combination(x[:, :3], x[:, 3:], config=config, **options),)


every_call = pytest.mark.parametrize("call", [rope, fill_random, fast_divmod, linear_combination])
float_calls = pytest.mark.parametrize("call", [rope, fill_random, linear_combination])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def backend(device):
    return "inductor" if device.type == "cuda" else "aot_eager"


def activations(device, tokens=5, seed=0):
    return random_floats((tokens, 6, 16), device, seed=seed)


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@every_call
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_call_compiles_whole_for_any_count_of_tokens(device, backend, call, dynamic):
    compiled = torch.compile(call, fullgraph=True, backend=backend, dynamic=dynamic)
    for tokens in (5, 7, 9):
        x, y = activations(device, tokens), activations(device, tokens)
        assert_same((*compiled(x, {"num_warps": 2}), x), (*call(y, {"num_warps": 2}), y))


def test_changing_offsets_seeds_and_divisors_do_not_exhaust_the_compiler(device, backend):
    def step(x, noise, number):
        tiletune.rope_(x, offset=number)
        tiletune.fill_random_(noise, seed=number, offset=number)
        return x, *tiletune.fast_divmod(noise, number)

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    noise = torch.empty(9, dtype=torch.int32, device=device)
    for number in range(2, 14):
        assert_same(compiled(activations(device), noise, number), step(activations(device), noise, number))


@every_call
def test_a_trace_of_real_tensors_holds_the_kernel(device, call):
    traced = make_fx(lambda x: call(x))(activations(device))
    assert_same(traced(activations(device, seed=1)), call(activations(device, seed=1)))


if hasattr(torch.jit, "trace"):  # torch 2.16 has dropped it

    @every_call
    @pytest.mark.filterwarnings("ignore")
    def test_torchscripts_tracer_is_refused(device, call):
        with pytest.raises(tiletune.InputError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(call, activations(device))


@every_call
def test_the_operator_passes_opcheck(device, call):
    calls = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", "") == "tiletune":
                calls.append((target, args, kwargs))
            return super().call_function(target, args, kwargs)

    Recorder(make_fx(lambda x: call(x), tracing_mode="fake")(activations(device))).run(activations(device))
    ((operator, args, kwargs),) = calls
    assert operator._schema.is_mutable == (call in (rope, fill_random))
    # opcheck copies each argument by itself, which is sound only for those that share no memory.
    args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args]
    assert set(torch.library.opcheck(operator, tuple(args), kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize("call", [fill_random, linear_combination])
def test_a_gradient_is_refused_and_never_dropped(device, backend, call):
    weight = activations(device).requires_grad_()
    with pytest.raises(tiletune.InputError, match="requires a gradient"):
        call(weight * 2)
    with pytest.raises(tiletune.InputError, match="requires a gradient"):
        torch.compile(call, backend=backend)(weight * 2)
    torch.compiler.reset()
    with pytest.raises(Exception, match="requires a gradient"):
        torch.compile(call, fullgraph=True, backend=backend)(weight * 2)


@float_calls
@pytest.mark.filterwarnings("ignore")
def test_a_tangent_is_refused_too(device, call):
    with pytest.raises(tiletune.InputError, match="has a tangent"):
        torch.func.jvp(call, (activations(device),), (activations(device),))


@float_calls
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_welcome_while_gradients_are_off(device, call, mode):
    weight = torch.nn.Parameter(activations(device))
    with mode():
        assert_same(call(weight), call(activations(device)))


@pytest.mark.parametrize("call", [rope, fill_random])
def test_a_backward_pass_notices_that_its_saved_tensor_was_overwritten(device, call):
    x, weight = activations(device), activations(device).requires_grad_()
    loss = (x * weight).sum()
    call(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_call
@pytest.mark.parametrize("config", [{"num_warps": 3}, {"num_warps": "many"}, {"block_k": 64}])
def test_a_bad_knob_is_named_and_nothing_is_written(device, call, config):
    x = activations(device)
    with pytest.raises(tiletune.InputError, match=next(iter(config))):
        call(x, config)
    assert torch.equal(x, activations(device))


@pytest.mark.gpu
@every_call
def test_a_graph_replays_with_new_contents_even_if_it_captured_the_first_call(device, call):
    x, graph, config = (
        activations(device),
        torch.cuda.CUDAGraph(),
        {"num_warps": 16},
    )  # a kernel not yet loaded
    with torch.cuda.graph(graph):
        results = call(x, config)
    for seed in (1, 2):
        x.copy_(activations(device, seed=seed))
        graph.replay()
        assert_same(results, call(activations(device, seed=seed), config))


@pytest.mark.gpu
@every_call
def test_the_host_never_waits_for_the_device(device, call):
    x, y = activations(device), activations(device)
    expected = call(y)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(results, expected)


@pytest.mark.gpu
@every_call
def test_threads_on_their_own_streams_get_their_own_results(device, call):
    def work(seed):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            x = torch.zeros(300, 6, 16, device=device)
            contents = activations(device, 300, seed)
            # A kernel on another stream would overtake this wait, and see zeros.
            torch.cuda._sleep(20_000_000)
            results = call(x.copy_(contents))
            stream.synchronize()
        return results

    expected = [call(activations(device, 300, seed)) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, range(8))), expected)
