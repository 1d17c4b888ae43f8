import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tiletune.autotune.suites.experts import ExpertLayer, read_experts
from tiletune.autotune.suites.model_config import ModelConfig
from tiletune.autotune.suites.quantization import Quantization, formats_of
from tiletune.autotune.values.errors import InputError

LIBRARY = Path(transformers.__file__).parent / "models"
CLASSES = [
    (file.parent.name, name)
    for file in sorted(LIBRARY.glob("*/modeling_*.py"))
    for name in re.findall(r"^class (\w+(?<!Shared)Experts)\(", file.read_text("utf-8"), re.MULTILINE)
]
# Built from other things than a language model's settings, or with two widths. Each has a test of its own.
APART = {"dbrx", "jetmoe", "ernie4_5_vl_moe", "nllb_moe", "switch_transformers"}
UNSET = {"num_experts": 6, "n_routed_experts": 6, "num_experts_per_tok": 3, "top_k_experts": 3}
UNSET |= {"moe_intermediate_size": 28}
SMALL = {
    "hidden_size": 32,
    "hidden_act": "silu",
    "intermediate_size": 100,
    "moe_intermediate_size": 24,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(settings, **split):
        text = json.dumps(settings) if isinstance(settings, dict) else settings.to_json_string()
        (tmp_path / "config.json").write_text(text)
        return read_experts(tmp_path, **split)

    return write_and_read


def modeling(folder):
    return importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")


def configs_with_experts(folder):
    """Every default configuration of the model that has experts, with sizes where its defaults have none."""
    module = importlib.import_module(f"transformers.models.{folder}.configuration_{folder}")
    for name in module.__all__:
        if "Vision" in name or not name.endswith("Config"):
            continue
        config = getattr(module, name)()
        text = config.get_text_config()
        settings = text.to_dict()
        if any(key.endswith("_experts") for key in settings):
            for key in UNSET.keys() & {key for key, value in settings.items() if value is None}:
                setattr(text, key, UNSET[key])
            if "enable_moe_block" in settings:
                text.enable_moe_block = True
            yield config, text


def matrices(module):
    """Some classes store theirs transposed."""
    return sorted((len(p), *sorted(p.shape[1:])) for p in module.parameters() if p.ndim == 3)


def matrices_of(layer):
    return sorted((layer.experts, *sorted((side, layer.hidden))) for side in (layer.up_width, layer.width))


def test_the_librarys_classes_were_found():
    assert len(CLASSES) > 40


@pytest.mark.parametrize(("folder", "name"), [pair for pair in CLASSES if pair[0] not in APART])
def test_the_layer_has_the_weights_of_every_experts_class(read, folder, name):
    experts, configs = getattr(modeling(folder), name), list(configs_with_experts(folder))
    more = [0] * ("layer_idx" in inspect.signature(experts).parameters)
    assert configs
    for config, text in configs:
        with torch.device("meta"):
            assert matrices_of(read(config)) == matrices(experts(text, *more))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("jetmoe", {}),
        ("nemotron_h", {"moe_latent_size": 1024}),
        ("llama4_text", {}),
        ("longcat_flash", {"num_layers": 1}),
    ],
)
def test_the_layers_weights_are_in_the_whole_model(read, family, changes):
    config = transformers.AutoConfig.for_model(family, **changes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert set(matrices_of(read(config))) <= set(matrices(model))


def test_dbrx_keeps_its_experts_settings_apart(read):
    config = transformers.DbrxConfig(d_model=32, ffn_config={"ffn_hidden_size": 24, "moe_top_k": 2})
    layer = read(config)
    assert (layer.experts, layer.top_k, layer.hidden, layer.up_width) == (4, 2, 32, 48)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("ernie4_5_vl_moe", {}, r"moe_intermediate_size has more than one value \(512, 1536\)"),
        ("nllb-moe", {}, "is missing"),
        ("switch_transformers", {}, "is missing"),
        ("doge", {"is_moe": True}, "moe_intermediate_size is missing"),
        ("doge", {}, "has no experts"),
        ("gemma4", {}, "has no experts"),
    ],
)
def test_the_librarys_other_models_are_refused_and_not_misread(read, family, changes, message):
    with pytest.raises(InputError, match=message):
        read(transformers.AutoConfig.for_model(family, **changes))


def test_every_field_of_a_layer(read):
    inner = {
        "hidden_size": 48,
        "moe_latent_size": 16,
        "mlp_hidden_act": "relu2",
        "mlp_bias": True,
        "moe_intermediate_size": [24, 24],
        "n_routed_experts": 8,
        "moe_topk": [3, 3],
        "top_k": 50,
        "moe_shared_expert_intermediate_size": 40,
    }
    outer = {"torch_dtype": "float16", "quantization_config": {"quant_method": "new"}, "text_config": inner}
    assert read(outer) == ExpertLayer(
        8, 8, 3, 16, 24, False, "relu2", True, 1, 40, "f16", Quantization("new")
    )


@pytest.mark.parametrize(
    ("tp", "ep", "share"), [(4, 1, (8, 6)), (1, 4, (2, 24)), (8, 8, (1, 24)), (8, 2, (4, 6)), (2, 8, (1, 24))]
)
def test_tp_and_ep_split_the_same_devices(read, tp, ep, share):
    layer = read(SMALL | {"n_shared_experts": 2}, tp=tp, ep=ep)
    assert (layer.experts, layer.width) == share
    assert (layer.total_experts, layer.shared_experts, layer.shared_width) == (8, 2, 24)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_local_experts": 4}, "num_experts is 8, but num_local_experts is 4"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok is 9, but num_experts is only 8"),
        ({"num_experts_per_tok": None, "top_k": 2}, "num_experts_per_tok is missing"),
        ({"moe_intermediate_size": None}, "moe_intermediate_size is missing"),
        ({"moe_inter_dim": 12}, "moe_inter_dim may be a width of the experts"),
        ({"hidden_act": None}, "hidden_act is missing.*gated_linear_unit"),
        ({"hidden_act": "relu", "model_type": "../x"}, "hidden_act is 'relu'.*gated_linear_unit"),
        ({"quantization_config": "fp8"}, "quantization_config must be a JSON object"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}}, "must be two sizes"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": "lm_head"}}, "ignore must be a list"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, "no regular expression"),
    ],
)
def test_an_ambiguous_file_is_refused_naming_the_field(read, changes, message):
    with pytest.raises(InputError, match=f"config.json: .*{message}"):
        read(SMALL | changes)


def test_without_transformers_a_silent_file_needs_the_users_word_on_the_gate(read, monkeypatch):
    silent = SMALL | {"hidden_act": None, "model_type": "lfm2_moe"}
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="gated_linear_unit"):
        read(silent)
    assert [read(silent | {"gated_linear_unit": gated}).up_width for gated in (True, False)] == [48, 24]


def scheme(strategy, bits=8, kind="float", inputs=None, targets=("Linear",), **more):
    weights = {"num_bits": bits, "type": kind, "strategy": strategy, **more}
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def tensors(*schemes):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(schemes))}


BY_TOKEN = {"num_bits": 8, "type": "float", "dynamic": True}
INT4 = scheme("group", 4, "int", targets=["re:.*mlp.experts.*"], group_size=32)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, ("fp8", "block", (64, 128), "fp8")),
        ({"quant_method": "fp8", "activation_scheme": "static"}, ("fp8", "tensor", None, "fp8", True)),
        ({"quant_method": "fbgemm_fp8"}, ("fp8", "channel", None, "fp8")),
        ({"quant_method": "mxfp4"}, ("mxfp4", "block", (1, 32))),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, ("int4", "block", (1, 128))),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, ("int8", "channel")),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, ("fp8", "tensor", None, "fp8", True)),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, ()),
        (tensors(scheme("channel", inputs=BY_TOKEN)), ("fp8", "channel", None, "fp8")),
        (tensors(scheme("tensor")), ("fp8", "tensor")),
        (tensors(scheme("block", block_structure=[128, 128])), ("fp8", "block", (128, 128))),
        (tensors(scheme("channel"), INT4), ("int4", "block", (1, 32))),
        (tensors(scheme("channel"), scheme("tensor")), ()),
    ],
)
def test_the_quantisation_is_read(read, given, expected):
    layer = read(SMALL | {"quantization_config": given})
    assert layer.quantization == Quantization(given["quant_method"], *expected)


def test_the_experts_may_have_another_format_than_the_rest(read):
    layer = read(SMALL | {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"}})
    assert layer.quantization.weights == "mxfp4"


def test_modelopt_keeps_the_quantisation_in_a_file_of_its_own(read, tmp_path):
    assert read(SMALL).quantization is None
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert str(read(SMALL).quantization) == "nvfp4 by blocks of 1×16 (modelopt)"


@pytest.mark.parametrize(
    ("left_out", "formats"),
    [
        (["gate", "lm_head", "model.layers.1.mlp.gate", "re:.*gate", "re:.*shared_experts.*"], ["fp8"]),
        (["mtp.layers.1.mlp.experts", "model.visual.*", "model.layers.*.self_attn"], ["fp8"]),
        (["model.language_model.layers.1.mlp*", "model.layers.11", "model.layers.0"], ["fp8"]),
        (["model.layers.1"], ["fp8", None]),
        (["language_model.model.layers.2.feed_forward.experts.0.down_proj"], ["fp8", None]),
        (["model.layers.1.mlp.experts", "model.layers.2.mlp.experts"], [None]),
        (["re:.*block_sparse_moe.experts.*"], [None]),
        (["*.experts"], [None]),
    ],
)
@pytest.mark.parametrize("field", ["modules_to_not_convert", "ignore"])
def test_experts_that_the_file_leaves_out_are_not_quantised(read, tmp_path, field, left_out, formats):
    settings = SMALL | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
    layer = read(settings | {"quantization_config": {"quant_method": "fp8", field: left_out}})
    found = formats_of(ModelConfig.load(tmp_path), "experts")
    assert [each and each.weights for each in found] == formats
    assert layer.quantization == found[0]


def test_a_scheme_for_attention_alone_is_not_the_experts(read):
    given = tensors(scheme("channel", targets=["re:.*self_attn.*"]))
    assert read(SMALL | {"quantization_config": given}).quantization is None
