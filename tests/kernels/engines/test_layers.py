import pytest
import torch

from support.engines import BLOCK_FP8, write_model
from tiletune.autotune.engines.engine import engine_named
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.values.errors import InputError
from tiletune.kernels.engines import schema
from tiletune.kernels.engines.entries import config_of
from tiletune.kernels.engines.routing import choose_experts, sort_into_blocks

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "quantization_config": BLOCK_FP8,
}
QWEN_235B = {
    "num_experts": 128,
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "quantization_config": BLOCK_FP8,
}
ENTRY = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 128,
    "GROUP_SIZE_M": 1,
    "num_warps": 8,
    "num_stages": 2,
}


def leaving_out(pattern):
    return {"quantization_config": BLOCK_FP8 | {"ignore": [pattern]}}


@pytest.fixture
def layer(tmp_path):
    def held(engine, model, tp=1, ep=1, fuse_shared=None):
        config = ModelConfig.load(write_model(tmp_path, **model), tp, ep)
        return engine_named(engine).layer(config, fuse_shared)[0]

    return held


@pytest.mark.parametrize(
    ("engine", "model", "options", "expected"),
    [
        ("vllm", DEEPSEEK, {"tp": 8}, {"experts": 256, "width": 256, "top_k": 8, "block": (128, 128)}),
        ("vllm", DEEPSEEK, {"tp": 8, "ep": 8}, {"experts": 32, "width": 2048, "ep": 8}),
        ("vllm", QWEN_235B, {"tp": 8}, {"width": 192, "block": (64, 64)}),
        ("sglang", DEEPSEEK, {"tp": 8}, {"experts": 257, "width": 256, "top_k": 9, "shared": 1}),
        ("sglang", DEEPSEEK, {"tp": 8, "fuse_shared": False}, {"experts": 256, "top_k": 8}),
        ("sglang", DEEPSEEK, {"tp": 8, "ep": 2}, {"experts": 128, "width": 512, "shared": 0}),
        ("sglang", DEEPSEEK | {"num_experts": 384}, {"tp": 8}, {"experts": 384}),
        ("sglang", DEEPSEEK | {"model_type": "other"}, {"fuse_shared": True}, {"experts": 257}),
        ("sglang", {"quantization_config": {"quant_method": "fp8"}}, {}, {"fp8": "tensor"}),
        ("vllm", {"quantization_config": {"quant_method": "fbgemm_fp8"}}, {}, {"fp8": "channel"}),
        ("vllm", {"torch_dtype": "float32"}, {}, {"dtype": "bf16"}),
        ("sglang", {"torch_dtype": "float32"}, {}, {"dtype": "f16"}),
        ("vllm", {"model_type": "gpt_oss", "intermediate_size": 128}, {}, {"bias": True}),
        ("vllm", DEEPSEEK | leaving_out("re:.*mlp.experts.*"), {}, {"fp8": "none"}),
        ("sglang", DEEPSEEK | leaving_out("re:.*shared_experts.*"), {}, {"experts": 256, "fp8": "block"}),
    ],
)
def test_a_layer_is_split_as_its_engine_does(layer, engine, model, options, expected):
    assert expected.items() <= layer(engine, model, **options).items()


@pytest.mark.parametrize(
    ("engine", "model", "options", "message"),
    [
        ("vllm", {"quantization_config": {"quant_method": "mxfp4"}}, {}, "experts are in mxfp4"),
        ("sglang", {"quantization_config": {"quant_method": "awq", "bits": 4}}, {}, "int4.*weights only"),
        ("vllm", DEEPSEEK, {"tp": 8, "ep": 2}, "--ep 8 or no --ep"),
        ("vllm", DEEPSEEK, {"fuse_shared": True}, "is for SGLang"),
        ("sglang", DEEPSEEK, {"ep": 8}, "--tp counts all the devices"),
        ("sglang", QWEN_235B, {"tp": 8}, "width of 192.*--ep 8"),
        ("sglang", {}, {"fuse_shared": True}, "needs a shared expert"),
    ],
)
def test_what_an_engine_cannot_run_on_this_kernel_is_refused_by_name(layer, engine, model, options, message):
    with pytest.raises(InputError, match=message):
        layer(engine, model, **options)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_entries_come_back_as_they_were_read(engine):
    main, down = ENTRY | {"num_ctas": 1}, ENTRY | {"BLOCK_SIZE_N": 256, "USE_TMA": True}
    config = config_of(main, down | {"BLOCK_SIZE_M": 64}, usual_tma=engine == "vllm")
    assert engine_named(engine).entries(config) == (main, down)


@pytest.mark.parametrize(
    "entry", [[], {"BLOCK_SIZE_M": 16}, ENTRY | {"num_warps": "4"}, ENTRY | {"BLOCK_SIZE_K": 0}]
)
def test_an_entry_that_cannot_be_launched_is_not_read_as_one_that_can(entry):
    with pytest.raises(InputError):
        config_of(entry, None, usual_tma=False)


def shape(**fields):
    return schema.SGLANG.parse({"experts": 64, "width": 8, "hidden": 8, "top_k": 4, "tokens": 2000} | fields)


def test_routing_is_skewed_and_a_token_names_an_expert_once():
    ids = choose_experts(shape(experts=65, top_k=5, shared=1))
    loads = torch.bincount(ids.flatten())
    assert loads[64] == 2000 and loads[:64].max() > 4 * loads[:64].median()
    assert all(len(set(row)) == 5 for row in ids.tolist())


@pytest.mark.parametrize("keep_remote", [False, True])
@pytest.mark.parametrize("tokens", [1, 37])
def test_each_slot_lies_once_in_a_block_of_its_expert(tokens, keep_remote):
    ids = choose_experts(shape(experts=8, ep=8, tokens=tokens)).flatten()
    blocks = sort_into_blocks(ids, 16, len(ids) + 9 * 15, keep_remote)
    listed = [(row, slot) for row, slot in enumerate(blocks.slots.tolist()) if slot < len(ids)]
    assert (ids >= 0).any()
    assert sorted(slot for _, slot in listed) == [s for s in range(len(ids)) if keep_remote or ids[s] >= 0]
    for row, slot in listed:
        assert row < blocks.used_rows and blocks.experts[row // 16] == ids[slot]
        assert blocks.row_of_slot[slot] == row
