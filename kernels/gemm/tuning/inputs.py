"""Random arguments for a shape. Sums come out near 1, where the activations bend."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tiletune.autotune.declare.tunable import Keywords
from tiletune.kernels.formats.fields import PLAIN, Format, formats_in
from tiletune.kernels.formats.inputs import random_operand
from tiletune.kernels.gemm.tuning.routing import deal_rows

ALPHA, BETA = 0.75, 0.5
_CHOICES = 8  # of experts, for each token


def _matrix(size: tuple[int, ...], letter: str, scale: float, of: Format = PLAIN, **like: Any) -> Any:
    return random_operand(size, of, letter == "t", scale, **like)


def _problem(
    device: torch.device, lead: tuple[int, ...], m: int, n: int, k: int, shape: dict[str, Any]
) -> Any:
    like = {"device": device, "dtype": shape["dtype"]}
    rows, weights = formats_in(shape)
    a = _matrix((m, k), shape["layout"][0], 1.0, rows, **like)
    b = _matrix((*lead, k, n), shape["layout"][1], max(k, 1) ** -0.5, weights.transposed(), **like)
    bias = torch.randn((*lead, n), **like) if shape["bias"] else None
    source = torch.randn(m, n, device=device, dtype=shape["out_dtype"]) if shape["source"] else None
    return a, b, bias, source


def _keywords(shape: dict[str, Any], bias: Any, source: Any) -> Keywords:
    keywords = Keywords({name: shape[name] for name in ("activation", "out_dtype", "tf32")})
    if shape["bias"]:
        keywords["bias"] = bias
    if shape["source"]:
        keywords.update(source=source, alpha=ALPHA, beta=BETA)
    return keywords


def gemm(device: torch.device, m: int, n: int, k: int, **shape: Any) -> tuple[Any, ...]:
    a, b, bias, source = _problem(device, (), m, n, k, shape)
    return a, b, _keywords(shape, bias, source)


def grouped_gemm(
    device: torch.device, groups: int, m: int, n: int, k: int, ms: Sequence[int] = (), **shape: Any
) -> tuple[Any, ...]:
    a, b, bias, source = _problem(device, (groups,), m, n, k, shape)
    ends = list(itertools.accumulate(ms or deal_rows(groups, m)))
    return a, b, torch.tensor(ends, dtype=torch.int32, device=device), _keywords(shape, bias, source)


def grouped_gemm_list(
    device: torch.device, ms: Sequence[int], ns: Sequence[int], ks: Sequence[int], **shape: Any
) -> tuple[Any, ...]:
    problems = [_problem(device, (), m, n, k, shape) for m, n, k in zip(ms, ns, ks, strict=True)]
    a, b, bias, source = map(list, zip(*problems, strict=True))
    return a, b, _keywords(shape, bias, source)


def _stack_keywords(groups: int, m: int, n: int, device: torch.device, shape: dict[str, Any]) -> Keywords:
    bias = torch.randn(groups, n, device=device, dtype=shape["dtype"]) if shape["bias"] else None
    source = torch.randn(groups, m, n, device=device, dtype=shape["out_dtype"]) if shape["source"] else None
    return _keywords(shape, bias, source)


def batched(device: torch.device, groups: int, m: int, n: int, k: int, **shape: Any) -> tuple[Any, ...]:
    like = {"device": device, "dtype": shape["dtype"]}
    a = _matrix((groups, m, k), shape["layout"][0], 1.0, **like)
    b = _matrix((groups, k, n), shape["layout"][1], max(k, 1) ** -0.5, **like)
    return a, b, _stack_keywords(groups, m, n, device, shape)


def ragged_k(
    device: torch.device, groups: int, m: int, n: int, k: int, ks: Sequence[int] = (), **shape: Any
) -> tuple[Any, ...]:
    """A gathered operand is as the expert layer's tokens are: each of its rows is read by several groups."""
    like, ks = {"device": device, "dtype": shape["dtype"]}, ks or deal_rows(groups, k)
    tokens = max(2, k // _CHOICES)
    a = _matrix((m, tokens if shape["gather"] == "a" else k), shape["layout"][0], 1.0, **like)
    b = _matrix((tokens if shape["gather"] == "b" else k, n), shape["layout"][1], max(*ks, 1) ** -0.5, **like)
    keywords = _stack_keywords(groups, m, n, device, shape)
    if shape["gather"] != "none":
        keywords[f"{shape['gather']}_index"] = torch.randint(tokens, (k,), device=device, dtype=torch.int32)
    return a, b, torch.tensor(list(itertools.accumulate(ks)), dtype=torch.int32, device=device), keywords
