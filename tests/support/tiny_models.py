"""Small configurations of the real `transformers` classes. No two sizes are alike, so a mix-up shows."""

from transformers import AutoConfig

_COMMON = {
    "vocab_size": 104,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 10},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 28, "head_dim": 10},
    "deepseek_v3": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "n_group": 2,
        "topk_group": 2,
        "moe_intermediate_size": 28,
        "q_lora_rank": 24,
        "kv_lora_rank": 14,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 10,
    },
}
FAMILIES = list(_FAMILIES)
EXPERT_FAMILIES = FAMILIES[1:]


def tiny_config(family, **changes):
    return AutoConfig.for_model(family, **{**_COMMON, **_FAMILIES.get(family, {}), **changes})
