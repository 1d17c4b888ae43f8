"""A GEMM call's arguments: their checks, and the shape that they make."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import FLOATS, check_tensor, check_writable
from tiletune.kernels.common.overlap import access, check_all_apart, check_pair_apart
from tiletune.kernels.epilogue.arguments import (
    Factor,
    activation_name,
    check_beta,
    check_factor,
    output_dtype,
)
from tiletune.kernels.gemm.schema import MAX_GROUPS, MAX_SIDE
from tiletune.kernels.gemm.upload import upload

Tensor = torch.Tensor


class Call(NamedTuple):
    """One grouped GEMM or, with no `offs`, a dense one. `tf32=None` follows torch's setting."""

    a: Tensor
    b: Tensor
    offs: Tensor | None = None
    bias: Tensor | None = None
    source: Tensor | None = None
    alpha: Factor = 1.0
    beta: Factor = 0.0
    activation: str | None = None
    out_dtype: torch.dtype | None = None
    out: Tensor | None = None
    tf32: bool | None = None

    @property
    def groups(self) -> int:
        return 1 if self.offs is None else self.b.shape[0]

    @property
    def result_dtype(self) -> torch.dtype:
        return output_dtype(self.out_dtype, self.out, self.a.dtype)

    @property
    def uses_tf32(self) -> bool:
        if self.a.dtype != torch.float32:
            return False
        return torch.backends.cuda.matmul.fp32_precision == "tf32" if self.tf32 is None else self.tf32

    @property
    def read_source(self) -> Tensor | None:
        return self.source if isinstance(self.beta, Tensor) or self.beta != 0 else None


def check_call(call: Call, grouped: bool, index: int | None = None, factors: int = 1) -> None:
    """`index` is the call's place in a list of `factors` calls."""
    at = "" if index is None else f"[{index}]"
    a_name, b_name = ("a", "b") if index is None else (f"a_list{at}", f"b_list{at}")
    check_tensor(a_name, call.a, FLOATS, (None, None))
    (m, k), device = call.a.shape, call.a.device
    check_tensor(b_name, call.b, (call.a.dtype,), (None, k, None) if grouped else (k, None), device)
    *groups, _, n = call.b.shape
    if max(m, n, k) > MAX_SIDE:
        raise InputError(f"{a_name} and {b_name} are {m}×{k} and {k}×{n}; no side may pass {MAX_SIDE}")
    if grouped:
        if not 1 <= groups[0] <= MAX_GROUPS:
            raise InputError(f"b has {groups[0]} groups; it must have 1 to {MAX_GROUPS}")
        check_tensor("offs", call.offs, (torch.int32,), (groups[0],), device)
    if call.bias is not None:
        check_tensor(f"bias{at}", call.bias, FLOATS, (*groups, n), device)
    if call.source is not None:
        check_tensor(f"source{at}", call.source, FLOATS, (m, n), device)
    check_factor("alpha", call.alpha, groups[0] if grouped else factors, device)
    check_factor("beta", call.beta, groups[0] if grouped else factors, device)
    check_beta(call.beta, call.source)
    activation_name(call.activation)
    dtype = call.result_dtype
    if call.out is not None:
        check_tensor(f"out{at}", call.out, (dtype,), (m, n), device)
        check_writable(f"out{at}", call.out)


def check_apart(call: Call) -> None:
    """`out` may be `source`, but a program must not write what another has yet to read."""
    a, b, offs, bias, source, alpha, beta, _, _, out, _ = call
    if out is None:
        return
    check_pair_apart("out", out, "a", a)
    check_pair_apart("out", out, "b", b)
    if offs is not None:
        check_pair_apart("out", out, "offs", offs)
    if bias is not None:
        check_pair_apart("out", out, "bias", bias)
    if source is not None and not _is_same_view(source, out) and call.read_source is not None:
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


def common_fields(calls: Sequence[Call]) -> dict[str, Any]:
    """The shape fields other than sizes. A lone row or column has no say in the layout."""
    a = next((call.a for call in calls if min(call.a.shape) > 1), calls[0].a)
    b = next((call.b for call in calls if min(call.b.shape[-2:]) > 1), calls[0].b)
    first = calls[0]
    return {
        "dtype": first.a.dtype,
        "layout": "".join("t" if x.stride(-2) < x.stride(-1) else "n" for x in (a, b)),
        "tf32": first.uses_tf32,
        "activation": activation_name(first.activation),
        "bias": first.bias is not None,
        "source": first.source is not None,
        "out_dtype": first.result_dtype,
    }


def _as_one_factor(name: str, items: Sequence[Any], count: int, device: torch.device) -> Tensor:
    if len(items) != count:
        raise InputError(f"{name} has {len(items)} items, but a_list has {count}")
    for i, item in enumerate(items):
        check_factor(f"{name}[{i}]", item, 1, device)
    if not any(isinstance(item, Tensor) for item in items):
        return upload(items, torch.float32, device)
    tensors = [x if isinstance(x, Tensor) else torch.full((), x, device=device) for x in items]
    return torch.stack([tensor.reshape(()).float() for tensor in tensors])


def split_list(a_list: Any, b_list: Any, **epilogue: Any) -> list[Call]:
    """The checked calls of a list. alpha and beta stay whole, as the kernel indexes them."""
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
    calls = [
        Call(**dict(zip(given, row, strict=True)), **epilogue) for row in zip(*given.values(), strict=True)
    ]
    for i, call in enumerate(calls):
        check_call(call, grouped=False, index=i, factors=len(calls))
    return calls
