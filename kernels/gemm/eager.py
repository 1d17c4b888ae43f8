"""The quick way from a call to its launch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.lookup.memo import Memo
from tiletune.kernels.common.checks import tangents_are_on
from tiletune.kernels.gemm.arguments import Call
from tiletune.kernels.gemm.launcher import Launch
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM

_launches: Memo[Launch] = Memo()


def _facts(x: Any) -> Any:
    """All that the checks, the look-up and the launch read from an argument."""
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad
    return type(x)


def _key(call: Call, grouped: bool, config: Mapping[str, Any] | None) -> tuple[Any, ...]:
    a, b, offs, bias, source, alpha, beta, activation, out_dtype, out, _ = call
    return (
        _facts(a),
        _facts(b),
        _facts(offs),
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
