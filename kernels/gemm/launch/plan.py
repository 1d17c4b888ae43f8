"""A plan: all that follows from a problem's sizes, strides and knobs. It keeps none of its tensors.

It names each of its kernel's arguments. Those that change from call to call are `Late`: they say where in the
call to look.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.launching import FP_FUSION
from tiletune.kernels.common.relaunch import Changing, TensorMaps, descriptor_layouts, relauncher
from tiletune.kernels.formats.operand import stored
from tiletune.kernels.formats.rows import for_kernel
from tiletune.kernels.gemm.launch.descriptors import Blocks
from tiletune.kernels.gemm.problem import Problem


class Late:
    def read(self, problem: Problem) -> Any:
        """The argument, as Triton's ordinary launch takes it."""
        raise NotImplementedError

    def for_relaunch(self, problem: Problem, layouts: Iterator[dict[str, Any]]) -> list[Any]:
        """What takes its place in a relaunch. A descriptor takes the next of `layouts`."""
        raise NotImplementedError


def _source(field: str) -> int:
    """A relaunch is given a problem's fields and then the output, since a call may leave `out` None."""
    return -1 if field == "out" else Problem._fields.index(field)


@dataclass(frozen=True)
class Pointer(Late):
    field: str

    def read(self, problem: Problem) -> Tensor:
        return for_kernel(stored(getattr(problem, self.field)))

    def for_relaunch(self, problem: Problem, layouts: Iterator[dict[str, Any]]) -> list[Any]:
        return [Changing(_source(self.field))]


@dataclass(frozen=True)
class Scales(Late):
    """Those of a quantised operand."""

    field: str

    def read(self, problem: Problem) -> Tensor:
        return getattr(problem, self.field).scales

    def for_relaunch(self, problem: Problem, layouts: Iterator[dict[str, Any]]) -> list[Any]:
        return [Changing(_source(self.field), lambda operand: operand.scales.data_ptr())]


@dataclass(frozen=True)
class Number(Late):
    field: str

    def read(self, problem: Problem) -> float:
        return float(getattr(problem, self.field))

    def for_relaunch(self, problem: Problem, layouts: Iterator[dict[str, Any]]) -> list[Any]:
        return [Changing(_source(self.field), float)]


@dataclass(frozen=True)
class Descriptor(Late):
    field: str
    blocks: Blocks

    def read(self, problem: Problem) -> Any:
        operand = problem.weights if self.field == "b" else getattr(problem, self.field)
        return self.blocks.describe(for_kernel(stored(operand)))

    def for_relaunch(self, problem: Problem, layouts: Iterator[dict[str, Any]]) -> list[Any]:
        maps = TensorMaps(self.read(problem), next(layouts))
        return [Changing(_source(self.field), maps=maps), *maps.sizes_and_strides]


@dataclass(frozen=True)
class Workspace(Late):
    """Memory that each call asks `allocate` for, which is given the output."""

    allocate: Callable[[Tensor], Tensor]

    def read(self, problem: Problem) -> Tensor:
        return self.allocate(problem.output())

    def for_relaunch(self, problem: Problem, layouts: Iterator[dict[str, Any]]) -> list[Any]:
        return [Changing(_source("out"), self.allocate)]


@dataclass(frozen=True)
class Plan:
    kernel: triton.JITFunction
    grid: tuple[int, int, int]
    arguments: Mapping[str, Any]
    options: Mapping[str, int]

    def launch(self, problem: Problem) -> Any:
        """Triton's ordinary way, for a problem that has its `out`. Returns the compiled kernel."""
        arguments = {
            name: value.read(problem) if isinstance(value, Late) else value
            for name, value in self.arguments.items()
        }
        try:
            return self.kernel[self.grid](**arguments, **self.options, **FP_FUSION)
        except triton.OutOfResources as error:
            raise InputError(f"config does not fit the device: {error}") from None

    def bind(self, problem: Problem, compiled: Any) -> Callable[[Sequence[Any]], None]:
        """The quick way to repeat that `launch`. Call it with `(*problem, out)`."""
        layouts = descriptor_layouts(compiled)
        ordered: list[Any] = []
        for value in (self.arguments[name] for name in self.kernel.arg_names):
            ordered += value.for_relaunch(problem, layouts) if isinstance(value, Late) else [value]
        return relauncher(compiled, self.grid, problem.a.device, ordered)
