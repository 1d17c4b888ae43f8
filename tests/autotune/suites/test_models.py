import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.cli import tiletune
from support.tiny_models import FAMILIES, tiny_config
from tiletune.autotune.suites.models import model_suite
from tiletune.autotune.suites.read import read_suite, to_json_lines
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.autotune.values.errors import InputError


def gemms_of_weights(config):
    """(groups, n, k, layout, bias) of every matrix in the real model, gate and up as one."""
    with torch.device("meta"):
        weights = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    found = set()
    for name, weight in weights.items():
        if weight.ndim == 3:
            groups, n, k = weight.mT.shape if config.model_type == "gpt_oss" else weight.shape
            found.add(
                (groups, n, k, "nn" if config.model_type == "gpt_oss" else "nt", f"{name}_bias" in weights)
            )
        elif (
            name.endswith(".weight")
            and weight.ndim == 2
            and "embed_tokens" not in name
            and ".up_proj" not in name
        ):
            n, k = weight.shape
            n += weights[name.replace("gate_proj", "up_proj")].shape[0] if "gate_proj" in name else 0
            found.add((None, n, k, "nt", name.replace("weight", "bias") in weights))
    return found


def gemms_of_suite(entries):
    shapes = (entry.fields for entry in entries if "gemm" in entry.kernel)
    return {(s.get("groups"), s["n"], s["k"], s["layout"], s["bias"]) for s in shapes}


def saved(config, folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 10}),
        ("qwen3", {"attention_bias": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
        ("gpt_oss", {"attention_bias": False}),
        ("qwen3_moe", {"num_hidden_layers": 2, "mlp_only_layers": [0], "attention_bias": True}),
        ("qwen3_moe", {"num_hidden_layers": 2, "decoder_sparse_step": 2}),
        ("qwen3_moe", {"num_hidden_layers": 2, "decoder_sparse_step": 2, "mlp_only_layers": [1]}),
        ("deepseek_v3", {"q_lora_rank": None, "first_k_dense_replace": 0}),
        ("deepseek_v3", {"attention_bias": True, "first_k_dense_replace": 2}),
    ],
)
def test_the_gemms_are_those_of_the_real_models_weights(tmp_path, family, changes):
    config = tiny_config(family, **changes)
    assert gemms_of_suite(model_suite(saved(config, tmp_path))) == gemms_of_weights(config)


@pytest.mark.parametrize("family", FAMILIES)
def test_so_they_are_at_full_size(tmp_path, family):
    config = AutoConfig.for_model(family, num_hidden_layers=4)
    config.save_pretrained(tmp_path)
    assert gemms_of_suite(model_suite(tmp_path / "config.json")) == gemms_of_weights(config)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tensor_parallel_share_is_a_model_with_fewer_heads_and_narrower_layers(tmp_path, family):
    whole = tiny_config(family)
    split = [
        "num_attention_heads",
        "num_key_value_heads",
        "intermediate_size",
        "moe_intermediate_size",
        "vocab_size",
    ]
    halves = {name: getattr(whole, name) // 2 for name in split if hasattr(whole, name)}
    share = tiny_config(family, **halves, head_dim=whole.head_dim or 8)
    assert gemms_of_suite(model_suite(saved(whole, tmp_path), tp=2)) == gemms_of_weights(share)


def test_expert_parallelism_divides_the_groups_and_nothing_else(tmp_path):
    whole, split = (model_suite(saved(tiny_config("mixtral"), tmp_path), [5], ep=ep) for ep in (1, 3))
    divided = [e.fields | {name: 2 for name in ("groups", "experts") if name in e.fields} for e in whole]
    assert divided == [e.fields for e in split]
    assert (split[0].fields["groups"], split[0].fields["m"]) == (2, 10)


def test_devices_beyond_the_key_value_heads_each_hold_a_copy_of_one(tmp_path):
    share = tiny_config("llama", num_attention_heads=1, num_key_value_heads=1, head_dim=8)
    share.intermediate_size, share.vocab_size = 11, 26
    entries = model_suite(saved(tiny_config("llama"), tmp_path), tp=4)
    assert gemms_of_suite(entries) == gemms_of_weights(share)
    assert {(e.fields["q_heads"], e.fields["kv_heads"]) for e in entries if e.kernel == "rope"} == {(1, 1)}


def test_a_vocabulary_that_does_not_divide_is_padded(tmp_path):
    head = model_suite(saved(tiny_config("llama", vocab_size=101), tmp_path), [1], tp=2)[-1]
    assert (head.name, head.fields["n"]) == ("lm_head_t1", 64)


def test_tp_with_as_much_ep_splits_attention_and_leaves_the_experts_whole(tmp_path):
    folder = saved(tiny_config("mixtral"), tmp_path)
    both, by_tp, by_ep = (
        [e.fields for e in model_suite(folder, [5], tp, ep)] for tp, ep in ((2, 2), (2, 1), (1, 2))
    )
    assert both == by_ep[:3] + by_tp[3:]


def test_a_known_family_inside_another_model_keeps_its_dense_rows(tmp_path):
    plain = model_suite(saved(tiny_config("deepseek_v3"), tmp_path, dtype="float16"))
    inner = json.loads(tiny_config("deepseek_v3").to_json_string()) | {"model_type": "kimi_k2"}
    outer = {"model_type": "kimi_k25", "torch_dtype": "float16", "hidden_size": 7, "text_config": inner}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    assert model_suite(tmp_path) == plain


def test_any_other_family_gives_its_experts_and_says_what_was_left_out(tmp_path, caplog):
    experts = model_suite(saved(tiny_config("qwen3_moe"), tmp_path), only="experts")
    assert {entry.name.partition("_t")[0] for entry in experts} == {"experts_up", "experts_down", "experts"}
    assert model_suite(saved(tiny_config("qwen3_moe"), tmp_path, model_type="new"), only="experts") == experts
    assert not caplog.text
    assert model_suite(tmp_path) == experts
    assert "only the routed experts are listed" in caplog.text


def test_the_command_says_what_is_tuned_in_place_of_a_format_that_we_lack(tmp_path):
    saved(tiny_config("mixtral"), tmp_path, quantization_config={"quant_method": "awq", "bits": 4})
    done = tiletune("tune", "--model", tmp_path, "--only", "experts", "--tokens", 1, "--dry-run")
    assert [json.loads(line).get("n") for line in done.stdout.splitlines()] == [88, 32, None]
    assert "int4 by channels (awq) here, so these are tuned in bf16: experts_up, experts_down" in done.stderr


def formats(tmp_path, family, quantization, tp=1, **sizes):
    config = AutoConfig.for_model(family, num_hidden_layers=4, **sizes)
    entries = model_suite(saved(config, tmp_path, quantization_config=quantization), [1], tp)
    return {entry.name.removesuffix("_t1"): entry.shape(builtin_schemas()[entry.kernel]) for entry in entries}


BY_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
WEIGHTS_ONLY = {
    "quant_method": "compressed-tensors",
    "config_groups": {"0": {"targets": ["Linear"], "weights": {"type": "float", "strategy": "channel"}}},
}


@pytest.mark.parametrize(
    ("quantization", "first", "others", "rows"),
    [
        (BY_BLOCKS, "fp8_128x128", "fp8_128x128", "fp8_1x128"),
        ({"quant_method": "fbgemm_fp8"}, "fp8_row", "fp8_row", "fp8_row"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_2048xall", "fp8_matrix", "fp8_row"),
        (WEIGHTS_ONLY, "fp8_row", "fp8_row", None),
    ],
)
def test_fp8_rows_have_the_checkpoints_scales(tmp_path, caplog, quantization, first, others, rows):
    shapes = formats(tmp_path, "deepseek_v3", quantization)
    layer = shapes.pop("experts")
    assert (layer["format"], layer.get("down_format", first)) == (first, others)
    assert layer["quantize_rows"] == (rows is not None)
    found = {name: (shape.get("format"), shape.get("a_format")) for name, shape in shapes.items()}
    plain = dict.fromkeys(["router", "lm_head", "rope"], (None, None))
    assert found == dict.fromkeys(shapes, (others, rows)) | plain | {"experts_up": (first, rows)}
    assert not caplog.text


def test_rows_that_the_file_leaves_out_stay_plain(tmp_path):
    left_out = ["re:.*shared_experts", "model.layers.*.self_attn.q_a_proj", "model.layers.2.self_attn.o_proj"]
    left_out += [f"model.layers.{layer}.mlp.down_proj" for layer in range(3)]
    shapes = formats(tmp_path, "deepseek_v3", BY_BLOCKS | {"modules_to_not_convert": left_out})
    plain = {name for name, shape in shapes.items() if "format" not in shape} - {"router", "lm_head", "rope"}
    assert plain == {"shared_up", "shared_down", "q_a_proj", "o_proj_plain", "mlp_down"}
    assert shapes["o_proj"]["format"] == "fp8_128x128"


def test_of_gpt_oss_only_the_experts_are_mxfp4_and_a_share_has_whole_blocks(tmp_path, caplog):
    shapes = formats(tmp_path, "gpt_oss", {"quant_method": "mxfp4"}, tp=8)
    narrow = {name: shape["layout"] for name, shape in shapes.items() if shape.get("format") == "mxfp4"}
    assert narrow == dict.fromkeys(["experts", "experts_up", "experts_down"], "nt")
    assert (shapes["experts"]["width"], shapes["experts_up"]["n"], shapes["experts_down"]["k"]) == (
        384,
        768,
        384,
    )
    assert "width of 360 is padded to 384" in caplog.text


@pytest.mark.parametrize(
    ("tp", "expected", "said"), [(4, "fp8_64x64", "cut to 64×64"), (16, None, "in bf16")]
)
def test_blocks_of_scales_that_tp_cuts_are_made_smaller(tmp_path, caplog, tp, expected, said):
    assert formats(tmp_path, "qwen3_moe", BY_BLOCKS, tp)["experts"].get("format") == expected
    assert said in caplog.text


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", (2, 1, 8, "half")),
        ("gpt_oss", (2, 1, 10, "half")),
        ("deepseek_v3", (2, 1, 4, "interleaved")),
    ],
)
def test_rope_has_one_devices_heads_at_each_token_count(tmp_path, family, expected):
    ropes = [
        e.fields
        for e in model_suite(saved(tiny_config(family), tmp_path), "3,9,3", tp=2)
        if e.kernel == "rope"
    ]
    assert [rope["tokens"] for rope in ropes] == [3, 9]
    assert {(r["q_heads"], r["kv_heads"], r["head_dim"], r["style"]) for r in ropes} == {expected}


@pytest.mark.parametrize(
    ("changes", "dtype"), [({}, "bf16"), ({"torch_dtype": "float16"}, "f16"), ({"dtype": "float32"}, "f32")]
)
def test_the_dtype_is_the_models(tmp_path, changes, dtype):
    assert {e.fields["dtype"] for e in model_suite(saved(tiny_config("mixtral"), tmp_path, **changes))} == {
        dtype
    }


def test_the_printed_suite_can_be_read(tmp_path):
    entries = model_suite(saved(tiny_config("deepseek_v3"), tmp_path))
    (tmp_path / "suite.jsonl").write_text(to_json_lines(entries))
    assert [(e.name, e.fields) for e in read_suite(tmp_path / "suite.jsonl")] == [
        (e.name, e.fields) for e in entries
    ]


def test_the_unseen_suite_holds_the_experts_of_its_two_models(tmp_path):
    schema, experts = builtin_schemas()["grouped_gemm"], []
    for family, ep in (("gpt_oss", 1), ("deepseek_v3", 8)):
        entries = model_suite(saved(AutoConfig.for_model(family), tmp_path), [8, 200, 3000], ep=ep)
        experts += [entry.shape(schema) for entry in entries if entry.kernel == schema.name]
    assert experts == [entry.shape(schema) for entry in read_suite("unseen")]


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("llama", {"model_type": "bert"}, {}, "model_type 'bert' is an unknown architecture"),
        ("llama", {"model_type": None}, {}, "model_type is missing"),
        ("llama", {"hidden_size": None}, {}, "hidden_size is missing"),
        ("llama", {"hidden_size": "wide"}, {}, "hidden_size must be a whole number"),
        ("llama", {"num_attention_heads": 0}, {}, "num_attention_heads must be at least 1"),
        ("llama", {"dtype": "int8"}, {}, "dtype must be one of"),
        ("llama", {}, {"tp": 3}, "--tp 3 does not divide num_attention_heads, which is 4"),
        ("llama", {"num_key_value_heads": 3}, {"tp": 2}, "--tp 2 does not divide num_key_value_heads"),
        ("llama", {}, {"ep": 2}, "--ep 2 splits experts, but this llama model has none"),
        ("qwen3_moe", {"moe_intermediate_size": 9}, {"tp": 2}, "does not divide moe_intermediate_size"),
        ("mixtral", {}, {"ep": 4}, "--ep 4 does not divide num_local_experts"),
        ("deepseek_v3", {}, {"ep": 4}, "--ep 4 does not divide n_routed_experts"),
        ("mixtral", {}, {"tp": 2, "ep": 3}, "one of --tp 2 and --ep 3 must divide the other"),
        ("qwen3_moe", {"moe_intermediate_size": None}, {}, "moe_intermediate_size is missing"),
        ("llama", {}, {"only": "experts"}, "--only experts leaves nothing"),
        ("mixtral", {}, {"only": "dense"}, "--only must be one of experts"),
        ("mixtral", {}, {"tp": 0}, "--tp must be at least 1"),
        ("mixtral", {}, {"tokens": [0]}, "--tokens must be at least 1"),
        ("mixtral", {}, {"tokens": "1,x"}, "--tokens must be"),
    ],
)
def test_what_cannot_be_worked_out_is_refused_naming_the_field(tmp_path, family, changes, options, message):
    with pytest.raises(InputError, match=message):
        model_suite(saved(tiny_config(family), tmp_path, **changes), **options)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "No such file"), ("{", "is not JSON"), ("[]", "one JSON object")]
)
def test_a_missing_or_damaged_file_is_refused(tmp_path, text, message):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=f"config.json.*{message}"):
        model_suite(tmp_path)
