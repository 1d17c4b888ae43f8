from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tiletune
from support.gemm import PATHS, assert_equal, expected, integers, operands
from tiletune.kernels.gemm.tuning import reference


def layer(a, b, offs, bias, residual):
    hidden = tiletune.grouped_gemm(a, b, offs, bias=bias, activation="relu", config={"split_k": 2})
    tiletune.gemm(a, b[0], source=residual, beta=1.0, out=residual)
    return hidden, *tiletune.grouped_gemm_list([a, a[:3]], [b[0], b[1]], alpha=2.0)


def arguments(device, ms=(9, 14)):
    return (
        *operands(ms, 32, 128, device),
        integers(2, 32, device=device),
        integers(sum(ms), 32, device=device),
    )


def test_compiles_as_one_graph_for_any_token_count(device):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for ms in ((9, 14), (30, 1)):
        ours, theirs = arguments(device, ms), arguments(device, ms)
        assert_equal(compiled(*ours), layer(*theirs))
        assert_equal(ours[-1], theirs[-1])


class Layer(torch.nn.Module):
    forward = staticmethod(layer)


def test_a_trace_of_real_tensors_and_an_export_hold_the_kernels(device):
    exported = torch.export.export(Layer(), arguments(device)).module()
    for traced in (make_fx(layer)(*arguments(device)), exported):
        assert_equal(traced(*arguments(device, (20, 3))), layer(*arguments(device, (20, 3))))


def test_operators_pass_opcheck(device):
    a, b, offs, bias, out = arguments(device)
    rest = None, None, 1.0, 0.5, "relu", None
    results = [
        torch.library.opcheck(torch.ops.tiletune.gemm, (out, a, b, offs, bias, None, True, *rest)),
        torch.library.opcheck(
            torch.ops.tiletune.grouped_gemm_list, ([out], [a], [b[0]], [], [], True, *rest)
        ),
    ]
    assert {value for result in results for value in result.values()} == {"SUCCESS"}


@pytest.mark.filterwarnings("ignore")
def test_a_tangent_is_never_lost_even_after_the_same_call_without_one(device):
    a, b, offs, _, _ = arguments(device)
    with forward_ad.dual_level(), torch.no_grad():
        assert_equal(tiletune.grouped_gemm(a, b, offs), expected(a, b, offs))
        with pytest.raises(tiletune.InputError, match="a has a tangent"):
            tiletune.grouped_gemm(forward_ad.make_dual(a, a), b, offs)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda a, b, offs: {"a": a.long()}, "a has dtype"),
        (lambda a, b, offs: {"a": a.tolist()}, "a must be a tensor"),
        (lambda a, b, offs: {"b": b.float()}, "b has dtype"),
        (lambda a, b, offs: {"b": b[:, 1:]}, "b has shape"),
        (lambda a, b, offs: {"b": b.to("meta")}, "b is on device"),
        (lambda a, b, offs: {"offs": offs.long()}, "offs has dtype"),
        (lambda a, b, offs: {"offs": None}, "offs must be a tensor"),
        (lambda a, b, offs: {"bias": a[0, :16]}, "bias has shape"),
        (lambda a, b, offs: {"beta": 1.0}, "no source"),
        (lambda a, b, offs: {"alpha": a[0, :3]}, "alpha has shape"),
        (lambda a, b, offs: {"activation": "tanh"}, "activation"),
        (lambda a, b, offs: {"out_dtype": torch.int8}, "out_dtype"),
        (lambda a, b, offs: {"out": a}, "out overlaps a"),
        (lambda a, b, offs: {"config": {"splitk": 2}}, "did you mean 'split_k'"),
        (lambda a, b, offs: {"config": {"split_k": 65}}, "split_k must be from 1 to 64"),
        (lambda a, b, offs: {"config": {"block_m": 48}}, "block_m must be a power of two"),
        (lambda a, b, offs: {"config": {"block_k": 0}}, "block_k must be a power of two"),
        (lambda a, b, offs: {"config": {"schedule": "rowwise"}}, "rowwise needs at most 3 rows"),
        (
            lambda a, b, offs: {"config": {"schedule": "dealt", "tma": False}},
            "dealt needs tma to be true, not false",
        ),
        (lambda a, b, offs: {"config": {"schedule": "wavy"}}, "schedule must be one of tiled, persistent"),
        (lambda a, b, offs: {"config": [1]}, "config must be a mapping"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(device, change, named):
    a, b, offs = operands([3, 4], 16, 16, device)
    out = torch.ones_like(a)
    with pytest.raises(tiletune.InputError, match=named):
        tiletune.grouped_gemm(**{"a": a, "b": b, "offs": offs, "out": out} | change(a, b, offs))
    assert (out == 1).all()


def test_a_bad_list_names_its_item(device):
    a, b, _ = operands([3], 16, 16, device)
    with pytest.raises(tiletune.InputError, match=r"b_list\[1\] has shape"):
        tiletune.grouped_gemm_list([a, a], [b[0], b[0, 1:]])


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["split", "specialised", "lockstep-split"])
def test_a_graph_replays_with_new_contents_and_offsets(device, path):
    a, b, offs = operands([100, 200, 30], 256, 512, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = tiletune.grouped_gemm(a, b, offs, config=PATHS[path])
        listed = tiletune.grouped_gemm_list([a, a[:7]], [b[0], b[2]], alpha=[1.0, 2.0])
    for ends in ([0, 300, 330], [1, 2, 3]):
        a.copy_(integers(*a.shape, device=device))
        offs.copy_(torch.tensor(ends))
        tiletune.grouped_gemm_list([a[:9], a], [b[1], b[1]])
        graph.replay()
        assert_equal(out, expected(a, b, offs))
        assert_equal(listed, [reference.gemm(a, b[0]), reference.gemm(a[:7], b[2], alpha=2.0)])


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["split", "specialised", "lockstep-split"])
def test_threads_and_streams_share_no_scratch(device, path):
    a, b, offs = operands([300, 500], 1024, 1024, device)
    wanted = expected(a, b, offs)
    torch.cuda.synchronize()

    def work(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [tiletune.grouped_gemm(a * scale, b, offs, config=PATHS[path]) for _ in range(100)]
            return all(torch.equal(out, wanted * scale) for out in outs)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [1, 2, 4, -1]))
