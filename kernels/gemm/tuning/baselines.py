"""torch's ways to do the GEMMs' work. They are timed beside ours, and never stand in for it."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tiletune.autotune.declare.baselines import Prepared
from tiletune.kernels.epilogue.reference import TORCH_ACTIVATIONS
from tiletune.kernels.formats.operand import Quantised, widened
from tiletune.kernels.gemm.arguments import split_list
from tiletune.kernels.gemm.problem import Problem

Tensor = torch.Tensor
Timed = Callable[[], Any] | None


def _mm(problem: Problem, out: Tensor) -> None:
    if problem.source is not None:
        torch.addmm(
            problem.source,
            problem.a,
            problem.b,
            alpha=float(problem.alpha),
            beta=float(problem.beta),
            out=out,
        )
        if problem.bias is not None:
            out += problem.bias
    elif problem.bias is not None:
        torch.addmm(problem.bias, problem.a, problem.b, out=out)
    else:
        torch.mm(problem.a, problem.b, out=out)


def _activate(problem: Problem, out: Tensor) -> Tensor:
    return TORCH_ACTIVATIONS[problem.activation or "none"](out).to(problem.result_dtype)


def _with_precision(problem: Problem, work: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if problem.uses_tf32 else "ieee"
        try:
            return work()
        finally:
            matmul.fp32_precision = before

    return run


def _dense(problems: Sequence[Problem]) -> Timed:
    def one(problem: Problem) -> Tensor:
        _mm(problem, out := problem.a.new_empty(problem.a.shape[0], problem.b.shape[1]))
        return _activate(problem, out)

    return _with_precision(problems[0], lambda: list(map(one, problems)))


def _loop(a: Tensor, b: Tensor, offs: Tensor, **options: Any) -> Timed:
    """The offsets are read beforehand, which spares the loop the wait that it would have in a model."""
    problem = Problem(a, b, offs, **options)
    spans = [
        (g, slice(*span))
        for g, span in enumerate(itertools.pairwise([0, *offs.tolist()]))
        if span[0] < span[1]
    ]

    def run() -> Tensor:
        out = a.new_empty(a.shape[0], b.shape[2])
        for g, rows in spans:
            bias, source = (
                None if t is None else t[i] for t, i in ((problem.bias, g), (problem.source, rows))
            )
            _mm(problem._replace(a=a[rows], b=b[g], bias=bias, source=source), out[rows])
        return _activate(problem, out)

    return _with_precision(problem, run)


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor, **options: Any) -> Timed:
    problem = Problem(a, b, offs, **options)
    group_of_row = torch.bucketize(torch.arange(a.shape[0], device=a.device), offs, right=True)

    def run() -> Tensor:
        out = torch.nn.functional.grouped_mm(a, b, offs=offs)
        if problem.source is not None:
            out.mul_(problem.alpha).add_(problem.source, alpha=float(problem.beta))
        if problem.bias is not None:
            out += problem.bias[group_of_row]
        return _activate(problem, out)

    return _with_precision(problem, run)


def _fused(a: Tensor, b: Tensor, **options: Any) -> Timed:
    """cuBLASLt's own epilogue: a bias, then ReLU or the tanh form of GELU."""
    problem = Problem(a, b, **options)
    if (
        problem.bias is None
        or problem.source is not None
        or problem.activation not in ("relu", "gelu", "gelu_tanh")
    ):
        return None
    fused = functools.partial(
        torch._addmm_activation, problem.bias, a, b, use_gelu=problem.activation != "relu"
    )
    return _with_precision(problem, fused) if problem.result_dtype == a.dtype else None


def _stacked(multiply: Callable[[Tensor, Tensor, Any], Callable[[Tensor, Tensor], Tensor]]) -> Prepared:
    """`multiply` is given the operands beforehand, and returns the part to time. Gathering is timed too."""

    def prepare(a: Tensor, b: Tensor, offs: Tensor | None = None, **options: Any) -> Timed:
        problem, product = Problem(a, b, offs, **options), multiply(a, b, offs)

        def run() -> Tensor:
            left = a if problem.a_index is None else a.mT.index_select(0, problem.a_index).mT
            out = product(left, b if problem.b_index is None else b.index_select(0, problem.b_index))
            if problem.source is not None:
                out.mul_(problem.alpha).add_(problem.source, alpha=float(problem.beta))
            if problem.bias is not None:
                out += problem.bias[:, None]
            return _activate(problem, out)

        return _with_precision(problem, run)

    return Prepared(prepare)


def _loop_over_k(a: Tensor, b: Tensor, offs: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    spans = list(itertools.pairwise([0, *offs.tolist()]))

    def run(left: Tensor, right: Tensor) -> Tensor:
        out = a.new_empty(len(spans), a.shape[0], b.shape[1])
        for group, (start, end) in enumerate(spans):
            torch.mm(left[:, start:end], right[start:end], out=out[group])
        return out

    return run


RAGGED_K = {
    "torch.mm loop": _stacked(_loop_over_k),
    "grouped_mm": _stacked(lambda a, b, offs: functools.partial(torch.nn.functional.grouped_mm, offs=offs)),
}
BATCHED = {"torch.bmm": _stacked(lambda a, b, offs: torch.bmm)}


def _by_format(ways: Mapping[str, Callable[..., Timed]]) -> dict[str, Prepared]:
    """torch has no product for most formats, so it multiplies what they stand for, widened beforehand."""

    def plain(prepare: Callable[..., Timed], a: Any, b: Any, *offs: Tensor, **options: Any) -> Timed:
        return None if isinstance(b, Quantised) else prepare(a, b, *offs, **options)

    def wide(prepare: Callable[..., Timed], a: Any, b: Any, *offs: Tensor, **options: Any) -> Timed:
        if not isinstance(b, Quantised):
            return None
        dtype = Problem(a, b).dtype
        return prepare(widened(a, dtype), b.dequantize(dtype), *offs, **options)

    return {
        name + suffix: Prepared(functools.partial(how, prepare))
        for suffix, how in (("", plain), (", dequantised", wide))
        for name, prepare in ways.items()
    }


GROUPED = _by_format({"torch.mm loop": _loop, "grouped_mm": _grouped_mm})
DENSE = _by_format(
    {"torch.mm": lambda a, b, **options: _dense([Problem(a, b, **options)]), "cuBLASLt fused": _fused}
)
LISTED = {"torch.mm loop": Prepared(lambda a, b, **options: _dense(split_list(a, b, **options)))}
