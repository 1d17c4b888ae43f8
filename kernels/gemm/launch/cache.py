"""The quick way from a call to its launch: a problem like an earlier one skips the checks and the plan."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.lookup.memo import Memo
from tiletune.kernels.common.checks import has_memory, tangents_are_on
from tiletune.kernels.formats.operand import Quantised
from tiletune.kernels.gemm.arguments import check_list_apart
from tiletune.kernels.gemm.launch.launcher import Launcher
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.tunable import GROUPED_GEMM_LIST, call_of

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
    return (type(x), x.form, facts_of(x.values), facts_of(x.scales)) if isinstance(x, Quantised) else type(x)


def _key(problem: Problem, grouped: bool, config: Mapping[str, Any] | None) -> tuple[Any, ...]:
    # Quicker than by name.
    a, b, offs, bias, source, alpha, beta, activation, out_dtype, out, _, rows, a_index, b_index, _, _, _ = (
        problem
    )
    return (
        facts_of(a),
        facts_of(b),
        offs is None or facts_of(offs),
        bias is None or facts_of(bias),
        source is None or facts_of(source),
        out is None or facts_of(out),
        alpha == 1 if type(alpha) is float else (facts_of(alpha), isinstance(alpha, Tensor) or alpha == 1),
        beta == 0 if type(beta) is float else (facts_of(beta), isinstance(beta, Tensor) or beta == 0),
        activation,
        out_dtype,
        a.dtype is torch.float32 and problem.uses_tf32,
        grouped,
        rows is a_index is b_index is None or (facts_of(rows), facts_of(a_index), facts_of(b_index)),
        torch.is_grad_enabled(),
        config is None or tuple(config.items()),
    )


def known(problem: Problem, grouped: bool, config: Mapping[str, Any] | None) -> Launcher | None:
    """The launcher of an earlier problem like this one, which therefore passed every check."""
    try:
        return None if tangents_are_on() else _launchers.get(_key(problem, grouped, config))
    except (AttributeError, TypeError, RuntimeError):  # a bad argument, which the checks will name
        return None


def run(problem: Problem, grouped: bool, config: Mapping[str, Any] | None) -> Tensor:
    if (launcher := known(problem, grouped, config)) is None:
        kernel, args, options = call_of(problem, grouped)
        launcher = Launcher(problem, kernel.choose(args, options, config))
        with contextlib.suppress(TypeError):  # a value in `config` that cannot be hashed
            _launchers.keep(_key(problem, grouped, config), launcher)
    return launcher.run(problem)


def run_list(
    a_list: Sequence[Tensor], b_list: Sequence[Tensor], config: Mapping[str, Any] | None, **options: Any
) -> list[Tensor]:
    knobs = GROUPED_GEMM_LIST.choose((a_list, b_list), options, config)  # which checks each problem
    if options["out"] is not None:
        check_list_apart(a_list, b_list, options)
    return GROUPED_GEMM_LIST.launch(a_list, b_list, **options, **knobs)
