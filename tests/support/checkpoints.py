"""Tiny quantised checkpoints, with the names and layouts of the published ones."""

import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.tiny_models import tiny_config

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_both(folder, config, quantization, quantise):
    """`quantise(name, tensor)` gives a matrix's quantised tensors and what they stand for, or None."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data.normal_(std=0.5 if "bias" in name else parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder / "plain")
    narrow, wide = {}, {}
    for name, tensor in load_file(folder / "plain/model.safetensors").items():
        parts, wide[name] = quantise(name, tensor) or ({name: tensor}, tensor)
        narrow |= parts
    config.quantization_config = quantization
    config.save_pretrained(folder / "quantised")
    for name, tensors in (("plain", wide), ("quantised", narrow)):
        whole = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(whole, folder / name / "model.safetensors", {"format": "pt"})
    return folder


def fp8_checkpoint(folder, block, scale_dtype=torch.float32, static=False, **changes):
    """As Qwen3-FP8 is: each expert's three matrices apart, and attention in FP8 too."""

    def quantise(name, tensor):
        if not name.endswith("_proj.weight"):
            return None
        sides = block or tensor.shape
        counts = [-(-size // side) for size, side in zip(tensor.shape, sides, strict=True)]
        exponents = torch.rand(counts) * 4 - 8
        scales = torch.exp2(exponents if scale_dtype == torch.float32 else exponents.round())
        spread = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)
        spread = spread[: tensor.shape[0], : tensor.shape[1]]
        values = (tensor / spread).to(torch.float8_e4m3fn)
        stored = scales.to(scale_dtype) if block or ".experts." in name else scales[0, 0]
        parts = {name: values, f"{name}_scale_inv": stored}
        if static:
            parts[name.replace("weight", "activation_scale")] = torch.tensor(0.01)
        return parts, values.float() * spread

    quantization = {
        "quant_method": "fp8",
        "weight_block_size": block,
        "activation_scheme": "static" if static else "dynamic",
        "modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate"],
    } | ({} if scale_dtype == torch.float32 else {"scale_fmt": "ue8m0"})
    sizes = {"hidden_size": 160, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 4}
    return save_both(folder, tiny_config("qwen3_moe", **sizes | changes), quantization, quantise)


def mxfp4_checkpoint(folder):
    def quantise(name, tensor):
        if not re.search(r"experts\.\w+_proj$", name):
            return None
        count, k, n = tensor.shape
        blocks = torch.randint(256, (count, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
        values = (E2M1[codes] * torch.exp2(scales - 127.0)[..., None]).flatten(-2)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.mT

    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = tiny_config("gpt_oss", hidden_size=64, intermediate_size=96, num_local_experts=3)
    return save_both(folder, config, {"quant_method": "mxfp4", "modules_to_not_convert": left_out}, quantise)
