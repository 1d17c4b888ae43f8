"""Tensors with the sizes, strides and dtype of a plain one, whose values are not in their memory."""

import torch


class Tagged(torch.Tensor):
    """A subclass that changes nothing."""


class Opaque(torch.Tensor):
    """Stands for a quantised weight: it has no memory, and knows no operator of ours."""

    def __new__(cls, like):
        return cls._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def negated(x):
    """The same values, as `z.conj().imag` would hold them."""
    return torch._neg_view(-x)


def freed(x):
    """As FSDP leaves a weight. The view starts past its storage's start, so its address is not 0."""
    view = x.new_empty(x.numel() + 16)[16:].view(x.shape)
    view.untyped_storage().resize_(0)
    return view


REFUSED = {
    "negated": negated,
    "freed": freed,
    "zero": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    "functional": torch._to_functional_tensor,
    "sparse": torch.Tensor.to_sparse,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "opaque": Opaque,
}
