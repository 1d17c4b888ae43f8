"""A kernel's arguments, copied so that strides and shared storage are kept."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from tiletune.autotune.declare.tunable import Keywords
from tiletune.autotune.measure.guards import GUARD_BYTES, bits, guarded_copy

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


class Arguments:
    """`leaves` are the tensors and plain values inside `args` and `kwargs`. `buffers` hold the tensors."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.tensors = {i: leaf for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)}
        self.buffers: dict[int, torch.Tensor] = {}

    @classmethod
    def of(cls, made: Any) -> Self:
        """From what `inputs` returned."""
        args = tuple(made) if isinstance(made, tuple | list) else (made,)
        return cls(args[:-1], dict(args[-1])) if args and isinstance(args[-1], Keywords) else cls(args, {})

    def call(self, function: Callable[..., Any], **more: Any) -> Any:
        return function(*self.args, **self.kwargs, **more)

    def names(self, launch: Callable[..., Any]) -> list[str]:
        """What the launcher calls each leaf."""
        parameters = list(inspect.signature(launch).parameters)
        names = []
        for (side, key, *rest), _ in pytree.tree_flatten_with_path((self.args, self.kwargs))[0]:
            name = parameters[min(key.idx, len(parameters) - 1)] if side.idx == 0 else key.key  # type: ignore[attr-defined]
            names.append(f"{name}{pytree.keystr(tuple(rest))}")
        return names

    def guarded(self) -> Self:
        return self._copy(guarded_copy, GUARD_BYTES)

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
        leaves = [(dtypes or {}).get(v, v) if isinstance(v, torch.dtype) else v for v in self.leaves]
        buffers: dict[int, torch.Tensor] = {}
        owners: dict[tuple[int, torch.dtype], int] = {}
        for i, tensor in self.tensors.items():
            storage = tensor.untyped_storage()
            owner = owners.setdefault((storage.data_ptr(), tensor.dtype), i)
            if owner == i:
                buffers[i] = convert(
                    tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
                )
            offset = tensor.storage_offset() + margin_bytes // tensor.itemsize
            leaves[i] = buffers[owner].as_strided(tensor.shape, tensor.stride(), offset)
        copy = type(self)(*pytree.tree_unflatten(leaves, self._structure))
        copy.buffers = buffers
        return copy


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(bits(first), bits(second))
