"""The quick way from a call to its launch."""

from collections.abc import Mapping
from typing import Any

import torch

from tiletune.autotune.lookup.memo import Memo
from tiletune.kernels.gemm.arguments import Call
from tiletune.kernels.gemm.launcher import Launch
from tiletune.kernels.gemm.tunable import GEMM, GROUPED_GEMM

_launches: Memo[Launch] = Memo()


def _facts(value: Any) -> Any:
    """All that the checks, the look-up and the launch read from an argument."""
    if isinstance(value, torch.Tensor):
        return (
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.data_ptr() & 15,
            value.requires_grad,
        )
    return type(value)


def run(call: Call, grouped: bool, config: Mapping[str, Any] | None) -> torch.Tensor:
    try:
        key = (
            *[None if value is None else _facts(value) for value in call],
            *(call.activation, call.out_dtype, call.read_source is None, call.uses_tf32, grouped),
            *(torch.is_grad_enabled(), None if config is None else tuple(config.items())),
        )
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
