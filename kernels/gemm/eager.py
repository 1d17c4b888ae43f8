"""The quick way from a call to its launch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.lookup.memo import Memo
from tiletune.kernels.common.checks import tangents_are_on
from tiletune.kernels.gemm.arguments import Call, check_list_apart
from tiletune.kernels.gemm.launcher import Launch
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM, GROUPED_GEMM_LIST

_launches: Memo[Launch] = Memo()


def _facts(x: Any) -> Any:
    """All that the checks, the look-up and the launch read from an argument, overlaps aside.

    No tensor subclass that wraps another comes this way: `needs_operator` has seen to that.
    """
    if isinstance(x, Tensor):
        address, offset = x.data_ptr(), x.storage_offset()
        # As `has_memory`, but with no second call for the address.
        alignment = address & 15 if address > (offset and offset * x.itemsize) else None
        return x.shape, x.stride(), x.dtype, x.device, alignment, x.requires_grad, x.is_neg()
    return type(x)


def _key(call: Call, grouped: bool, config: Mapping[str, Any] | None) -> tuple[Any, ...]:
    a, b, offs, bias, source, alpha, beta, activation, out_dtype, out, _ = call
    return (
        _facts(a),
        _facts(b),
        offs is None or _facts(offs),
        bias is None or _facts(bias),
        source is None or _facts(source),
        out is None or _facts(out),
        type(alpha) is float or _facts(alpha),
        beta == 0 if type(beta) is float else (_facts(beta), isinstance(beta, Tensor) or beta == 0),
        activation,
        out_dtype,
        call.uses_tf32,
        grouped,
        torch.is_grad_enabled(),
        config is None or tuple(config.items()),
    )


def run(call: Call, grouped: bool, config: Mapping[str, Any] | None) -> Tensor:
    try:
        key = None if tangents_are_on() else _key(call, grouped, config)
        launch = _launches.get(key)
    except (AttributeError, TypeError, RuntimeError):  # a bad argument, which the checks will name
        key, launch = None, None
    if launch is None:
        options = call._asdict()
        args = [options.pop(name) for name in ("a", "b", "offs")]
        knobs = (
            GROUPED_GEMM.choose(args, options, config) if grouped else GEMM.choose(args[:2], options, config)
        )
        launch = _launches.keep(key, Launch(call, knobs)) if key else Launch(call, knobs)
    return launch(call)


def run_list(
    a_list: Sequence[Tensor], b_list: Sequence[Tensor], config: Mapping[str, Any] | None, **options: Any
) -> list[Tensor]:
    knobs = GROUPED_GEMM_LIST.choose((a_list, b_list), options, config)  # which checks each problem
    if options["out"] is not None:
        check_list_apart(a_list, b_list, options)
    return GROUPED_GEMM_LIST.launch(a_list, b_list, **options, **knobs)
