"""A kernel's arguments, copied so that strides and shared storage are kept."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any, Self

import torch

from tiletune.autotune.declare.tunable import Keywords
from tiletune.autotune.measure.containers import leaves, replaced
from tiletune.autotune.measure.guards import GUARD_BYTES, bits, guarded_copy

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


class Arguments:
    """`tensors` are all that lie inside `args` and `kwargs`, in whatever container. `buffers` hold them."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self._paths = [(path, leaf) for path, leaf in leaves((args, kwargs)) if _is_dense(leaf)]
        self.tensors = {i: tensor for i, (_, tensor) in enumerate(self._paths)}
        self.buffers: dict[int, torch.Tensor] = {}

    @classmethod
    def of(cls, made: Any) -> Self:
        """From what `inputs` returned."""
        args = tuple(made) if isinstance(made, tuple | list) else (made,)
        return cls(args[:-1], dict(args[-1])) if args and isinstance(args[-1], Keywords) else cls(args, {})

    def call(self, function: Callable[..., Any], **more: Any) -> Any:
        return function(*self.args, **self.kwargs, **more)

    def names(self, launch: Callable[..., Any]) -> list[str]:
        """What the launcher calls each tensor."""
        parameters = list(inspect.signature(launch).parameters)
        heads = {f"[0][{i}]": parameters[min(i, len(parameters) - 1)] for i in range(len(self.args))}
        heads |= {f"[1][{name!r}]": name for name in self.kwargs}
        return [
            next(name + path.removeprefix(head) for head, name in heads.items() if path.startswith(head))
            for path, _ in self._paths
        ]

    def guarded(self) -> Self:
        numbers = itertools.count()
        return self._copy(lambda flat: guarded_copy(flat, next(numbers)), GUARD_BYTES)

    def copy(self) -> Self:
        return self._copy(torch.clone)

    def widened(self) -> Self:
        """A copy in higher precision, dtypes given as arguments too."""
        return self._copy(lambda flat: flat.to(_WIDER.get(flat.dtype, flat.dtype), copy=True), dtypes=_WIDER)

    def _copy(
        self,
        convert: Callable[[torch.Tensor], torch.Tensor],
        margin_bytes: int = 0,
        dtypes: dict[torch.dtype, torch.dtype] | None = None,
    ) -> Self:
        buffers: dict[int, torch.Tensor] = {}
        owners: dict[tuple[int, torch.dtype], int] = {}
        numbers = itertools.count()

        def swap(_: str, leaf: Any) -> Any:
            if not _is_dense(leaf):
                return (dtypes or {}).get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf
            storage = leaf.untyped_storage()
            owner = owners.setdefault((storage.data_ptr(), leaf.dtype), next(numbers))
            if owner not in buffers:
                flat = leaf.detach().as_strided((storage.nbytes() // leaf.itemsize,), (1,), 0)
                buffers[owner] = convert(flat)
            offset = leaf.storage_offset() + margin_bytes // leaf.itemsize
            view = buffers[owner].as_strided(leaf.shape, leaf.stride(), offset)
            return (
                torch.nn.Parameter(view, leaf.requires_grad) if isinstance(leaf, torch.nn.Parameter) else view
            )

        copy = type(self)(*replaced((self.args, self.kwargs), swap))
        copy.buffers = buffers
        return copy


def _is_dense(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_meta


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(bits(first), bits(second))
