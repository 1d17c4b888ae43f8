"""A user's tunable under torch.compile."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.testing import CompileCounterWithBackend

import tiletune
from support.winners import crown
from tiletune.autotune.declare import runtime
from tiletune.autotune.lookup import memo, resolver
from tiletune.autotune.store.store import Store


@pytest.fixture
def serve(tmp_path, device):
    def run(kernel, n, config):
        signature = None if kernel.key else kernel.call_signature(kernel.inputs(device, n), {})
        where = {"device": runtime.describe(device), "environment": runtime.environment()}
        with Store.open(tmp_path / "results.db") as store:
            crown(
                store, kernel.schema, {"n": n}, config, version=kernel.version, signature=signature, **where
            )
        tiletune.preload(tmp_path / "results.db")

    torch.compiler.reset()
    with mock.patch.object(resolver, "_resolver", resolver.Resolver()):
        yield run
    memo.forget_all()


def declare(launch, key, **space):
    inputs = lambda device, n: (torch.ones(n, device=device), 2.0)  # noqa: E731
    return tiletune.tunable(space=space, inputs=inputs, reference=lambda x, factor: x * factor, key=key)(
        launch
    )


@pytest.mark.parametrize("key", [None, lambda x, factor: {"n": x.numel()}], ids=["no key", "key"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_each_shape_gets_its_own_winner_in_one_graph(serve, device, key, dynamic):
    kernel = declare(lambda x, factor, *, added: x * factor + added, key, added=[0, 10, 20])
    serve(kernel, 8, {"added": 10})
    serve(kernel, 12, {"added": 20})

    graphs = CompileCounterWithBackend("aot_eager")

    @torch.compile(fullgraph=True, dynamic=dynamic, backend=graphs)
    def model(x):
        return kernel(torch.cat([x, x]) + 1, factor=2.0)[0] + kernel(x, 2.0, config={"added": 0})[0]

    sizes = [4, 6, *range(2, 40), 4]
    results = [model(torch.ones(n, device=device)).item() for n in sizes]
    assert results == [{4: 16, 6: 26}.get(n, 6) for n in sizes]
    assert graphs.frame_count <= 4  # one for each configuration, and torch's first of static shapes


def test_a_graph_is_not_reused_for_other_arguments_or_for_a_size_where_its_knobs_are_illegal(serve, device):
    kernel = tiletune.tunable(
        space={"block": [4, 1]},
        where=lambda config, shape: (
            shape["n"] % config["block"] == 0 and (shape["mode"] == "a" or config["block"] == 1)
        ),
        inputs=lambda device, n, mode="a": (torch.ones(n, device=device), mode),
        reference=lambda x, mode: x,
        key=lambda x, mode: {"n": len(x), "mode": mode},
    )(lambda x, mode, *, block: x * block)
    model = torch.compile(lambda x, mode: kernel(x, mode), fullgraph=True, dynamic=True, backend="eager")
    for mode in "ab":
        for x in (torch.ones(n, device=device) for n in range(2, 20)):
            assert model(x, mode)[0] == kernel(x, mode)[0] == (4 if len(x) % 4 == 0 and mode == "a" else 1)


@triton.jit
def _scale(x, out, factor, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places, places < n) * factor + BLOCK, places < n)


def _launch(x, factor, *, block):
    out = torch.empty_like(x)
    _scale[(triton.cdiv(x.numel(), block),)](x, out, factor, x.numel(), block)
    return out


@pytest.mark.gpu
def test_a_triton_kernel_is_compiled_into_the_graph_with_its_winner(serve, device):
    kernel = declare(_launch, lambda x, factor: {"n": x.numel()}, block=[64, 256])
    serve(kernel, 1000, {"block": 256})
    model = torch.compile(lambda x: kernel(x + 1, 2.0), fullgraph=True)
    assert [model(torch.ones(n, device=device))[-1].item() for n in (1000, 500)] == [260, 68]
