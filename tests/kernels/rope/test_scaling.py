import functools
import math

import pytest
import torch

import tiletune
from support.layouts import random_floats
from tiletune.kernels.rope.reference import rope_reference

YARN = {
    "rope_type": "yarn",
    "rope_theta": 150_000.0,
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
}
GPT_OSS = {**YARN, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GEMMA4 = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
SCALINGS = {
    "default": {"rope_type": "default", "rope_theta": 1e6},
    "linear": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    "partial": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0, "partial_rotary_factor": 0.375},
    "llama3": LLAMA3,
    "llama3 with a step": {**LLAMA3, "high_freq_factor": 1.0},
    "gpt-oss": GPT_OSS,
    "yarn truncated": YARN,
    "yarn attention_factor": {**YARN, "attention_factor": 0.9, "beta_fast": 16.0, "beta_slow": 2.0},
    "yarn mscale": {**YARN, "mscale": 0.707, "mscale_all_dim": 1.0},
    "yarn mscale alone": {**YARN, "mscale": 0.707},
    "yarn partial": {**YARN, "partial_rotary_factor": 0.5},
    "proportional": {"rope_type": "proportional", "rope_theta": 1e6},
    "proportional, a quarter": GEMMA4,
    "proportional, slowed": {**GEMMA4, "partial_rotary_factor": 0.3, "factor": 8.0},
}


def llama_embedding(scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(head_dim=64, max_position_embeddings=131_072, rope_parameters=dict(scaling))
    return llama.LlamaRotaryEmbedding(config), llama.apply_rotary_pos_emb


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS.keys())
def test_small_positions_agree_with_transformers(device, scaling):
    embedding, apply = llama_embedding(scaling)
    positions, q, k = (
        torch.tensor([0, 1, 7, 40]),
        random_floats((4, 3, 64), "cpu"),
        random_floats((4, 1, 64), "cpu"),
    )
    cos, sin = (part[0] for part in embedding(q, positions[None]))
    width = cos.shape[1]
    turned = apply(q[..., :width], k[..., :width], cos, sin, unsqueeze_dim=1)
    results = tiletune.rope_(
        q.to(device, copy=True),
        k.to(device, copy=True),
        positions=positions.to(device),
        scaling=scaling,
        style="half",
    )
    for result, original, expected in zip(results, (q, k), turned, strict=True):
        torch.testing.assert_close(result[..., :width].cpu(), expected, rtol=0, atol=3e-5)
        assert torch.equal(result[..., width:].cpu(), original[..., width:])


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS.keys())
def test_even_the_slowest_pairs_turn_at_the_frequencies_of_transformers(device, scaling):
    frequencies = llama_embedding(scaling)[0].inv_freq
    q = torch.tensor([1.0, 0.0], device=device).repeat(1, 1, 32)
    tiletune.rope_(q, offset=1, scaling=scaling, style="interleaved")
    angles = torch.view_as_complex(q.view(32, 2).cpu()).angle()[: len(frequencies)]
    torch.testing.assert_close(angles, frequencies, rtol=3e-6, atol=0)


@pytest.mark.parametrize("rope", [tiletune.rope_, rope_reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("position", [131_072, 1_000_000])
def test_gpt_oss_stays_within_1e_5_of_f64_far_into_the_context(device, rope, position):
    pair = torch.arange(32, dtype=torch.float64)
    first, last = (32 * math.log(4096 / (math.tau * beta)) / math.log(150_000) for beta in (32, 1))
    slowed = ((pair - first) / (last - first)).clamp(0, 1)
    angles = position * 150_000 ** (-pair / 32) * (1 - slowed + slowed / 32)
    q = random_floats((1, 2, 64), device)
    expected = (
        torch.view_as_complex(q.cpu().double().view(2, 32, 2))
        * (1j * angles).exp()
        * (1 + 0.1 * math.log(32))
    )
    rope(q, offset=position, scaling=GPT_OSS, style="interleaved")
    assert (q.cpu().view(2, 32, 2) - torch.view_as_real(expected)).abs().max() < 1e-5


@pytest.mark.parametrize("rope", [tiletune.rope_, rope_reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("layer_type", ["full_attention", "sliding_attention"])
def test_gemma_4s_layers_turn_as_in_its_own_code(device, rope, layer_type):
    gemma = pytest.importorskip("transformers.models.gemma4.modeling_gemma4")
    config, positions = gemma.Gemma4TextConfig(), torch.tensor([0, 1, 7, 40])
    cos, sin = gemma.Gemma4TextRotaryEmbedding(config)(torch.zeros(1), positions[None], layer_type)
    q = random_floats((4, 2, cos.shape[2]), "cpu")
    expected = gemma.apply_rotary_pos_emb(q, cos[0], sin[0], unsqueeze_dim=1)
    q = q.to(device)
    rope(q, positions=positions.to(device), scaling=config.rope_parameters[layer_type], style="half")
    torch.testing.assert_close(q.cpu(), expected, rtol=0, atol=3e-5)


def test_pairs_outside_the_proportion_stay_as_they_are_at_any_position(device):
    before = random_floats((1, 1, 64), device)
    after = tiletune.rope_(before.clone(), offset=1_000_000, scaling=GEMMA4, style="half")[0]
    assert (after == before).flatten().tolist() == ([False] * 8 + [True] * 24) * 2
    with pytest.raises(ValueError, match=r"partial_rotary_factor .* must be at most 1"):
        tiletune.rope_(before, scaling={**GEMMA4, "partial_rotary_factor": 1.5}, style="half")


def test_an_older_rope_scaling_takes_its_base_from_the_argument(device):
    q = random_floats((2, 1, 16), device)
    rope_ = functools.partial(tiletune.rope_, offset=9, base=500, style="half")
    older = rope_(q.clone(), scaling={"type": "linear", "factor": 2})[0]
    newer = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    assert torch.equal(older, rope_(q.clone(), scaling=newer)[0])
    assert not torch.equal(older, rope_(q)[0])
