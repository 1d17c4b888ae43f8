"""The layer's launches: sort, the first GEMM with its gather and gate, the second, and the weighted sum."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Shape
from tiletune.kernels.common.chaining import can_chain
from tiletune.kernels.common.launching import on_device
from tiletune.kernels.experts.combine import Combine
from tiletune.kernels.experts.layer import Layer, fields_of
from tiletune.kernels.experts.quantising import Quantize, empty_rows
from tiletune.kernels.experts.rows import Activate, CopyRows
from tiletune.kernels.experts.schema import EXPERTS, knobs_of, objection
from tiletune.kernels.experts.sort import Routing, Sort
from tiletune.kernels.experts.unsorted import Unsorted
from tiletune.kernels.experts.unsorted_fp8 import UnsortedFp8
from tiletune.kernels.formats.fp8 import FP8
from tiletune.kernels.formats.operand import Operand, stored
from tiletune.kernels.formats.rows import Chain
from tiletune.kernels.gemm.launch import scaled
from tiletune.kernels.gemm.launch.launcher import Launcher
from tiletune.kernels.gemm.launch.mxfp4 import can_decode
from tiletune.kernels.gemm.problem import Problem
from tiletune.kernels.gemm.schedules import Knobs


class Saved(NamedTuple):
    """The result, and what its gradients are made from."""

    out: Tensor
    before_gate: Tensor
    routing: Routing


class Steps(Protocol):
    def run(self, layer: Layer) -> Tensor: ...


class _Gemm:
    def __init__(self, knobs: Mapping[str, Any], widens_fp8: bool) -> None:
        # Swapped, the weights fill the 64-row side of wgmma, where they can be widened in registers.
        swap = (knobs["block_m"] < 64 or widens_fp8) and knobs["block_n"] >= 64
        self._knobs = {**knobs, "swap": swap}
        self._launcher: Launcher | None = None

    def __call__(self, problem: Problem) -> Tensor:
        self._launcher = self._launcher or Launcher(problem, self._knobs)
        return self._launcher.run(problem)

    def can_quantize(self, problem: Problem) -> bool:
        return scaled.can_quantize(problem, Knobs(**self._knobs))


class Sorted:
    """For layers like this one. One that `saves` what comes before the gate must not `fuse`."""

    def __init__(self, layer: Layer, config: Mapping[str, Any], chained: bool, saves: bool) -> None:
        (experts, hidden, width), (tokens, top_k) = layer.down.shape, layer.ids.shape
        self._gate, self._chained = layer.gate, chained
        self._gathers = config["gather"] and config["up_schedule"] != "staged"  # which reads rows only by TMA
        self._sort = Sort(layer.ids, experts, chained)
        self._copy = CopyRows(layer.x, top_k, chained)
        after: Chain = "after" if chained else "none"
        # Rows that stay in their order need nothing of the sort.
        of_x = (
            Quantize(tokens, "beside" if chained else "none")
            if self._gathers
            else Quantize(tokens * top_k, after)
        )
        self._quantize_x = of_x if layer.quantizes_for(layer.gate_up) else None
        self._quantize_inner = Quantize(tokens * top_k, after) if layer.quantizes_for(layer.down) else None
        self._fuses_quantising = None if self._quantize_inner and config["fuse"] else False
        # Rounding to 16 bits on the way would move one value in fifty to the next step of FP8.
        self._first_dtype = torch.float32 if self._quantize_inner and not saves else layer.x.dtype
        self._up, self._down = (
            _Gemm(knobs_of(step, config), isinstance(weights, FP8) and not layer.quantize_rows)
            for step, weights in (("up", layer.gate_up), ("down", layer.down))
        )
        by = layer.gate or layer.activation or "none"
        self._activate = None if config["fuse"] else Activate(tokens * top_k, width, by)
        self._combine = Combine(layer.ids, hidden, chained)

    def run(self, layer: Layer) -> Tensor:
        return self.run_saving(layer).out

    def run_saving(self, layer: Layer) -> Saved:
        common: dict[str, Any] = {"tf32": layer.tf32, "chained": self._chained}
        narrow_x = self._quantize_x.allocate(layer.x) if self._quantize_x else None
        routing = self._sort(layer.ids)
        first, inner = self._first(self._first_problem(layer, routing, narrow_x, common))
        operands = inner, layer.down.mT, routing.offs, layer.down_bias
        rows = self._down(Problem(*operands, out_dtype=layer.x.dtype, **common))
        return Saved(self._combine(rows, routing.positions, layer.weights, rows.dtype), first, routing)

    def _first(self, problem: Problem) -> tuple[Tensor, Operand]:
        """The first GEMM's result, and the second's rows."""
        if self._fuses_quantising is None:
            self._fuses_quantising = self._up.can_quantize(problem)
        if self._fuses_quantising:
            inner = empty_rows(problem.m, problem.n, stored(problem.a))
            return self._up(problem._replace(out=inner.values, out_scales=inner.scales)), inner
        first = self._up(problem)
        wide = self._activate(first) if self._activate else first
        return first, self._quantize_inner(wide) if self._quantize_inner else wide

    def _first_problem(
        self,
        layer: Layer,
        routing: Routing,
        narrow_x: tuple[Tensor, Tensor] | None,
        common: Mapping[str, Any],
    ) -> Problem:
        rows, index = (routing.tokens, None) if self._gathers else (None, routing.tokens)
        if self._quantize_x:
            a: Operand = self._quantize_x(layer.x, index, narrow_x)
        else:
            a = layer.x if index is None else self._copy(layer.x, routing.positions)
        gate = None if self._activate else self._gate
        activation = None if self._activate or gate else layer.activation
        operands = a, layer.gate_up.mT, routing.offs, layer.gate_up_bias
        return Problem(
            *operands, activation=activation, out_dtype=self._first_dtype, rows=rows, gate=gate, **common
        )


def plan(layer: Layer, config: Mapping[str, Any], saves: bool = False) -> Steps:
    """`layer` has been checked, and `config` is whole and legal."""
    chained = config["chain"] and can_chain(layer.x.device)
    knobs, is_direct = [knobs_of(step, config) for step in ("up", "down")], config["up_schedule"] == "direct"
    if not config["sort"] and not is_direct:
        return (UnsortedFp8 if isinstance(layer.down, FP8) else Unsorted)(layer, knobs[0], knobs[1], chained)
    if not config["sort"] and can_decode(layer.x, layer.gate_up, layer.gate):
        from tiletune.kernels.experts.unsorted_mxfp4 import UnsortedMxfp4  # needs a tested Gluon

        return UnsortedMxfp4(layer, knobs[0], knobs[1], chained)
    # An empty step is not launched, and the next would be chained to another program's kernel.
    return Sorted(layer, config, chained and 0 not in (*layer.down.shape, *layer.ids.shape), saves)


def experts(
    x: Tensor, gate_up: Operand, down: Operand, ids: Tensor, weights: Tensor, **options: Any
) -> Tensor:
    """`options` are the layer's other arguments and every knob."""
    given = {name: options.pop(name) for name in Layer._fields if name in options}
    layer = Layer(x, gate_up, down, ids, weights, **given)
    shape: Shape = EXPERTS.parse(fields_of(layer))
    if reason := objection(options, shape):
        raise InputError(f"config: {reason}")
    with on_device(x.device):
        return plan(layer, options).run(layer)
