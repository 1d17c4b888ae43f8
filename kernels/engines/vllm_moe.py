"""vLLM's `fused_moe_kernel`, launched as its `TritonExperts` launches it."""

import contextlib
import functools
import inspect
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl

from tiletune.autotune.declare import runtime
from tiletune.autotune.engines.engine import FileEntry, FileLayout
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.engines import candidates, schema
from tiletune.kernels.engines.declaring import declare, range_ends
from tiletune.kernels.engines.engine import VLLM
from tiletune.kernels.engines.entries import config_of
from tiletune.kernels.engines.installed import Package
from tiletune.kernels.engines.layer import Layer, Results, make_layer
from tiletune.kernels.engines.loader import Loader, Table, block_of, dtype_name
from tiletune.kernels.engines.routing import Blocks, sort_into_blocks

_PACKAGE = Package("vllm", "vLLM", tested="0.36.0")
_LEAST_SORTED_HIDDEN = 4096


@functools.cache
def _moe() -> ModuleType:
    calls = {
        "invoke_fused_moe_triton_kernel": "A B C A_scale B_scale topk_weights sorted_token_ids expert_ids "
        "num_tokens_post_padded mul_routed_weight top_k config compute_type use_fp8_w8a8 use_int8_w8a8 "
        "use_int8_w8a16 use_int4_w4a16 per_channel_quant block_shape B_bias",
        "_prepare_expert_assignment": "topk_ids config num_tokens top_k_num global_num_experts expert_map",
        "get_moe_configs": "E N dtype block_n block_k",
        "get_config_file_name": "E N dtype block_shape",
        "get_default_config": "M E N K topk dtype block_shape",
        "fused_moe_kernel": "",
        "moe_align_block_size": "",
        "current_platform": "",
    }
    return _PACKAGE.module("model_executor.layers.fused_moe.fused_moe", calls)


def _has_tma() -> bool:
    """Older releases have no USE_TMA, and read no down file."""
    return "A_is_sorted" in inspect.signature(_moe().invoke_fused_moe_triton_kernel).parameters


def _may_read_down_file(layer: Shape) -> bool:
    return _has_tma() and layer.get("block") == (128, 128)


def _uses_down_file(layer: Shape) -> bool:
    """As far as the layer settles it. The second GEMM then reads sorted rows by TMA."""
    return (
        _may_read_down_file(layer)
        and layer["down_file"]
        and (layer["gated"], layer["ep"], layer["dtype"]) == (True, 1, "bf16")
        and layer["hidden"] >= _LEAST_SORTED_HIDDEN
        and layer["width"] % 128 == 0
        and not runtime.INTERPRETING
        and _moe().current_platform.is_cuda()
        and _moe().current_platform.is_device_capability(90)
        and _PACKAGE.module("utils.deep_gemm", {"is_deep_gemm_e8m0_used": ""}).is_deep_gemm_e8m0_used()
    )


def _blocks(shape: Shape, ids: torch.Tensor, block_rows: int) -> Blocks:
    """vLLM itself decides whether the slots are too few to be worth sorting."""
    slots, experts = ids.numel(), shape["experts"] * shape["ep"]
    capacity = slots + experts * (block_rows - 1)
    capacity = min(capacity, slots * block_rows) if slots < experts else capacity

    def align(*_: Any, **__: Any) -> Blocks:
        return sort_into_blocks(ids, block_rows, capacity, keep_remote=False)

    with mock.patch.object(_moe(), "moe_align_block_size", align):
        assignment = _moe()._prepare_expert_assignment(
            topk_ids=ids,
            config={"BLOCK_SIZE_M": block_rows},
            num_tokens=shape["tokens"],
            top_k_num=shape["top_k"],
            global_num_experts=experts,
            expert_map=None if shape["ep"] == 1 else torch.arange(experts),
        )
    return Blocks(*assignment)


def _inputs(device: torch.device, **fields: Any) -> tuple[Layer]:
    shape = schema.VLLM.parse(fields)
    return (make_layer(shape, device, functools.partial(_blocks, shape), _uses_down_file(shape)),)


def launch(layer: Layer, **knobs: Any) -> Results:
    shape, (main, down) = layer.shape, VLLM.entries(Config(knobs))
    height, is_fp8 = main["BLOCK_SIZE_M"], shape["fp8"] != "none"
    blocks = layer.blocks_of(height)
    is_sorted = (
        down.pop("USE_TMA")
        and height in layer.sorted_rows
        and height % 16 == 0
        and shape["hidden"] % down["BLOCK_SIZE_N"] == 0
    )
    rows = layer.sorted_rows[height] if is_sorted else layer.down.rows
    up = layer.result_of(layer.up, len(rows.values), 1) if is_sorted else layer.result_of(layer.up)
    out = layer.result_of(layer.down)
    invoke = functools.partial(
        _moe().invoke_fused_moe_triton_kernel,
        sorted_token_ids=blocks.slots,
        expert_ids=blocks.experts,
        num_tokens_post_padded=blocks.used_rows,
        compute_type=tl.bfloat16 if is_fp8 else layer.compute_type,
        use_fp8_w8a8=is_fp8,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=shape["fp8"] == "channel",
        block_shape=block_of(shape),
    )
    invoke(
        A=layer.up.rows.values,
        A_scale=layer.up.rows.scales,
        B=layer.up.weights.values,
        B_scale=layer.up.weights.scales,
        B_bias=layer.up.bias,
        C=up,
        topk_weights=None,
        mul_routed_weight=False,
        top_k=shape["top_k"],
        config=main,
        **({"C_is_sorted": True} if is_sorted else {}),
    )
    invoke(
        A=rows.values,
        A_scale=rows.scales,
        B=layer.down.weights.values,
        B_scale=layer.down.weights.scales,
        B_bias=layer.down.bias,
        C=out,
        topk_weights=layer.routing_weights,
        mul_routed_weight=True,
        top_k=1,
        config=down if is_sorted else main,
        **({"A_is_sorted": True} if is_sorted else {}),
    )
    return Results(up, out, layer.ids, blocks.row_of_slot if is_sorted else None)


class _Loader(Loader):
    engine = VLLM

    def _module(self) -> ModuleType:
        return _moe()

    def _kernel(self) -> Any:
        return _moe().fused_moe_kernel

    def _outside_a_server(self, device_name: str | None) -> contextlib.AbstractContextManager[Any]:
        if device_name is None:
            return contextlib.nullcontext()
        return mock.patch.object(_moe().current_platform, "get_device_name", lambda *_, **__: device_name)

    def _tables(self, layer: Shape) -> tuple[Table, Table]:
        block_n, block_k = layer.get("block", (0, 0))
        read = functools.partial(
            _moe().get_moe_configs,
            E=layer["experts"],
            N=layer["width"],
            dtype=dtype_name(layer),
            block_n=block_n,
            block_k=block_k,
        )
        return read(), read(down_moe=True) if _uses_down_file(layer) else None

    def _default(self, shape: Shape) -> FileEntry:
        return _moe().get_default_config(
            M=shape["tokens"],
            E=shape["experts"],
            N=shape["width"],
            K=shape["hidden"],
            topk=shape["top_k"],
            dtype=dtype_name(shape),
            block_shape=block_of(shape),
        )

    def _layout(self, layer: Shape) -> FileLayout:
        name = _moe().get_config_file_name(
            E=layer["experts"], N=layer["width"], dtype=dtype_name(layer), block_shape=block_of(layer)
        )
        down = [f"{name.removesuffix('.json')}_down.json"] if _may_read_down_file(layer) else []
        return FileLayout(
            (name, *down), triton.__version__, Path(inspect.getfile(_moe())).with_name("configs")
        )

    def _config(self, main: Any, down: Any) -> Config:
        is_unused = isinstance(down, dict) and not down.get("USE_TMA")
        return config_of(main, None if is_unused else down, usual_tma=VLLM.usual_tma, ignored=["SPLIT_K"])


def _tma_choices(shape: Shape, device: Device) -> list[dict[str, bool]]:
    matters = _has_tma() and "block" in shape and device.arch.startswith(("sm_9", "sm_10"))
    return [{"USE_TMA": True}, {"USE_TMA": False}] if matters else [{"USE_TMA": True}]


def _down_tiles(shape: Shape, device: Device, leader: Config) -> list[dict[str, Any]]:
    height, ids = leader["BLOCK_SIZE_M"], torch.zeros(shape["tokens"], shape["top_k"], dtype=torch.int32)
    if not _uses_down_file(shape) or height % 16 or _blocks(shape, ids, height).slots is None:
        return []
    tiles = candidates.tiles(shape, device, [candidates.down_sides(shape)], [height])
    return [tile.knobs("down_") | {"down_USE_TMA": True} for tile in tiles if shape["hidden"] % tile.n == 0]


def _also_check(shape: Shape) -> list[dict[str, Any]]:
    """A server with LoRA, or without DeepGEMM, runs both GEMMs with the main entry."""
    return range_ends(shape) + ([{"down_file": False}] if _uses_down_file(shape) else [])


LOADER = _Loader()
VLLM_MOE = declare(
    launch, _inputs, LOADER, _tma_choices, [_down_tiles], _also_check, _PACKAGE.release(_moe())
)
