"""What a model's `quantization_config` says of its matrices."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.suites.module_names import EXPERTS, NameList, layers_with
from tiletune.autotune.values.errors import InputError
from tiletune.autotune.values.fields import Field

Scales = Literal["block", "channel", "tensor"]
_ROUTED = re.compile(r"(?<!shared_)experts|MoE")
_LEFT_OUT = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


@dataclass(frozen=True)
class Quantization:
    """`method` is the file's `quant_method`. Any other field is None where the file does not settle it."""

    method: str
    weights: str | None = None  # fp8, int8, int4, mxfp4, nvfp4, ...
    scales: Scales | None = None
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale; a group is (1, size)
    activations: str | None = None  # None where they stay in the model's dtype
    static_activations: bool = False  # their scales are in the checkpoint

    def __str__(self) -> str:
        if self.weights is None:
            return self.method
        by = f" by {self.scales}s" if self.scales else ""
        size = f" of {self.block[0]}×{self.block[1]}" if self.block else ""
        return self.weights + by + size + ("" if self.method == self.weights else f" ({self.method})")


def quantization_of(config: ModelConfig, module: str = EXPERTS) -> Quantization | None:
    """None where no layer has that module quantised."""
    return formats_of(config, module)[0]


def formats_of(config: ModelConfig, module: str) -> tuple[Quantization | None, ...]:
    """The module's format, and then None too if some layers keep it in the model's dtype."""
    given = _section(config.settings, "quantization_config")
    if not given or (found := _declared(config, given, module)) is None:
        return (None,)
    lists = _section(given, "quantization") | given
    left_out = [
        NameList(name, lists[name]).picks(module, layers_with(config, module))
        for name in _LEFT_OUT
        if lists.get(name)
    ]
    by_layer = set(map(any, zip(*left_out, strict=True))) or {False}
    return tuple(None if is_left_out else found for is_left_out in sorted(by_layer))


def _declared(config: ModelConfig, given: dict[str, Any], module: str) -> Quantization | None:
    method = Field("quant_method", "str").parse(given.get("quant_method") or "an unnamed method").lower()
    if module == EXPERTS and "fp4" in (config.settings.get("expert_dtype"), given.get("expert_dtype")):
        return Quantization(method, "mxfp4", "block", (1, 32))  # the method is that of the dense layers
    if given.get("config_groups"):
        return _by_groups(method, _section(given, "config_groups"), config, module)
    if method.startswith("modelopt"):
        algorithm = str((_section(given, "quantization") or given).get("quant_algo"))[:80].lower()
        known = _MODELOPT.get(algorithm, Quantization(f"{method} {algorithm}"))
        return replace(known, method=method) if known.weights else known
    if method == "fp8":
        block = _block(given, "weight_block_size")
        static = given.get("activation_scheme") == "static"
        return Quantization(method, "fp8", "block" if block else "tensor", block, "fp8", static)
    if method in ("fbgemm_fp8", "w8a8_fp8"):
        return Quantization(method, "fp8", "channel", activations="fp8")
    if method == "mxfp4":
        return Quantization(method, "mxfp4", "block", (1, 32)) if module == EXPERTS else None
    if method in ("awq", "gptq") and given.get("bits"):
        group = Field("group_size", minimum=-1).parse(given.get("group_size") or -1)
        weights = f"int{Field('bits').parse(given['bits'])}"
        return Quantization(method, weights, *(("block", (1, group)) if group > 0 else ("channel", None)))
    return Quantization(method)


_MODELOPT = {
    "fp8": Quantization("", "fp8", "tensor", None, "fp8", static_activations=True),
    "fp8_per_channel_per_token": Quantization("", "fp8", "channel", None, "fp8"),
    "nvfp4": Quantization("", "nvfp4", "block", (1, 16), "nvfp4"),
}


def _by_groups(method: str, groups: dict[str, Any], config: ModelConfig, module: str) -> Quantization | None:
    """compressed-tensors gives each group of layers a scheme. One that names the module comes first."""
    schemes = [scheme for scheme in groups.values() if isinstance(scheme, dict)]

    def names_it(targets: object) -> bool:
        if module == EXPERTS and _ROUTED.search(str(targets)):
            return True
        return any(NameList("targets", targets or []).picks(module, layers_with(config, module)))

    named = [scheme for scheme in schemes if names_it(scheme.get("targets"))]
    general = [scheme for scheme in schemes if "Linear" in (scheme.get("targets") or ["Linear"])]
    found = {_scheme(method, scheme) for scheme in named or general}
    return None if not found else found.pop() if len(found) == 1 else Quantization(method)


def _scheme(method: str, scheme: dict[str, Any]) -> Quantization:
    weights, inputs = _section(scheme, "weights"), _section(scheme, "input_activations")
    block = _block(weights, "block_structure")
    if (group := Field("group_size", minimum=-1).parse(weights.get("group_size") or -1)) > 0:
        block = (1, group)
    scales: Scales = "block" if block else "channel" if weights.get("strategy") == "channel" else "tensor"
    static = bool(inputs) and not inputs.get("dynamic")
    return Quantization(method, _format(weights), scales, block, _format(inputs), static)


def _format(numbers: dict[str, Any]) -> str | None:
    if not numbers:
        return None
    bits = Field("num_bits").parse(numbers.get("num_bits", 8))
    if numbers.get("type") != "float":
        return f"int{bits}"
    group = numbers.get("group_size")
    return f"{'mx' if group == 32 else 'nv' if group == 16 else ''}fp{bits}"


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    section = settings.get(name) or {}
    if not isinstance(section, dict):
        raise InputError(f"{name} must be a JSON object")
    return section


def _block(settings: dict[str, Any], name: str) -> tuple[int, int] | None:
    if (given := settings.get(name)) is None:
        return None
    sizes = Field(name, "ints", minimum=1).parse(given.replace("x", ",") if isinstance(given, str) else given)
    if len(sizes) != 2:
        raise InputError(f"{name} must be two sizes, such as [128, 128]")
    return sizes
