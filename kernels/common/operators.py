"""What the kernels' torch operators share.

A public function calls its tunable directly, which is the quick way, unless it is being traced or is given
a tensor subclass. Then it calls its operator, which looks the configuration up when it runs, with the real
sizes. On the way there a subclass has its say: the result of a collective waits for it, and is unwrapped.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from tiletune.autotune.declare.tunable import Tunable
from tiletune.autotune.values.errors import InputError
from tiletune.kernels.common.checks import PLAIN_TENSORS, check_operand, forbid_negated
from tiletune.kernels.formats.operand import Quantised

F = TypeVar("F", bound=Callable[..., Any])
_USUAL_TYPES = frozenset({*PLAIN_TENSORS, type(None), float, int})
_in_jit_trace = getattr(torch._C, "_is_tracing", lambda: False)  # torch is dropping that tracer


def needs_operator(*arguments: Any) -> bool:
    """A tracer that records real tensors, as `make_fx` can, would miss a launch that is no operator."""
    if torch.compiler.is_compiling():
        return True
    if _in_jit_trace():  # its graphs lose an operator's writes in place
        raise InputError("torch.jit.trace cannot record a tiletune kernel: use torch.compile or torch.export")
    if is_in_torch_dispatch_mode() or torch._C._are_functorch_transforms_active():
        return True
    return not _USUAL_TYPES.issuperset(map(type, arguments)) and any(map(_holds_subclass, arguments))


def _holds_subclass(value: Any) -> bool:
    if isinstance(value, Quantised):
        return type(value.values) not in PLAIN_TENSORS or type(value.scales) not in PLAIN_TENSORS
    items = value if isinstance(value, list | tuple) else (value,)
    return any(type(item) not in PLAIN_TENSORS and isinstance(item, torch.Tensor) for item in items)


def check_operands(**arguments: Any) -> None:
    """What must be refused before an operator is called, since torch would never let it reach the checks."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    device = None
    for name, tensor in tensors.items():
        check_operand(name, tensor, device)
        device = tensor.device


def kernel_operator(
    name: str, *written: str, result: Callable[..., Any] = lambda *_: None, schema: str | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Declares an operator that writes the arguments named, or returns tensors like those of `result`.

    Its `schema` follows from the function's annotations, unless it is given.

    Lazily negated tensors pass torch's handling by, and reach the checks: it fails on writes, and Inductor
    drops the sign. torch.compile shows the negation only to the operator's fake.
    """

    def declare(function: Callable[..., Any]) -> Any:
        def fake(*arguments: Any) -> Any:
            for parameter, value in zip(parameters, arguments, strict=False):
                for item in value if isinstance(value, list | tuple) else (value,):
                    if isinstance(item, torch.Tensor):
                        forbid_negated(parameter, item)
            return result(*arguments)

        operator = torch.library.custom_op(name, function, mutates_args=written, schema=schema)
        parameters = [argument.name for argument in operator._opoverload._schema.arguments]
        operator.register_fake(fake)
        torch.library.impl(name, "Negative", torch.library.fallthrough_kernel)
        return _checking_writes(operator, written) if written else operator

    return declare


def _checking_writes(operator: Callable[..., None], written: Sequence[str]) -> Callable[..., None]:
    """The written arguments come first. The check shares the call's frame, so no graph break parts them."""

    def call(*arguments: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            for name, value in zip(written, arguments[: len(written)], strict=True):
                for item in value if isinstance(value, list | tuple) else (value,):
                    if type(item).__name__ == "AsyncCollectiveTensor":  # torch 2.11 would write to a copy
                        raise InputError(
                            f"{name} is a collective's result: for a graph to write, pass its wait()"
                        )
        operator(*arguments)

    return call


def constant(value: Any) -> Any:
    """Pins a number that torch.compile made symbolic to its present value, so that a text can hold it."""
    if torch.compiler.is_compiling() and isinstance(value, (int, float)):
        # Slow to import, but the compiler has done that.
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def encode_config(config: Mapping[str, Any] | None) -> str | None:
    """An operator cannot take a mapping. The text is one line, since Inductor pastes it into a comment."""
    if config is not None and not isinstance(config, Mapping):
        raise InputError(f"config must be a mapping of knobs, not {type(config).__name__}")
    return None if config is None else "\t".join([f"{knob}={constant(v)}" for knob, v in config.items()])


def decode_config(text: str | None) -> dict[str, str] | None:
    return None if text is None else dict(pair.split("=", 1) for pair in text.split("\t") if pair)


def fronts(kernel: Tunable, route: Callable[..., tuple[Tunable, Any, Any]] | None = None) -> Callable[[F], F]:
    """Marks a public function as the face of `kernel`, for `tiletune.explain`.

    The kernel's `served_by` is the link back, which must hold before this function's module is imported.
    Where the function casts its arguments or has several kernels, `route` takes them and gives the call made.
    """

    def mark(function: F) -> F:
        function.tunable, function.route = kernel, route  # type: ignore[attr-defined]
        return function

    return mark
