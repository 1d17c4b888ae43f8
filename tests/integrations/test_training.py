import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiletune.integrations.transformers  # noqa: F401
from support.tiny_models import tiny_config


def twins(family, device, **changes):
    """One model on our back end, and on the library's. Tiny weights would leave the experts no say."""
    torch.manual_seed(0)
    ours = AutoModelForCausalLM.from_config(tiny_config(family, **changes), experts_implementation="tiletune")
    for name, parameter in ours.named_parameters():
        if ".mlp." in name:
            torch.nn.init.normal_(parameter, std=0.3)
    theirs = copy.deepcopy(ours)
    theirs.set_experts_implementation("eager")
    assert ours.config._experts_implementation == "tiletune"
    return ours.to(device).train(), theirs.to(device).train()


@pytest.mark.parametrize(("family", "changes"), [("gpt_oss", {}), ("mixtral", {"hidden_act": "relu2"})])
def test_every_parameter_gets_the_librarys_gradient_under_checkpointing(device, family, changes):
    prompt, gradients = torch.randint(100, (2, 5), device=device), []
    for model in twins(family, device, **changes):
        model.gradient_checkpointing_enable()
        model(prompt, labels=prompt, use_cache=False).loss.backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    for name, wanted in gradients[1].items():
        torch.testing.assert_close(gradients[0][name], wanted, rtol=0, atol=1e-4 * wanted.abs().max().item())


def test_a_model_of_f32_weights_runs_its_experts_in_bf16_under_autocast(device):
    experts = twins("qwen3_moe", device)[0].model.layers[0].mlp.experts
    weights, ids = torch.rand(5, 6, device=device).topk(3)
    x = torch.randn(5, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        mixed = experts(x, ids, weights)
    assert mixed.dtype == torch.float32
    assert torch.equal(mixed, experts.bfloat16()(x.bfloat16(), ids, weights).float())


def test_fifty_steps_of_training_give_the_librarys_losses(device):
    """Only the experts and their router learn, so the loss cannot fall by other means."""
    prompt, losses = torch.arange(4, device=device)[None], []
    for model in twins("qwen3_moe", device, num_experts=2, num_experts_per_tok=1):
        torch.nn.init.normal_(model.lm_head.weight, std=0.3, generator=torch.Generator(device).manual_seed(0))
        optimiser = torch.optim.SGD(model.model.layers[0].mlp.parameters(), lr=0.05, momentum=0.5)
        losses.append([])
        for _ in range(50):
            optimiser.zero_grad()
            (loss := model(prompt, labels=prompt).loss).backward()
            optimiser.step()
            losses[-1].append(loss.item())
    assert losses[0][-1] < losses[0][0] / 4
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
