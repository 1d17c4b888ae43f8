"""How vLLM and SGLang split a model's experts, and what they want in their files."""

import importlib
import math
from typing import TYPE_CHECKING, Any

from tiletune.autotune.engines.counts import layer_of
from tiletune.autotune.engines.engine import Engine, FileEntry, FileLayout, LoadedFiles
from tiletune.autotune.suites.architectures import family_of
from tiletune.autotune.suites.entry import blaming
from tiletune.autotune.suites.experts import ExpertLayer, expert_layer
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.suites.module_names import EXPERTS, SHARED_EXPERTS
from tiletune.autotune.suites.quantization import formats_of, quantization_of
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.mappings import Config, Shape
from tiletune.autotune.values.records import Device
from tiletune.autotune.values.schema import Schema
from tiletune.kernels.engines import schema
from tiletune.kernels.engines.entries import down_entry, main_entry

if TYPE_CHECKING:
    from tiletune.kernels.engines.loader import Loader

_COVERED = "bf16, f16, and FP8 weights and activations by blocks, channels or tensors"
_SMALLEST_BLOCK = 32
# The model types whose one shared expert SGLang runs as a routed one, some only at one number of experts.
_FUSED = {
    "deepseek_v3": 256,
    "glm_moe_dsa": 256,
    "glm4_moe": None,
    "glm4_moe_lite": None,
    "minimax_m3_vl_text": None,
}


class _FusedMoe:
    title: str
    schema: Schema
    usual_tma: bool  # where a main entry does not say

    def layer(self, model: ModelConfig, fuse_shared: bool | None) -> tuple[Shape, list[str]]:
        with blaming(model.source):
            family = family_of(model)
            experts = family.layer(model) if family else expert_layer(model)
            dtype = self._narrowed(model) if experts.dtype == "f32" else experts.dtype
            fields = {
                "experts": experts.experts,
                "width": experts.width,
                "hidden": experts.hidden,
                "top_k": experts.top_k,
                "gated": experts.gated,
                "bias": experts.bias,
                "ep": model.ep,
                "dtype": dtype,
                **self._format(experts),
            }
            changes, notes = self._as_held(model, experts, fuse_shared)
            if dtype != experts.dtype:
                notes.append(f"The model is in f32, which {self.title} serves in {dtype}: that is tuned.")
            if len(formats_of(model, EXPERTS)) > 1:
                notes.append(
                    f"Some layers keep their experts in {dtype}, and read another file. "
                    "To tune that too, give a copy of config.json with no quantization_config."
                )
            return layer_of(self.schema.parse(fields | changes | {"tokens": 1})), notes

    def _narrowed(self, model: ModelConfig) -> str:
        """What the engine makes of an f32 checkpoint, unless it is told a dtype."""
        return "bf16"

    def _as_held(
        self, model: ModelConfig, experts: ExpertLayer, fuse_shared: bool | None
    ) -> tuple[dict[str, Any], list[str]]:
        raise NotImplementedError

    def _format(self, experts: ExpertLayer) -> dict[str, Any]:
        given = experts.quantization
        if given is None:
            return {}
        if not (given.weights == given.activations == "fp8" and given.scales) or 1 in (given.block or ()):
            only = ", weights only" if given.weights and not given.activations else ""
            raise InputError(
                f"the experts are in {given}{only}. Of {self.title}'s kernel, tiletune tunes {_COVERED}"
            )
        return {"fp8": given.scales, "block": given.block}

    def describe(self, config: Config) -> str:
        first = _brief(main_entry(config), config["USE_TMA"], self.usual_tma)
        if not any(value for knob, value in config.items() if knob.startswith("down_")):
            return first
        return f"{first}; down {_brief(down_entry(config), config['down_USE_TMA'], False)}"

    def layout(self, layer: Shape, device: Device) -> FileLayout:
        return self._loader().layout(layer, device)

    def loaded(self, layer: Shape, device: Device) -> LoadedFiles:
        return self._loader().loaded(layer, device)

    def _loader(self) -> "Loader":
        return importlib.import_module(self.schema.target.partition(":")[0]).LOADER


class Vllm(_FusedMoe):
    name, title, variable, schema = "vllm", "vLLM", "VLLM_TUNED_CONFIG_FOLDER", schema.VLLM
    usual_tma = True

    def _as_held(
        self, model: ModelConfig, experts: ExpertLayer, fuse_shared: bool | None
    ) -> tuple[dict[str, Any], list[str]]:
        if 1 < model.ep < model.tp:
            raise InputError(
                "vLLM's --enable-expert-parallel gives every device whole experts: "
                f"give --ep {model.tp} or no --ep"
            )
        if fuse_shared:
            raise InputError("--fuse-shared is for SGLang: vLLM runs a shared expert apart")
        if not (block := _block_that_is_cut(experts)):
            return {}, []
        side = math.gcd(*block, experts.width, experts.hidden)
        if side < _SMALLEST_BLOCK:
            raise _cut_blocks(self.title, model, experts, block)
        note = f"vLLM cuts the scales' blocks to {side}×{side}, to divide the width of {experts.width}."
        return {"block": (side, side)}, [note]

    def entries(self, config: Config) -> tuple[FileEntry, ...]:
        # Without USE_TMA an entry of the down file is not used. It still hides the bundled one.
        main = main_entry(config) | ({} if config["USE_TMA"] else {"USE_TMA": False})
        return main, down_entry(config) | {"USE_TMA": config["down_USE_TMA"]}

    def flag_advice(self, layer: Shape, device: Device) -> str | None:
        if layer["fp8"] == "block" and layer["ep"] == 1 and device.arch == "sm_90":
            return None
        return "vLLM may prefer another kernel for these experts. Start it with --moe-backend triton."


class Sglang(_FusedMoe):
    name, title, variable, schema = "sglang", "SGLang", "SGLANG_MOE_CONFIG_DIR", schema.SGLANG
    usual_tma = False

    def _narrowed(self, model: ModelConfig) -> str:
        return "bf16" if str(model.settings.get("model_type")).startswith("gemma") else "f16"

    def _as_held(
        self, model: ModelConfig, experts: ExpertLayer, fuse_shared: bool | None
    ) -> tuple[dict[str, Any], list[str]]:
        if model.ep > model.tp:
            raise InputError(
                f"in SGLang --tp counts all the devices, so it cannot be less than --ep {model.ep}"
            )
        if block := _block_that_is_cut(experts):
            raise _cut_blocks(self.title, model, experts, block)
        count = experts.shared_experts
        can_fuse = count > 0 and model.ep == 1 and experts.shared_width == experts.width * model.tp
        can_fuse = can_fuse and quantization_of(model, SHARED_EXPERTS) == experts.quantization
        if fuse_shared and not can_fuse:
            raise InputError(
                "--fuse-shared needs a shared expert of the others' width and format, and no --ep"
            )
        if not can_fuse:
            return {}, []
        if fuse_shared is None:
            wanted = _FUSED.get(str(model.settings.get("model_type")), 0)
            fuse_shared = count == 1 and wanted in (None, experts.experts)
        if not fuse_shared:
            return {}, ["The shared expert is taken to run apart. If SGLang fuses it, give --fuse-shared."]
        note = (
            "SGLang fuses the shared expert with the routed ones. "
            "If you start it with --disable-shared-experts-fusion, give --no-fuse-shared."
        )
        return {"experts": experts.experts + count, "top_k": experts.top_k + count, "shared": count}, [note]

    def entries(self, config: Config) -> tuple[FileEntry, ...]:
        first, second = ({"USE_TMA": True} if config[knob] else {} for knob in ("USE_TMA", "down_USE_TMA"))
        return main_entry(config) | first, down_entry(config) | second

    def flag_advice(self, layer: Shape, device: Device) -> str | None:
        if layer["ep"] == 1 and not device.arch.startswith(("sm_10", "sm_12", "gfx")):
            return None
        return (
            "SGLang may prefer another kernel for these experts. Start it with --moe-runner-backend triton."
        )


def _block_that_is_cut(experts: ExpertLayer) -> tuple[int, int] | None:
    block = experts.quantization.block if experts.quantization else None
    return block if block and any(experts.width % side for side in block) else None


def _cut_blocks(title: str, model: ModelConfig, experts: ExpertLayer, block: tuple[int, int]) -> InputError:
    return InputError(
        f"each device would hold a width of {experts.width}, which {title} cannot scale by blocks of "
        f"{block[0]}×{block[1]}: give a smaller --tp, or --ep {model.tp} as well"
    )


def _brief(entry: FileEntry, uses_tma: bool, usual_tma: bool) -> str:
    m, n, k, group, warps, stages, *_ = entry.values()
    others = "".join(f" {key}={value}" for key, value in list(entry.items())[6:])
    tma = "" if uses_tma == usual_tma else " TMA" if uses_tma else " no-TMA"
    return f"{m}×{n}×{k} g{group} w{warps} s{stages}{tma}{others}"


VLLM, SGLANG = Vllm(), Sglang()
ENGINES: tuple[Engine, ...] = (VLLM, SGLANG)
