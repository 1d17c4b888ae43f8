"""torch's ways to do the GEMMs' work. They are timed beside ours, and never stand in for it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tiletune.autotune.declare.baselines import Prepared
from tiletune.kernels.epilogue.reference import TORCH_ACTIVATIONS
from tiletune.kernels.gemm.arguments import Call, split_list

Tensor = torch.Tensor
Timed = Callable[[], Any] | None


def _mm(call: Call, out: Tensor) -> None:
    if call.source is not None:
        torch.addmm(call.source, call.a, call.b, alpha=float(call.alpha), beta=float(call.beta), out=out)
        if call.bias is not None:
            out += call.bias
    elif call.bias is not None:
        torch.addmm(call.bias, call.a, call.b, out=out)
    else:
        torch.mm(call.a, call.b, out=out)


def _activate(call: Call, out: Tensor) -> Tensor:
    return TORCH_ACTIVATIONS[call.activation or "none"](out).to(call.result_dtype)


def _with_precision(call: Call, work: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if call.uses_tf32 else "ieee"
        try:
            return work()
        finally:
            matmul.fp32_precision = before

    return run


def _dense(calls: Sequence[Call]) -> Timed:
    def one(call: Call) -> Tensor:
        _mm(call, out := call.a.new_empty(call.a.shape[0], call.b.shape[1]))
        return _activate(call, out)

    return _with_precision(calls[0], lambda: list(map(one, calls)))


def _loop(a: Tensor, b: Tensor, offs: Tensor, **options: Any) -> Timed:
    """The offsets are read beforehand, which spares the loop the wait that it would have in a model."""
    call = Call(a, b, offs, **options)
    spans = [
        (g, slice(*span))
        for g, span in enumerate(itertools.pairwise([0, *offs.tolist()]))
        if span[0] < span[1]
    ]

    def run() -> Tensor:
        out = a.new_empty(a.shape[0], b.shape[2])
        for g, rows in spans:
            bias, source = (None if t is None else t[i] for t, i in ((call.bias, g), (call.source, rows)))
            _mm(call._replace(a=a[rows], b=b[g], bias=bias, source=source), out[rows])
        return _activate(call, out)

    return _with_precision(call, run)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor, **options: Any) -> Timed:
    call = Call(a, b, offs, **options)
    group_of_row = torch.bucketize(torch.arange(a.shape[0], device=a.device), offs, right=True)

    def run() -> Tensor:
        out = torch.nn.functional.grouped_mm(a, b, offs=offs)
        if call.source is not None:
            out.mul_(call.alpha).add_(call.source, alpha=float(call.beta))
        if call.bias is not None:
            out += call.bias[group_of_row]
        return _activate(call, out)

    return _with_precision(call, run)


def _fused(a: Tensor, b: Tensor, **options: Any) -> Timed:
    """cuBLASLt's own epilogue: a bias, then ReLU or the tanh form of GELU."""
    call = Call(a, b, **options)
    if call.bias is None or call.source is not None or call.activation not in ("relu", "gelu", "gelu_tanh"):
        return None
    fused = functools.partial(torch._addmm_activation, call.bias, a, b, use_gelu=call.activation != "relu")
    return _with_precision(call, fused) if call.result_dtype == a.dtype else None


GROUPED = {"torch.mm loop": Prepared(_loop), "grouped_mm": Prepared(_grouped_mm)}
DENSE = {
    "torch.mm": Prepared(lambda a, b, **options: _dense([Call(a, b, **options)])),
    "cuBLASLt fused": Prepared(_fused),
}
LISTED = {"torch.mm loop": Prepared(lambda a, b, **options: _dense(split_list(a, b, **options)))}
