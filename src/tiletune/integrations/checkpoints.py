"""Loading FP8 and MXFP4 checkpoints for our back end, with their weights left narrow.

The library's quantizers want kernels from the Hub, or else dequantise. Ours stand in for them.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from transformers.integrations import finegrained_fp8
from transformers.quantizers import HfQuantizer, auto
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from tiletune.autotune.values.errors import InputError
from tiletune.integrations.fp8_layers import Fp8Experts, Fp8Linear
from tiletune.integrations.mxfp4_experts import BACK_END, Mxfp4Experts

_FIRST_WITH_FP8 = (8, 9)


class Fp8Quantizer(FineGrainedFP8HfQuantizer):
    @staticmethod
    def takes(config: Any) -> bool:
        return not torch.cuda.is_available() or torch.cuda.get_device_capability() >= _FIRST_WITH_FP8

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """The library's would dequantise where there is no GPU."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        ours = {finegrained_fp8.FP8Experts: Fp8Experts, finegrained_fp8.FP8Linear: Fp8Linear}
        for module in model.modules():
            module.__class__ = ours.get(type(module), type(module))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """DDP would wait for the gradient of a parameter that claims one and never gets it."""
        for module in model.modules():
            if isinstance(module, Fp8Experts | Fp8Linear):
                module.freeze()
        return super()._process_model_after_weight_loading(model, **kwargs)


class Mxfp4Quantizer(HfQuantizer):
    @staticmethod
    def takes(config: Any) -> bool:
        """The library splits only its own modules over processes."""
        return config.model_type == "gpt_oss" and getattr(config, "distributed_config", None) is None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise InputError(
                "device_map offloads part of the model, which MXFP4 experts do not allow: give it more "
                "memory, or load it with quantization_config=Mxfp4Config(dequantize=True)"
            )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        left_out = self.quantization_config.modules_to_not_convert
        for path, module in list(model.named_modules()):
            if type(module).__name__ == "GptOssExperts" and should_convert_module(path, left_out):
                model.set_submodule(path, Mxfp4Experts(module))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for path, module in model.named_modules():
            if isinstance(module, Mxfp4Experts):
                module.pack(path)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


_QUANTIZERS: dict[str, Any] = {"fp8": Fp8Quantizer, "mxfp4": Mxfp4Quantizer}


def preferring_ours(get_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """The library picks a quantizer by the checkpoint alone, and tells it nothing of the back end."""

    @functools.wraps(get_quantizer)
    def wrapped(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.get_text_config(decoder=True)._experts_implementation != BACK_END:
            return get_quantizer(config, *args, **kwargs)
        makers = {
            method: functools.partial(_either, ours, auto.AUTO_QUANTIZER_MAPPING[method])
            for method, ours in _QUANTIZERS.items()
            if ours.takes(config)
        }
        with mock.patch.dict(auto.AUTO_QUANTIZER_MAPPING, makers):
            return get_quantizer(config, *args, **kwargs)

    return wrapped


def _either(ours: Any, theirs: Any, settings: Any, pre_quantized: bool) -> HfQuantizer:
    return (ours if pre_quantized and not settings.dequantize else theirs)(
        settings, pre_quantized=pre_quantized
    )
