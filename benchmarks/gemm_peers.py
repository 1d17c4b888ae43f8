"""How each peer multiplies by bf16, FP8 or MXFP4 weights. One that is not installed raises ImportError.

Whatever a peer needs beforehand is left out of its time: repacked weights, padded groups, lists of tiles.
"""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import layer_peers
import torch
import triton.language as tl
from layer_peers import Contender
from torch import Tensor
from torch.nn.functional import pad

from tiletune.kernels.engines.routing import Blocks, sort_into_blocks
from tiletune.kernels.experts.layer import Layer
from tiletune.kernels.formats.mxfp4 import MXFP4
from tiletune.kernels.gemm.tuning import baselines

_FEW_ROWS, _MANY_ROWS = 10, 250  # that a group has on average
_FILLING_RESULTS = 132 * 128 * 128  # a wide tile for each multiprocessor
_MASKED = "masked"
_VLLM_KNOBS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
_UNIT_SCALE = 127


class Product(NamedTuple):
    """`a` is [M,K], and its groups have `ms` rows. `weights` are [G,N,K]."""

    a: Any
    weights: Any
    ms: Sequence[int]

    def sorted_into(self, height: int) -> Blocks:
        """Each group padded to a multiple of `height`."""
        groups = torch.repeat_interleave(torch.tensor(self.ms))
        blocks = sort_into_blocks(groups, height, sum(_up_to(m, height) for m in self.ms), keep_remote=False)
        return Blocks(*(part.to(self.a.device) for part in blocks))

    def result(self, *sizes: int) -> Tensor:
        return torch.empty(sizes, dtype=torch.bfloat16, device=self.a.device)


def _up_to(size: int, step: int) -> int:
    return size + -size % step


def _by_load(rows: int, groups: int, few: list[Any], some: list[Any], many: list[Any]) -> list[Any]:
    return few if rows <= _FEW_ROWS * groups else some if rows <= _MANY_ROWS * groups else many


def deepgemm(product: Product) -> Contender:
    """A setting is the multiple to which the groups are padded, or its masked layout of equal groups."""
    if importlib.util.find_spec(name := "deep_gemm") is None:
        layer_peers.import_vllm()
        name = "vllm.third_party.deep_gemm"
    library, (a, weights, ms) = importlib.import_module(name), product
    if (is_plain := isinstance(a, Tensor)) and (short := -a.shape[1] % 64):
        a, weights = pad(a, (0, short)), pad(weights, (0, short))
    b, kind = (weights, "bf16") if is_plain else ((weights.values, weights.scales), "fp8")
    masked, contiguous = (
        getattr(library, f"m_grouped_{kind}_gemm_nt_{way}") for way in (_MASKED, "contiguous")
    )
    (groups, n, _), most = weights.shape, _up_to(max(ms), 128)
    settings = _by_load(sum(ms), groups, [64, 128, 16, _MASKED], [128, 64, 32, _MASKED], [128, 256])
    blocks = {height: product.sorted_into(height) for height in settings if height != _MASKED}
    places = {height: each.row_of_slot for height, each in blocks.items()}
    places[_MASKED] = torch.cat([torch.arange(m) + g * most for g, m in enumerate(ms)]).to(a.device)
    counts = torch.tensor(ms, dtype=torch.int32).to(a.device)

    @functools.cache
    def prepared(setting: Any) -> tuple[Any, Tensor, Tensor]:
        rows = (groups, most) if setting == _MASKED else blocks[setting].slots.shape

        def spread(x: Tensor) -> Tensor:
            padded = x.new_zeros(*rows, x.shape[1])
            padded.flatten(0, -2)[places[setting]] = x
            return padded

        layout = counts
        if setting != _MASKED:
            slots, owners, *_ = blocks[setting]
            layout = torch.where(slots < sum(ms), owners.repeat_interleave(setting), -1)
        out = product.result(*rows, n)
        if is_plain:
            return spread(a), out, layout
        values = spread(a.values.view(torch.uint8)).view(a.values.dtype)
        return (values, library.get_mn_major_tma_aligned_tensor(spread(a.scales))), out, layout

    def run(setting: Any) -> Tensor:
        rows, out, layout = prepared(setting)
        if setting == _MASKED:
            masked(rows, b, out, layout, sum(ms) // sum(map(bool, ms)))
        else:
            library.set_mk_alignment_for_contiguous_layout(setting)
            contiguous(rows, b, out, layout)
        return out

    return Contender(run, [settings], lambda out, setting: out.flatten(0, -2)[places[setting]])


def vllm(product: Product) -> Contender:
    """Its Triton kernel. A setting has the values of _VLLM_KNOBS."""
    layer_peers.import_vllm()
    from vllm.model_executor.layers.fused_moe.fused_moe import invoke_fused_moe_triton_kernel

    a, weights, ms = product
    few = [(16, 64, 1, 4, 3), (16, 64, 1, 4, 4), (16, 64, 1, 4, 6), (16, 128, 1, 4, 3), (16, 128, 1, 4, 4)]
    few += [(16, 32, 1, 4, 5), (16, 256, 1, 8, 3)]
    some = [(16, 128, 16, 4, 3), (32, 128, 1, 4, 3), (32, 64, 1, 4, 4), (64, 128, 1, 4, 4)]
    some += [(64, 128, 32, 4, 3), (64, 64, 16, 4, 4)]
    many = [(64, 128, 16, 4, 4), (64, 128, 1, 4, 3), (64, 128, 32, 4, 3), (128, 128, 16, 8, 4)]
    tiles = [(m, n, 128, *rest) for m, n, *rest in _by_load(sum(ms), len(ms), few, some, many)]
    blocks, out = functools.cache(product.sorted_into), product.result(sum(ms), 1, weights.shape[1])

    def run(tile: tuple[int, ...]) -> Tensor:
        slots, experts, used_rows, _ = blocks(tile[0])
        invoke_fused_moe_triton_kernel(
            A=a.values,
            B=weights.values,
            C=out,
            A_scale=a.scales,
            B_scale=weights.scales,
            topk_weights=None,
            sorted_token_ids=slots,
            expert_ids=experts,
            num_tokens_post_padded=used_rows,
            mul_routed_weight=False,
            top_k=1,
            config=dict(zip(_VLLM_KNOBS, tile, strict=True)),
            compute_type=tl.bfloat16,
            use_fp8_w8a8=True,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=list(weights.block),
        )
        return out[:, 0]

    return Contender(run, [tiles])


def in_torch(product: Product) -> Contender:
    """A setting is the name of one of the tuner's baselines."""
    a, weights, ms = product
    offs = torch.tensor(ms).cumsum(0).to(a.device, torch.int32)
    calls = {name: way.prepare(a, weights.mT, offs) for name, way in baselines.GROUPED.items()}
    return Contender(lambda name: calls[name](), [[name for name, call in calls.items() if call]])


def _plain_ogs_tiles(rows: int, groups: int, n: int) -> list[Any]:
    """As `layer_peers.multiply` takes them. None is the library's own choice."""
    few = [(16, 64, 128, 4, 5), (16, 128, 128, 4, 4), (16, 32, 256, 4, 4), (16, 64, 256, 4, 4)]
    few += [(16, 32, 128, 4, 6), (16, 128, 64, 4, 5), (16, 64, 128, 4, 5, False, 1, 2)]
    widest = [(128, 256, 64, 8, 4), (128, 256, 64, 8, 4, True, 4), (128, 128, 64, 8, 3)]
    some = [(32, 128, 128, 4, 3), (64, 128, 64, 4, 4), (64, 64, 64, 4, 5), (64, 128, 128, 4, 4, True, 1)]
    some += [(128, 128, 64, 8, 5, True, 1), *widest]
    many = [(128, 256, 64, 8, 3, True, 1), (128, 128, 64, 4, 3), *widest]
    narrow = [
        (32, 64, 128, 4, 5),
        (64, 32, 128, 4, 6),
        (64, 32, 128, 4, 6, True, 1),
        (64, 64, 128, 4, 6, True, 1),
    ]
    tiles = _by_load(rows, groups, few, some + narrow * (rows * n < _FILLING_RESULTS), many)
    return [None, *(tile if len(tile) > 5 else (*tile, False, 1) for tile in tiles)]


def _ogs_tiles(rows: int, groups: int) -> list[Any]:
    """The same for MXFP4."""
    few = [(16, 128, 128, 4, 3), (16, 128, 128, 4, 5), (16, 128, 256, 4, 3), (16, 128, 64, 4, 5)]
    few += [(16, 256, 128, 8, 3), (16, 256, 256, 8, 3)]
    widths = [(128, 128, 4, 3), (128, 64, 4, 4), (256, 128, 8, 3)]
    some = [(m, *rest) for m in (32, 64, 128) for rest in widths]
    many = [(128, *rest) for rest in (*widths, (256, 64, 8, 4))]
    split = [(16, 128, 128, 4, 4, False, 1, parts) for parts in (2, 4) if rows <= 8]
    return [None, *((*tile, False, 1) for tile in _by_load(rows, groups, few, some, many)), *split]


def _ogs_multiply(*stacks: MXFP4) -> Callable[..., Tensor]:
    """`layer_peers.multiply` for these weights, in the library's layout for Hopper."""
    layer_peers.import_triton_kernels()
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    repacked = {}
    for stack in stacks:
        blocks, scales = stack.unpack()
        codes = wrap_torch_tensor(blocks.flatten(-2).mT, dtype=FP4)
        # Its kernel reads the scales of whole tiles.
        scales = pad(scales, (0, -scales.shape[2] % 16, 0, -scales.shape[1] % 256)).mT
        by_warps = {
            warps: convert_layout(wrap_torch_tensor(scales), HopperMXScaleLayout, mx_axis=1, num_warps=warps)
            for warps in (4, 8)
        }
        repacked[stack.data_ptr()] = convert_layout(codes, HopperMXValueLayout, mx_axis=1), by_warps

    def multiply(tile: Any, rows: Tensor, weights: MXFP4, *operands: Any, **options: Any) -> Tensor:
        codes, by_warps = repacked[weights.data_ptr()]
        precision = PrecisionConfig(weight_scale=by_warps[tile[3] if tile else 8])
        opt_flags.update_opt_flags_constraints({} if tile else {"split_k": 1})  # as vLLM runs it
        try:
            return layer_peers.multiply(tile, rows, codes, *operands, precision_config=precision, **options)
        finally:
            opt_flags.reset_opt_flags_constraints()

    return multiply


def triton_kernels(product: Product) -> Contender:
    a, weights, ms = product
    layer_peers.import_triton_kernels()
    from triton_kernels.routing import ExptData, RoutingData, compute_expt_data_torch

    def moved(part: Any) -> Any:
        return (
            {key: moved(each) for key, each in part.items()} if isinstance(part, dict) else part.to(a.device)
        )

    lists = compute_expt_data_torch(torch.tensor(ms, dtype=torch.int32), len(ms), sum(ms))
    lists = ExptData(**moved(vars(lists)))
    routing = RoutingData(None, lists.hist, len(ms), 1, lists)
    if isinstance(weights, MXFP4):
        multiply, b, tiles = _ogs_multiply(weights), weights, _ogs_tiles(sum(ms), len(ms))
    else:
        multiply, b = layer_peers.multiply, weights.mT
        tiles = _plain_ogs_tiles(sum(ms), len(ms), weights.shape[1])
    return Contender(lambda tile: multiply(tile, a, b, None, routing), [tiles])


def triton_kernels_layer(layer: Layer) -> Contender:
    whole = layer_peers.triton_kernels(layer, _ogs_multiply(layer.gate_up, layer.down))
    return whole._replace(settings=[_ogs_tiles(layer.ids.numel(), layer.down.shape[0])] * 2)


def _for_marlin(weights: MXFP4, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Codes and scales in Marlin's order, padded to [n,k]."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test

    order, codes, powers = marlin_utils_test.get_weight_perm(4).to(weights.device), [], []
    for blocks, scales in zip(*weights.unpack(), strict=True):
        nibbles = torch.stack([blocks & 15, blocks >> 4], -1).flatten(1)
        nibbles = pad(nibbles, (0, k - nibbles.shape[1], 0, n - len(nibbles)))
        pairs = marlin_utils_test.marlin_permute_weights(nibbles.T, k, n, order).unflatten(1, (-1, 2))
        codes.append(pairs[..., 0] + 16 * pairs[..., 1])
        scales = pad(scales, (0, k // 32 - scales.shape[1], 0, n - len(scales)), value=_UNIT_SCALE)
        powers.append(marlin_utils.marlin_permute_scales(scales.T, k, n, 32))
    crossed = torch.stack(powers).unflatten(2, (-1, 2, 2)).mT.flatten(2)
    return torch.stack(codes).view(torch.int32), crossed.view(torch.float8_e8m0fnu)


def marlin(product: Product) -> Contender:
    """A setting is the rows of a block, and the multiples to which N and K are padded."""
    layer_peers.import_vllm()
    from vllm._custom_ops import moe_wna16_marlin_gemm
    from vllm.scalar_type import scalar_types

    (a, weights, ms), (_, n, k) = product, product.weights.shape
    blocks, packed = (
        functools.cache(product.sorted_into),
        functools.cache(functools.partial(_for_marlin, weights)),
    )
    rows = functools.cache(lambda depth: pad(a, (0, depth - k)))
    locks = 4 * torch.cuda.get_device_properties(a.device).multi_processor_count
    # Releases differ in which of these they have.
    unused = dict.fromkeys(["b_bias", "a_scales", "global_scale", "b_qzeros", "g_idx", "perm"])
    unused |= {"is_k_full": True}
    multiply = functools.partial(
        moe_wna16_marlin_gemm,
        **{
            name: unused[name] for name in inspect.signature(moe_wna16_marlin_gemm).parameters.keys() & unused
        },
        workspace=a.new_zeros(locks, dtype=torch.int32),
        topk_weights=a.new_ones(len(a), 1, dtype=torch.float32),
        top_k=1,
        mul_topk_weights=False,
        b_q_type=scalar_types.float4_e2m1f,
        size_m=len(a),
        use_atomic_add=False,
        use_fp32_reduce=True,
        is_zp_float=False,
    )

    def run(setting: tuple[int, int, int]) -> Tensor:
        height, width, depth = setting[0], _up_to(n, setting[1]), _up_to(k, setting[2])
        (codes, scales), (slots, experts, used_rows, _) = packed(width, depth), blocks(height)
        out = multiply(
            input=rows(depth),
            output=product.result(len(a), width),
            b_qweight=codes,
            b_scales=scales,
            sorted_token_ids=slots,
            expert_ids=experts,
            num_tokens_past_padded=used_rows,
            moe_block_size=height,
            size_n=width,
            size_k=depth,
        )
        return out[:, :n]

    heights = _by_load(len(a), len(ms), [8, 16], [32, 48, 64], [64])
    return Contender(run, [[(height, *sides) for height in heights for sides in ((256, 128), (128, 64))]])


# By the kernel and the kind of its weights.
PEERS: dict[tuple[str, str], dict[str, Callable[[Any], Contender]]] = {
    ("grouped_gemm", "plain"): {"DeepGEMM": deepgemm, "triton_kernels": triton_kernels, "torch": in_torch},
    ("grouped_gemm", "fp8"): {"DeepGEMM": deepgemm, "vLLM": vllm},
    ("grouped_gemm", "mxfp4"): {"triton_kernels": triton_kernels, "Marlin": marlin},
    ("experts", "mxfp4"): {"triton_kernels": triton_kernels_layer},
}
