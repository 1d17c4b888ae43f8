"""One shape's seeded inputs and expected results, against which configurations are checked."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any, Self

import numpy
import torch

from tiletune.autotune.declare.loading import explain_error
from tiletune.autotune.declare.tunable import Tunable
from tiletune.autotune.measure.arguments import Arguments, same_bits
from tiletune.autotune.measure.containers import leaves
from tiletune.autotune.measure.expectation import Expectation, MismatchError
from tiletune.autotune.measure.guards import GUARD_BYTES, Poisoning, bits
from tiletune.autotune.values.errors import KernelError, TiletuneError
from tiletune.autotune.values.mappings import Config, Shape

_MOST_MOVED_BYTES = 32 << 20


class OutOfBoundsError(MismatchError):
    """The kernel wrote outside its tensors, so nothing else in this process can be trusted."""


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in text for sign in ("can't allocate memory", "size calculation overflowed")
    )


@contextlib.contextmanager
def users_code(kernel: Tunable, part: str, shape: Shape) -> Iterator[None]:
    """Blames a failure on the declaration, not on a configuration."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, TiletuneError):
            raise
        raise KernelError(
            f"`{part}` of {kernel.schema.name} failed for {shape}: {explain_error(error)}"
        ) from None


@contextlib.contextmanager
def _as_reference() -> Iterator[None]:
    """No TF32, and with autograd, which the reference of a backward kernel needs."""
    settings: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"
    try:
        with torch.enable_grad():
            yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def _outputs(result: Any) -> list[Any]:
    given = [leaf for _, leaf in leaves(result) if leaf is not None]
    return [torch.tensor(leaf) if isinstance(leaf, int | float) else leaf for leaf in given]


def _sizes(outputs: list[Any]) -> list[Any]:
    return [getattr(output, "shape", None) for output in outputs]


class Case:
    def __init__(self, kernel: Tunable, shape: Shape, device: torch.device, seed: int) -> None:
        self.kernel, self._shape, self._device = kernel, shape, device
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        with users_code(kernel, "inputs", shape), Poisoning(device, guard=False), torch.enable_grad():
            made = Arguments.of(kernel.inputs(device, **kernel.arguments(shape)))
        self._check_key(made)
        self._names = made.names(kernel.launch)
        self._results: list[Expectation] = []
        self._effects: dict[int, Expectation] = {}
        self._expect(made)
        self._pristine, self.arguments = made.guarded(), made.guarded()

    def _check_key(self, made: Arguments) -> None:
        if self.kernel.key is None:
            return
        schema = self.kernel.schema
        with users_code(self.kernel, "key", self._shape):
            seen = schema.parse(made.call(self.kernel.key))
        if schema.visible(seen) != schema.visible(self._shape):
            raise KernelError(
                f"`key` of {schema.name} gives {seen} for the inputs of {self._shape}; "
                "it must give that shape back, or no call would find the winner"
            )

    def _expect(self, made: Arguments) -> None:
        plain, (precise, precise_outputs) = made.copy(), self._precise_reference(made)
        with users_code(self.kernel, "reference", self._shape), _as_reference():
            plain_outputs = _outputs(plain.call(self.kernel.reference))
            if odd := [type(o).__name__ for o in plain_outputs if not isinstance(o, torch.Tensor)]:
                raise TypeError(f"it returns {odd[0]}, and only tensors and numbers can be compared")
        # A reference that reads its inputs' bits, say, does something else in higher precision.
        if precise is None or _sizes(precise_outputs) != _sizes(plain_outputs):
            precise, precise_outputs = plain, plain_outputs
        with users_code(self.kernel, "tolerance", self._shape):
            given = self.kernel.tolerance
            tolerance = self.kernel.of_shape(given, self._shape) if callable(given) else given
            for i, tensor in plain.tensors.items():
                if not same_bits(tensor, made.tensors[i]):
                    self._effects[i] = Expectation(self._names[i], tensor, precise.tensors[i], tolerance)
            # A reference such as `x.mul_(2)` returns its argument, which the effects cover already.
            self._may_return_nothing = all(any(o is t for t in plain.tensors.values()) for o in plain_outputs)
            for i, pair in enumerate(zip(plain_outputs, precise_outputs, strict=True)):
                name = "output" if len(plain_outputs) == 1 else f"output {i}"
                self._results.append(Expectation(name, *pair, tolerance))
        if not self._results and not self._effects and any(t.numel() for t in made.tensors.values()):
            raise KernelError(
                f"`reference` of {self.kernel.schema.name} returns nothing and changes no argument "
                f"for {self._shape}, so there is nothing to check"
            )
        expected = [each for each in (*self._results, *self._effects.values()) if not each.is_empty]
        if expected and all(each.is_all_nan for each in expected):
            raise KernelError(
                f"`reference` of {self.kernel.schema.name} gives only NaN for {self._shape}, so there is "
                "nothing to check. Does `inputs` leave a tensor from torch.empty unfilled?"
            )

    def _precise_reference(self, made: Arguments) -> tuple[Arguments | None, list[Any]]:
        """None where the reference works only at the inputs' own dtype."""
        precise = made.widened()
        try:
            with _as_reference():
                return precise, _outputs(precise.call(self.kernel.reference))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return None, []

    def moved(self) -> Self:
        """The same case with its arguments at new addresses, unless they are large."""
        if sum(buffer.nbytes for buffer in self.arguments.buffers.values()) > _MOST_MOVED_BYTES:
            return self
        moved = copy.copy(self)
        moved.arguments = self._pristine.copy()
        return moved

    def launch(self, config: Config) -> Any:
        return self.arguments.call(self.kernel.launch, **config)

    def reset(self) -> None:
        """Undoes the in-place effects that the kernel is meant to have."""
        for i in self._effects:
            bits(self.arguments.tensors[i]).copy_(bits(self._pristine.tensors[i]))

    def restore(self) -> None:
        """Undoes whatever a launch did to the inputs."""
        for i, buffer in self.arguments.buffers.items():
            bits(buffer).copy_(bits(self._pristine.buffers[i]))

    def check(self, config: Config) -> float:
        """Launches once. Returns the largest relative error, or raises MismatchError."""
        try:
            with Poisoning(self._device) as poisoning:
                result = self.launch(config)
            if breach := poisoning.breach():
                raise OutOfBoundsError(breach)
            try:
                return self._compare(_outputs(self.kernel.unpack(result) if self.kernel.unpack else result))
            finally:
                self.reset()
                self._check_inputs()
        except Exception:
            self.restore()
            raise

    def _compare(self, outputs: list[Any]) -> float:
        errors = [expectation.check(self.arguments.tensors[i]) for i, expectation in self._effects.items()]
        if self._results and not (self._may_return_nothing and not outputs):
            if len(outputs) != len(self._results):
                raise MismatchError(
                    f"returned {len(outputs)} outputs, but the reference {len(self._results)}"
                )
            errors += [
                expected.check(output) for expected, output in zip(self._results, outputs, strict=True)
            ]
        return max(errors, default=0.0)

    def _check_inputs(self) -> None:
        for i, buffer in self.arguments.buffers.items():
            pristine, margin = self._pristine.buffers[i], GUARD_BYTES // buffer.itemsize
            if same_bits(buffer, pristine):
                continue
            for side, zone in (("past the end", slice(-margin, None)), ("before the start", slice(margin))):
                if not same_bits(buffer[zone], pristine[zone]):
                    raise OutOfBoundsError(f"wrote out of bounds, {side} of {self._names[i]}")
            count = int((bits(buffer) != bits(pristine)).sum())
            raise MismatchError(
                f"changed the input {self._names[i]}, which the reference leaves, in {count} of its elements"
            )
