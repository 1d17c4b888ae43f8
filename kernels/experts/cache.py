"""The quick way from a call to its launches: a layer like an earlier one skips the checks and the plan."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tiletune.autotune.lookup.memo import Memo
from tiletune.kernels.common.checks import tangents_are_on
from tiletune.kernels.common.launching import on_device
from tiletune.kernels.experts.forward import Saved, Sorted, plan
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.experts.tunable import EXPERTS
from tiletune.kernels.gemm.launch.cache import facts_of

Knobs = Mapping[str, Any] | None
_runs: Memo[Callable[[Layer], Any]] = Memo()


def _key(layer: Layer, config: Knobs, saves: bool) -> tuple[Any, ...]:
    x, gate_up, down, ids, weights, activation, interleaved, gate_up_bias, down_bias, *numbers, _ = layer
    return (
        facts_of(x),
        facts_of(gate_up),
        facts_of(down),
        facts_of(ids),
        facts_of(weights),
        gate_up_bias is None or facts_of(gate_up_bias),
        down_bias is None or facts_of(down_bias),
        activation,
        interleaved,
        *numbers,
        x.dtype is torch.float32 and layer.uses_tf32,
        torch.is_grad_enabled(),
        config is None or tuple(config.items()),
        saves,
    )


def _planned(layer: Layer, config: Knobs, saves: bool) -> Callable[[Layer], Any]:
    options = layer._asdict()
    args = [options.pop(name) for name in Layer._fields[:5]]
    knobs = EXPERTS.choose(args, options, config)
    if not saves:
        return plan(layer, knobs).run
    if not knobs["sort"]:
        knobs = EXPERTS.choose(args, options, {"sort": True})
    steps = plan(layer, knobs.replace({"fuse": False}), saves=True)
    assert isinstance(steps, Sorted)
    return steps.run_saving


def _run(layer: Layer, config: Knobs, saves: bool) -> Any:
    try:
        key = None if tangents_are_on() else _key(layer, config, saves)
        steps = _runs.get(key)
    except (AttributeError, TypeError, RuntimeError):  # a bad argument, which the checks will name
        key, steps = None, None
    if steps is None:
        steps = _planned(layer, config, saves)
        if key:
            _runs.keep(key, steps)
    with on_device(layer.x.device):
        return steps(layer)


def run(layer: Layer, config: Knobs) -> Tensor:
    return _run(layer, config, False)


def run_saving(layer: Layer, config: Knobs) -> Saved:
    """It sorts, and leaves the gate to a launch of its own, whatever the configuration says."""
    return _run(layer, config, True)
