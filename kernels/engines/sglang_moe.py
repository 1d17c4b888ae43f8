"""SGLang's `fused_moe_kernel`, launched as its Triton runner launches it."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton

from tiletune.autotune.engines.engine import FileEntry, FileLayout
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.kernels.engines import candidates, schema
from tiletune.kernels.engines.declaring import declare, range_ends
from tiletune.kernels.engines.engine import SGLANG
from tiletune.kernels.engines.entries import config_of, down_entry, main_entry
from tiletune.kernels.engines.installed import Package
from tiletune.kernels.engines.layer import Layer, Operand, Results, make_layer
from tiletune.kernels.engines.loader import Loader, Table, block_of, dtype_name
from tiletune.kernels.engines.routing import Blocks, sort_into_blocks

_PACKAGE = Package("sglang", "SGLang", tested="1.0.1")
_TMA_ALIGNMENT_BYTES = 16


@functools.cache
def _kernels() -> ModuleType:
    calls = {
        "invoke_fused_moe_kernel": "A B bias C A_scale B_scale B_zp topk_weights topk_ids sorted_token_ids "
        "expert_ids num_tokens_post_padded mul_routed_weight top_k config compute_type use_fp8_w8a8 "
        "use_int8_w8a8 use_int8_w8a16 use_int4_w4a16 per_channel_quant block_shape a_use_tma b_use_tma "
        "c_sorted filter_expert router_topk",
        "fused_moe_kernel": "",
        "scaled_fp8_quant": "",
        "clear_b_tma_desc_cache": "",
    }
    return _PACKAGE.module("kernels.ops.moe.fused_moe_triton_kernels", calls)


@functools.cache
def _configs() -> ModuleType:
    calls = {
        "get_moe_configs": "E N dtype block_n block_k per_channel_quant down_moe",
        "get_config_file_name": "E N dtype block_shape per_channel_quant down_moe",
        "get_default_config": "M E N K topk dtype is_marlin block_shape",
        "get_exec": "",
        "get_device_name": "",
    }
    return _PACKAGE.module("srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config", calls)


def _is_aligned(shape: Shape, length: int) -> bool:
    return length * (2 if shape["fp8"] == "none" else 1) % _TMA_ALIGNMENT_BYTES == 0


def _can_sort_rows(shape: Shape) -> bool:
    """The kernel finds a sorted row's scale only where there is one for each block."""
    return shape["fp8"] in ("none", "block") and _is_aligned(shape, shape["width"])


def _padded_rows(shape: Shape, block_rows: int) -> int:
    """Other devices' slots count as one more expert's."""
    slots = shape["tokens"] * shape["top_k"]
    return slots + min(slots, shape["experts"] + 1) * (block_rows - 1)


def _blocks(shape: Shape, ids: torch.Tensor, block_rows: int) -> Blocks:
    capacity = -(-_padded_rows(shape, block_rows) // 4) * 4
    return sort_into_blocks(ids, block_rows, capacity, keep_remote=True)


def _inputs(device: torch.device, **fields: Any) -> tuple[Layer]:
    shape = schema.SGLANG.parse(fields)
    return (make_layer(shape, device, functools.partial(_blocks, shape), _can_sort_rows(shape)),)


def launch(layer: Layer, **knobs: Any) -> Results:
    shape, height, is_sorted = layer.shape, knobs["BLOCK_SIZE_M"], knobs["down_USE_TMA"]
    blocks, rows = layer.blocks_of(height), layer.down.rows
    if is_sorted:
        if height not in layer.sorted_rows:
            raise InputError(
                "TMA for the second GEMM needs aligned rows, no scales or scales by blocks, "
                f"and a BLOCK_SIZE_M of {schema.HEIGHTS[0]} to {schema.HEIGHTS[-1]}"
            )
        (values, scales), count = layer.sorted_rows[height], _padded_rows(shape, height)
        rows = Operand(values[:count], None if scales is None else scales[:count])
    up, out = layer.result_of(layer.up, len(rows.values)), layer.result_of(layer.down)
    invoke = functools.partial(
        _kernels().invoke_fused_moe_kernel,
        B_zp=None,
        topk_weights=layer.routing_weights,
        topk_ids=layer.ids,
        sorted_token_ids=blocks.slots,
        expert_ids=blocks.experts,
        num_tokens_post_padded=blocks.used_rows,
        compute_type=layer.compute_type,
        use_fp8_w8a8=shape["fp8"] != "none",
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=shape["fp8"] == "channel",
        block_shape=block_of(shape),
        filter_expert=shape["ep"] > 1,
    )
    # The invoker would quantise the rows itself, unless they have scales by blocks.
    with mock.patch.object(_kernels(), "scaled_fp8_quant", lambda values, scales, **_: (values, scales)):
        invoke(
            A=layer.up.rows.values,
            A_scale=layer.up.rows.scales,
            B=layer.up.weights.values,
            B_scale=layer.up.weights.scales,
            bias=layer.up.bias,
            C=up,
            mul_routed_weight=False,
            top_k=shape["top_k"],
            config=main_entry(knobs),
            b_use_tma=knobs["USE_TMA"] and _is_aligned(shape, shape["hidden"]),
            c_sorted=is_sorted,
        )
        invoke(
            A=rows.values,
            A_scale=rows.scales,
            B=layer.down.weights.values,
            B_scale=layer.down.weights.scales,
            bias=layer.down.bias,
            C=out,
            mul_routed_weight=True,
            top_k=1,
            config=down_entry(knobs),
            a_use_tma=is_sorted,
            b_use_tma=is_sorted,
            router_topk=shape["top_k"],
        )
    _kernels().clear_b_tma_desc_cache()  # it would keep the weights of every shape alive
    return Results(up, out, layer.ids, blocks.row_of_slot if is_sorted else None)


class _Loader(Loader):
    engine = SGLANG

    def _module(self) -> ModuleType:
        return _configs()

    def _kernel(self) -> Any:
        return _kernels().fused_moe_kernel

    @contextlib.contextmanager
    def _outside_a_server(self, device_name: str | None) -> Iterator[None]:
        settings = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
        naming: dict[str, Any] = {"get_device_name": lambda *_: device_name} if device_name else {}
        with mock.patch.multiple(_configs(), get_exec=lambda: settings, **naming):
            yield

    def _tables(self, layer: Shape) -> tuple[Table, Table]:
        block_n, block_k = layer.get("block", (0, 0))
        read = functools.partial(
            _configs().get_moe_configs, **_file_key(layer), block_n=block_n, block_k=block_k
        )
        return read(down_moe=False), read(down_moe=True)

    def _default(self, shape: Shape) -> FileEntry:
        return _configs().get_default_config(
            M=shape["tokens"],
            E=shape["experts"],
            N=shape["width"],
            K=shape["hidden"],
            topk=shape["top_k"],
            dtype=dtype_name(shape),
            is_marlin=False,
            block_shape=block_of(shape),
        )

    def _layout(self, layer: Shape) -> FileLayout:
        name = functools.partial(
            _configs().get_config_file_name, **_file_key(layer), block_shape=block_of(layer)
        )
        folder = f"configs/triton_{triton.__version__.replace('.', '_')}"
        names = tuple(f"{folder}/{name(down_moe=is_down)}" for is_down in (False, True))
        return FileLayout(
            names, triton.__version__, Path(inspect.getfile(_configs())).parent, hidden="configs"
        )

    def _config(self, main: Any, down: Any) -> Config:
        return config_of(main, down, usual_tma=SGLANG.usual_tma)


def _file_key(layer: Shape) -> dict[str, Any]:
    by_channel = layer["fp8"] == "channel"
    return {
        "E": layer["experts"],
        "N": layer["width"],
        "dtype": dtype_name(layer),
        "per_channel_quant": by_channel,
    }


def _tma_values(device: Device, is_possible: bool) -> tuple[bool, ...]:
    """Triton turns descriptors back into pointers where a device has no TMA."""
    has_tma = device.simulated or device.arch.startswith(("sm_9", "sm_1"))
    return (False, True) if has_tma and is_possible else (False,)


def _tma_choices(shape: Shape, device: Device) -> list[dict[str, bool]]:
    """For both GEMMs or neither. It gains little where the rows are few, and the refinements still try it."""
    is_tall = candidates.rows_per_expert(shape) >= 16
    return [
        {"USE_TMA": tma, "down_USE_TMA": tma and _can_sort_rows(shape)}
        for tma in _tma_values(device, is_tall and _is_aligned(shape, shape["hidden"]))
    ]


def _down_tiles(shape: Shape, device: Device, leader: Config) -> list[dict[str, Any]]:
    tiles = candidates.tiles(shape, device, [candidates.down_sides(shape)], [leader["BLOCK_SIZE_M"]])
    choices = _tma_values(device, _can_sort_rows(shape))
    return [tile.knobs("down_") | {"down_USE_TMA": tma} for tile in tiles for tma in choices]


def _up_tiles(shape: Shape, device: Device, leader: Config) -> list[dict[str, Any]]:
    tiles = candidates.tiles(shape, device, [candidates.up_sides(shape)], [leader["BLOCK_SIZE_M"]])
    down = {f"down_{knob}": down_entry(leader)[knob] for knob in schema.TILE}
    choices = _tma_values(device, _is_aligned(shape, shape["hidden"]))
    return [down | tile.knobs() | {"USE_TMA": tma} for tile in tiles for tma in choices]


_configs()  # so that a missing part shows at once
LOADER = _Loader()
SGLANG_MOE = declare(
    launch, _inputs, LOADER, _tma_choices, [_down_tiles, _up_tiles], range_ends, _PACKAGE.release(_kernels())
)
