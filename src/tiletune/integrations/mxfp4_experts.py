"""gpt-oss's experts with their weights in four bits."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tiletune.autotune.values.errors import InputError
from tiletune.kernels.experts.api import experts
from tiletune.kernels.experts.schema import CLAMPED_SWIGLU
from tiletune.kernels.formats.fields import MXFP4_BLOCK
from tiletune.kernels.formats.mxfp4 import MXFP4

BACK_END = "tiletune"
_HALVES = (torch.bfloat16, torch.float16)


class Mxfp4Experts(torch.nn.Module):
    """It starts with the checkpoint's parameters. `pack` trades them for operands, in a layout of their own.

    A state dict has the checkpoint's layout again, on the CPU, so that saving takes no more of the GPU.
    """

    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.config, self.alpha, self.limit = plain.config, plain.alpha, plain.limit
        self.num_experts, self.packed = plain.num_experts, dict[str, MXFP4]()
        self._shapes: dict[str, dict[str, tuple[int, ...]]] = {}
        for name in ("gate_up_proj", "down_proj"):
            count, k, n = getattr(plain, name).shape
            scales = count, n, k // MXFP4_BLOCK
            self._shapes[name] = {f"{name}_blocks": (*scales, MXFP4_BLOCK // 2), f"{name}_scales": scales}
            for key, shape in self._shapes[name].items():
                empty = torch.empty(shape, dtype=torch.uint8, device="meta")
                self.register_parameter(key, torch.nn.Parameter(empty, requires_grad=False))
            self.register_parameter(f"{name}_bias", getattr(plain, f"{name}_bias"))

    def pack(self, path: str) -> None:
        for key, parameter in self.named_parameters():
            if not getattr(parameter, "_is_hf_initialized", False):
                raise InputError(f"the checkpoint has no {path}.{key} of shape {list(parameter.shape)}")
        for name, keys in self._shapes.items():
            self.packed[name] = MXFP4(*(getattr(self, key).data for key in keys))
            for key in keys:
                delattr(self, key)

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        if self.config._experts_implementation != BACK_END:
            raise InputError(
                f"these MXFP4 experts were loaded for {BACK_END}, and no other back end reads them: "
                f"load the model again for {self.config._experts_implementation}"
            )
        own = self.down_proj_bias.dtype
        dtype = own if own in _HALVES else torch.bfloat16
        out = experts(
            hidden_states.to(dtype),
            self.packed["gate_up_proj"],
            self.packed["down_proj"],
            router_indices,
            routing_weights,
            activation=CLAMPED_SWIGLU,
            interleaved=True,
            gate_up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            alpha=self.alpha,
            limit=self.limit,
        )
        return out.to(hidden_states.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The weights go where the biases go, and are never cast."""
        super()._apply(fn, recurse)
        self.packed = {name: weights.to(self.down_proj_bias.device) for name, weights in self.packed.items()}
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weights in self.packed.items():
            for key, part in zip(self._shapes[name], weights.unpack(), strict=True):
                destination[prefix + key] = part if part.is_meta else part.cpu()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest, given = dict(state_dict), {}
        for name in self.packed:
            shapes = {prefix + key: shape for key, shape in self._shapes[name].items()}
            parts = {key: rest.pop(key) for key in shapes if key in rest}
            if not parts:
                missing_keys += shapes
            elif {key: (part.dtype, part.shape) for key, part in parts.items()} == {
                key: (torch.uint8, shape) for key, shape in shapes.items()
            }:
                given[name] = parts.values()
            else:
                error_msgs.append(f"{prefix}{name} takes both of these, in uint8: {shapes}")
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        for name, found in given.items():
            self.packed[name] = MXFP4(*(part.to(self.down_proj_bias.device, copy=True) for part in found))
