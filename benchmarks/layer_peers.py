"""How each peer runs an expert layer. A peer that is not installed raises ImportError.

Each takes a `Layer`, and returns a `Contender`. Weights are put into the peer's own order beforehand.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tiletune.kernels.experts import reference
from tiletune.kernels.experts.layer import Layer

# block_m, block_n, block_k, warps and stages, by the most rows that an expert gets on average.
_TILES = {
    10: [
        (16, 64, 64, 4, 5),
        (16, 64, 128, 4, 4),
        (16, 128, 128, 4, 4),
        (16, 32, 256, 4, 3),
    ],
    250: [
        (64, 128, 64, 4, 4),
        (64, 128, 64, 8, 3),
        (64, 128, 128, 4, 4),
        (128, 128, 64, 8, 3),
        (128, 256, 64, 8, 4),
    ],
    2**31: [(128, 256, 64, 8, 4), (128, 256, 64, 8, 3)],
}


class Contender(NamedTuple):
    """`run` takes one setting from each list of `settings`. Their effects on its time are independent.

    `read` takes its result and those settings, and gives the rows as the reference has them. It is not timed.
    """

    run: Callable[..., torch.Tensor]
    settings: Sequence[Sequence[Any]] = ()
    read: Callable[..., torch.Tensor] = lambda result, *_: result


def _tiles(layer: Layer) -> list[tuple[int, int, int, int, int]]:
    return next(tiles for most, tiles in _TILES.items() if layer.ids.numel() <= most * layer.down.shape[0])


def import_vllm() -> None:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    import vllm  # noqa: F401


def transformers(layer: Layer) -> Contender:
    from transformers.integrations.moe import grouped_mm_experts_forward

    module = SimpleNamespace(
        gate_up_proj=layer.gate_up,
        down_proj=layer.down,
        gate_up_proj_bias=layer.gate_up_bias,
        down_proj_bias=layer.down_bias,
        num_experts=len(layer.down),
        has_gate=True,
        has_bias=layer.down_bias is not None,
        has_post_expert_norm=False,
        is_transposed=False,
        _is_expert_parallel=False,
        _apply_gate=lambda rows: reference.activate(rows, layer),
    )
    return Contender(lambda: grouped_mm_experts_forward(module, layer.x, layer.ids, layer.weights))


def vllm(layer: Layer) -> Contender:
    import_vllm()
    from vllm.model_executor.layers.fused_moe import activation, config, override_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    operands = layer.x, layer.gate_up, layer.down, layer.weights.float(), layer.ids.int()
    kind = activation.MoEActivation("swigluoai" if layer.interleaved else layer.activation)
    biases = config.biased_moe_quant_config(layer.gate_up_bias, layer.down_bias)

    def call(tile: tuple[int, ...] | None) -> torch.Tensor:
        names = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages", "GROUP_SIZE_M"
        with override_config(dict(zip(names, tile, strict=True))) if tile else contextlib.nullcontext():
            return fused_experts(*operands, activation=kind, quant_config=biases)

    return Contender(call, [[None, *((*tile, 16 if tile[0] > 64 else 1) for tile in _tiles(layer))]])


@triton.jit
def _silu_of_pairs(sums: tl.tensor) -> tl.tensor:
    gate, up = sums.reshape(sums.shape[0], sums.shape[1] // 2, 2).split()
    return gate * tl.sigmoid(gate) * up


def import_triton_kernels() -> None:
    """The release with `matmul_ogs` and `routing`, which vLLM also ships."""
    with contextlib.suppress(ImportError):
        import_vllm()
        from vllm.utils import import_utils

        import_utils.import_triton_kernels()


def multiply(tile: Any, *operands: Any, **options: Any) -> torch.Tensor:
    """A tile is one of _TILES, whether it persists, its epilogue's pieces, and perhaps the parts of K."""
    from triton_kernels.matmul_ogs import matmul_ogs
    from triton_kernels.matmul_ogs_details import opt_flags

    opt_flags._opt_flags = None
    if tile:
        *sizes, persistent, pieces, parts = (*tile, 1)[:8]
        opt_flags.set_opt_flags(
            opt_flags.OptFlags(*sizes, 8, 1, None, parts, persistent, False, 0, pieces, None, {})
        )
    return matmul_ogs(*operands, **options)


def triton_kernels(layer: Layer, multiply: Callable[..., torch.Tensor] = multiply) -> Contender:
    import_triton_kernels()
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation
    from triton_kernels.routing import routing
    from triton_kernels.swiglu import swiglu_fn

    def in_pairs(rows: torch.Tensor) -> torch.Tensor:
        return rows if layer.interleaved else torch.stack(rows.chunk(2, 1), 2).flatten(1, 2)

    up = in_pairs(layer.gate_up).mT
    up_bias = None if layer.gate_up_bias is None else in_pairs(layer.gate_up_bias).float()
    down_bias = None if layer.down_bias is None else layer.down_bias.float()
    gate = FusedActivation(FnSpecs("silu_of_pairs", _silu_of_pairs, ()), (), 2)
    if layer.interleaved:
        gate = FusedActivation(
            FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (layer.alpha, layer.limit), 2
        )
    # Its router takes the chosen experts, but makes their weights itself. In 16 bits its shifts overflow.
    logits = layer.x.new_zeros(len(layer.x), layer.down.shape[0], dtype=torch.float32)
    logits, ids = logits.scatter_(1, layer.ids, layer.weights.float().log()), layer.ids.int()

    def call(first: Any, second: Any) -> torch.Tensor:
        data, gather, scatter = routing(logits, ids.shape[1], expt_indx=ids)
        inner = multiply(first, layer.x, up, up_bias, data, gather_indx=gather, fused_activation=gate)
        return multiply(
            second, inner, layer.down.mT, down_bias, data, scatter_indx=scatter, gammas=data.gate_scal
        )

    tiled = [(*tile, False, 1) for tile in _tiles(layer)]
    persistent = [(*tile, True, 4 if tile[1] == 256 else 1) for tile in _tiles(layer) if tile[0] > 16]
    return Contender(call, [[None, *tiled], [None, *tiled, *persistent]])


PEERS = {"transformers": transformers, "vLLM": vllm, "triton_kernels": triton_kernels}
