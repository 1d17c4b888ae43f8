"""The quick way from a call to its launch: a problem like an earlier one skips the checks and the plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.lookup.memo import Memo
from tiletune.kernels.common.checks import has_memory, tangents_are_on
from tiletune.kernels.gemm.arguments import check_list_apart
from tiletune.kernels.gemm.launch.launcher import Launcher
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM, GROUPED_GEMM_LIST

_launchers: Memo[Launcher] = Memo()


def facts_of(x: Any) -> Any:
    """All that the checks, the look-up and the launch read from an argument, overlaps aside.

    No tensor subclass that wraps another comes this way: `needs_operator` has seen to that.
    """
    if isinstance(x, Tensor):
        address = x.data_ptr()
        # No offset into a freed storage reaches a terabyte, and nearly every real address does.
        alignment = address & 15 if address >> 40 or has_memory(x) else None
        return x.shape, x.stride(), x.dtype, x.get_device(), alignment, x.requires_grad, x.is_neg()
    return type(x)


def _key(problem: Problem, grouped: bool, config: Mapping[str, Any] | None) -> tuple[Any, ...]:
    a, b, offs, bias, source, alpha, beta, activation, out_dtype, out, _, rows, *_ = problem  # quickest
    return (
        facts_of(a),
        facts_of(b),
        offs is None or facts_of(offs),
        bias is None or facts_of(bias),
        source is None or facts_of(source),
        out is None or facts_of(out),
        type(alpha) is float or facts_of(alpha),
        beta == 0 if type(beta) is float else (facts_of(beta), isinstance(beta, Tensor) or beta == 0),
        activation,
        out_dtype,
        a.dtype is torch.float32 and problem.uses_tf32,
        grouped,
        rows is None or facts_of(rows),
        torch.is_grad_enabled(),
        config is None or tuple(config.items()),
    )


def run(problem: Problem, grouped: bool, config: Mapping[str, Any] | None) -> Tensor:
    try:
        key = None if tangents_are_on() else _key(problem, grouped, config)
        launcher = _launchers.get(key)
    except (AttributeError, TypeError, RuntimeError):  # a bad argument, which the checks will name
        key, launcher = None, None
    if launcher is None:
        options = problem._asdict()
        args = [options.pop(name) for name in ("a", "b", "offs")]
        knobs = (
            GROUPED_GEMM.choose(args, options, config) if grouped else GEMM.choose(args[:2], options, config)
        )
        launcher = _launchers.keep(key, Launcher(problem, knobs)) if key else Launcher(problem, knobs)
    return launcher.run(problem)


def run_list(
    a_list: Sequence[Tensor], b_list: Sequence[Tensor], config: Mapping[str, Any] | None, **options: Any
) -> list[Tensor]:
    knobs = GROUPED_GEMM_LIST.choose((a_list, b_list), options, config)  # which checks each problem
    if options["out"] is not None:
        check_list_apart(a_list, b_list, options)
    return GROUPED_GEMM_LIST.launch(a_list, b_list, **options, **knobs)
