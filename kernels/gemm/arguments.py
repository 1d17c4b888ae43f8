"""A GEMM call's arguments: their checks, and the shape that they make."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_tensor, check_writable
from tiletune.kernels.common.overlap import access, check_all_apart, check_pair_apart
from tiletune.kernels.epilogue.arguments import (
    activation_name,
    check_beta,
    check_factor,
)
from tiletune.kernels.formats.arguments import check_any_format, check_rows_for
from tiletune.kernels.formats.fields import format_fields
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.mxfp4 import MXFP4
from tiletune.kernels.formats.operand import Quantised, format_of, is_transposed
from tiletune.kernels.gemm.launch.upload import upload
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schema import MAX_GROUPS, MAX_SIDE

Tensor = torch.Tensor


def check_problem(problem: Problem, grouped: bool, index: int | None = None, factors: int = 1) -> None:
    """`index` is the problem's place in a list of `factors` problems."""
    at = "" if index is None else f"[{index}]"
    a_name, b_name = ("a", "b") if index is None else (f"a_list{at}", f"b_list{at}")
    a, b = problem.a, problem.b
    a_groups = (None,) if grouped and getattr(a, "ndim", 2) > 2 else ()
    b_groups: tuple[int | None, ...] = (None,) if grouped and getattr(b, "ndim", 3) > 2 else ()
    check_any_format(a_name, a, FLOATS, (*a_groups, None, None))
    if a_groups and b_groups:
        b_groups = (a.shape[0],)
    depth, device = problem.k if problem.b_index is None else None, a.device
    _check_formats(a, b, takes_quantised=not a_groups and bool(b_groups) == grouped)
    check_any_format(b_name, b, (a.dtype,), (*b_groups, depth, None), device)
    m, n, k = problem.m, problem.n, problem.k
    if max(m, n, k) > MAX_SIDE:
        raise InputError(f"{a_name} and {b_name} are {m}×{k} and {k}×{n}; no side may pass {MAX_SIDE}")
    groups: tuple[int, ...] = (_check_groups(problem),) if grouped else ()
    if problem.bias is not None:
        check_tensor(f"bias{at}", problem.bias, FLOATS, (*groups, m if problem.cuts_n else n), device)
    if problem.source is not None:
        check_tensor(f"source{at}", problem.source, FLOATS, problem.result_shape, device)
    check_factor("alpha", problem.alpha, groups[0] if grouped else factors, device)
    check_factor("beta", problem.beta, groups[0] if grouped else factors, device)
    check_beta(problem.beta, problem.source)
    activation_name(problem.activation)
    dtype = problem.result_dtype
    if problem.out is not None:
        check_tensor(f"out{at}", problem.out, (dtype,), problem.result_shape, device)
        check_writable(f"out{at}", problem.out)


def _check_formats(a: Any, b: Any, takes_quantised: bool) -> None:
    if isinstance(a, MXFP4):
        raise InputError("a is MXFP4, which only b can be")
    if isinstance(a, FP8) and not isinstance(b, FP8):
        raise InputError(f"a is FP8, so b must be FP8 too, not {type(b).__name__}")
    if isinstance(b, Quantised) and not takes_quantised:
        raise InputError(
            f"b is {type(b).__name__}, which grouped_gemm takes only as [G,K,N] beside an a of [M,K]"
        )
    check_rows_for("b", b, "a", a.dtype)


def _check_groups(problem: Problem) -> int:
    """Returns how many there are: one for each matrix of a stack, and for each offset."""
    a, b, offs = problem.a, problem.b, problem.offs
    name, counted = ("a", a) if a.ndim == 3 else ("b", b) if b.ndim == 3 else ("offs", offs)
    if a.ndim + b.ndim < 6:
        size = None if name == "offs" else counted.shape[0]  # type: ignore[union-attr]
        check_tensor("offs", offs, (torch.int32,), (size,), a.device)
    elif offs is not None:
        raise InputError("offs must be None where a and b both have a matrix for each group")
    if not 1 <= problem.groups <= MAX_GROUPS:
        raise InputError(f"{name} has {problem.groups} groups; it must have 1 to {MAX_GROUPS}")
    return problem.groups


def check_apart(problem: Problem) -> None:
    """`out` may be `source`, but a program must not write what another has yet to read."""
    if (out := problem.out) is None:
        return
    offs, bias, source, alpha, beta = problem.offs, problem.bias, problem.source, problem.alpha, problem.beta
    for name, operand in ("a", problem.a), ("b", problem.b):
        if isinstance(operand, Quantised):
            check_pair_apart("out", out, f"{name}.scales", operand.scales)
            operand = operand.values
        check_pair_apart("out", out, name, operand)
    if offs is not None:
        check_pair_apart("out", out, "offs", offs)
    if bias is not None:
        check_pair_apart("out", out, "bias", bias)
    if source is not None and not _is_same_view(source, out) and problem.read_source is not None:
        check_pair_apart("out", out, "source", source)
    # isinstance(x, Tensor) is slow to say no.
    if type(alpha) is not float and isinstance(alpha, Tensor):
        check_pair_apart("out", out, "alpha", alpha)
    if type(beta) is not float and isinstance(beta, Tensor):
        check_pair_apart("out", out, "beta", beta)


def check_list_apart(a_list: Sequence[Tensor], b_list: Sequence[Tensor], options: Mapping[str, Any]) -> None:
    """The problems run side by side, so no `out` may meet what any of them reads or writes."""
    outs, beta = options["out"], options["beta"]
    reads = {name: options[name] for name in ("alpha", "beta") if isinstance(options[name], Tensor)}
    for name, items in (("a_list", a_list), ("b_list", b_list), ("bias", options["bias"] or ())):
        reads |= {f"{name}[{i}]": item for i, item in enumerate(items)}
    if isinstance(beta, Tensor) or beta != 0:
        sources = enumerate(options["source"] or ())
        reads |= {f"source[{i}]": source for i, source in sources if not _is_same_view(source, outs[i])}
    check_all_apart(
        [access(f"out[{i}]", out, writes=True) for i, out in enumerate(outs) if out.numel()]
        + [access(name, read) for name, read in reads.items() if read.numel()]
    )


def _is_same_view(source: Tensor, out: Tensor) -> bool:
    """The two have one shape. The stride of a lone row or column means nothing."""
    return source is out or (
        (source.data_ptr(), source.dtype) == (out.data_ptr(), out.dtype)
        and all(size < 2 or source.stride(dim) == out.stride(dim) for dim, size in enumerate(out.shape))
    )


def common_fields(problems: Sequence[Problem]) -> dict[str, Any]:
    """The shape fields other than sizes. A lone row or column has no say in the layout."""
    first = problems[0]
    a = next((problem.a for problem in problems if min(problem.a.shape[-2:]) > 1), first.a)
    b = next((problem.b for problem in problems if min(problem.b.shape[-2:]) > 1), first.b)
    return {
        "dtype": first.dtype,
        **format_fields(format=first.b_format, a_format=format_of(first.a)),
        "layout": "".join("t" if is_transposed(x) else "n" for x in (a, b)),
        "tf32": first.uses_tf32,
        "activation": activation_name(first.activation),
        "bias": first.bias is not None,
        "source": first.source is not None,
        "out_dtype": first.result_dtype,
    }


def part_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A launcher's keywords: those of the problem, and the knobs."""
    return {name: options.pop(name) for name in Problem._fields if name in options}, options


def _as_one_factor(name: str, items: Sequence[Any], count: int, device: torch.device) -> Tensor:
    if len(items) != count:
        raise InputError(f"{name} has {len(items)} items, but a_list has {count}")
    for i, item in enumerate(items):
        check_factor(f"{name}[{i}]", item, 1, device)
    if not any(isinstance(item, Tensor) for item in items):
        return upload(items, torch.float32, device)
    tensors = [x if isinstance(x, Tensor) else torch.full((), x, device=device) for x in items]
    return torch.stack([tensor.reshape(()).float() for tensor in tensors])


def split_list(a_list: Any, b_list: Any, **epilogue: Any) -> list[Problem]:
    """The checked problems of a list. alpha and beta stay whole, as the kernel indexes them."""
    lists = {"a": a_list, "b": b_list}
    lists |= {name: epilogue.pop(name, None) for name in ("bias", "source", "out")}
    for name, items in lists.items():
        shown = f"{name}_list" if name in "ab" else name
        if items is None and name not in "ab":
            continue
        if not isinstance(items, list | tuple):
            raise InputError(f"{shown} must be a list of tensors, not {type(items).__name__}")
        if len(items) != len(a_list):
            raise InputError(f"{shown} has {len(items)} items, but a_list has {len(a_list)}")
        for i, item in enumerate(items):
            if not isinstance(item, Tensor):
                raise InputError(f"{shown}[{i}] must be a tensor, not {type(item).__name__}")
            if (item.dtype, item.device) != (items[0].dtype, items[0].device):
                raise InputError(f"{shown}[{i}] must have the dtype and device of {shown}[0]")
    if len(a_list) > MAX_GROUPS:
        raise InputError(f"a_list has {len(a_list)} items; the limit is {MAX_GROUPS}")
    for name in ("alpha", "beta"):
        if a_list and isinstance(epilogue.get(name), list | tuple):
            epilogue[name] = _as_one_factor(name, epilogue[name], len(a_list), a_list[0].device)
    given = {name: items for name, items in lists.items() if items is not None}
    problems = [
        Problem(**dict(zip(given, row, strict=True)), **epilogue) for row in zip(*given.values(), strict=True)
    ]
    for i, problem in enumerate(problems):
        check_problem(problem, grouped=False, index=i, factors=len(problems))
    return problems
