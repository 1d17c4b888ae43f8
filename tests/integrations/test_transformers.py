import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import use_experts_implementation

import tiletune
import tiletune.integrations.transformers as back_end
from support.tiny_models import EXPERT_FAMILIES, tiny_config
from support.unusual import REFUSED
from tiletune.autotune.suites.models import model_suite
from tiletune.autotune.values.catalog import builtin_schemas

TOKENS = 5


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def random_model(family, device, dtype=torch.float32, **changes):
    """The library starts biases at zero and weights tiny, which would hide a fault in the experts."""
    model = AutoModelForCausalLM.from_config(
        tiny_config(family, **changes), experts_implementation="tiletune"
    )
    for name, parameter in model.named_parameters():
        if ".mlp." in name:
            parameter.normal_(std=0.7 if family == "gpt_oss" else 0.3)
    return model.to(device, dtype).eval()


def random_layer(family, device, dtype=torch.float32, **changes):
    """A model's experts, and arguments for them."""
    experts = random_model(family, device, dtype, **changes).model.layers[-1].mlp.experts
    weights, ids = torch.rand(TOKENS, 6, device=device).topk(3)
    return experts, (torch.randn(TOKENS, 32, device=device).to(dtype), ids, weights.to(dtype))


def run(experts, implementation, *arguments):
    experts.config._experts_implementation = implementation
    return experts(*arguments)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_a_model_gives_the_logits_that_it_gives_on_the_librarys_own_experts(device, family):
    model, prompt = random_model(family, device), torch.randint(100, (2, TOKENS), device=device)
    ours = model(prompt).logits
    model.set_experts_implementation("eager")
    assert_close(ours, model(prompt).logits)


def test_one_argument_selects_the_back_end_for_a_saved_model_and_it_generates(device, tmp_path):
    random_model("qwen3_moe", device).save_pretrained(tmp_path)
    prompt, texts = torch.randint(100, (1, 3), device=device), []
    for name in ("tiletune", "eager"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=name).to(device)
        texts.append(model.generate(prompt, max_new_tokens=3, do_sample=False))
        assert model.config._experts_implementation == name
    assert torch.equal(*texts)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_in_half_precision_it_is_at_least_as_accurate_as_the_library(device, family, dtype):
    experts, (tokens, ids, weights) = random_layer(family, device, dtype)
    ours, theirs = (run(experts, name, tokens, ids, weights) for name in ("tiletune", "eager"))
    exact = run(experts.double(), "eager", tokens.double(), ids, weights.double())
    assert ours.dtype == dtype
    assert (ours - exact).norm() <= (theirs - exact).norm()


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "relu", "swish", "relu2"])
def test_the_models_activation_is_used_whether_fused_or_not(device, activation):
    experts, arguments = random_layer("mixtral", device, hidden_act=activation)
    assert_close(run(experts, "tiletune", *arguments), run(experts, "eager", *arguments))


def test_a_models_own_gate_is_used(device):
    experts, arguments = random_layer("gpt_oss", device)
    experts._apply_gate = lambda rows: rows[:, ::2].tanh() - rows[:, 1::2]
    assert_close(run(experts, "tiletune", *arguments), run(experts, "eager", *arguments))


def test_experts_without_a_gate_and_with_a_norm_of_their_own_run(device):
    @use_experts_implementation(has_gate=False)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.up_proj, self.down_proj = (
                torch.randn(6, 8, 32, device=device),
                torch.randn(6, 32, 8, device=device),
            )
            self.act_fn = torch.tanh

        def _apply_post_expert_norm(self, rows, ids):
            return rows / (1 + ids[..., None])

        def forward(self, tokens, ids, weights):
            inner = self.act_fn(self.up_proj[ids] @ tokens[:, None, :, None])
            rows = self._apply_post_expert_norm((self.down_proj[ids] @ inner)[..., 0], ids)
            return (rows * weights[..., None]).sum(1)

    experts, (_, arguments) = Experts(tiny_config("mixtral")), random_layer("mixtral", device)
    experts.has_post_expert_norm = True
    assert_close(run(experts, "tiletune", *arguments), run(experts, "eager", *arguments))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_the_shares_of_expert_parallel_devices_add_up_to_the_whole(device, family):
    experts, (tokens, ids, weights) = random_layer(family, device)
    whole, parameters, total = run(experts, "eager", tokens, ids, weights), experts.state_dict(), 0
    for first in (0, 2, 4):
        for name, parameter in parameters.items():
            setattr(experts, name, torch.nn.Parameter(parameter[first : first + 2]))
        here = (ids >= first) & (ids < first + 2)
        total += run(experts, "tiletune", tokens, torch.where(here, ids - first, 2), weights * here)
    assert_close(total, whole)


@pytest.mark.parametrize("later", [False, True])
def test_a_model_that_would_ignore_the_back_end_says_so(device, caplog, later):
    back_end._say_ignored.cache_clear()
    random_model("mixtral", device).set_experts_implementation("tiletune")
    AutoModelForCausalLM.from_config(tiny_config("llama"), experts_implementation="tiletune")
    config = AutoConfig.for_model("llama4_text", num_hidden_layers=2)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        assert not caplog.text
        if later:
            model.set_experts_implementation("tiletune")
        else:
            AutoModelForCausalLM.from_config(config, experts_implementation="tiletune")
    assert caplog.text.count("has no effect on Llama4TextMoe") == 1


def test_no_tokens_give_no_rows(device):
    experts, arguments = random_layer("gpt_oss", device)
    assert experts(*(argument[:0] for argument in arguments)).shape == (0, 32)


def test_f32_tokens_meet_half_precision_weights_as_under_autocast(device):
    experts, (tokens, ids, weights) = random_layer("mixtral", device, torch.bfloat16)
    wide = experts(tokens.float(), ids, weights.float())
    assert wide.dtype == torch.float32
    assert torch.equal(wide.bfloat16(), experts(tokens, ids, weights))


def test_routing_of_the_wrong_shape_is_refused(device):
    experts, (tokens, ids, weights) = random_layer("mixtral", device)
    with pytest.raises(tiletune.InputError, match=r"^ids has shape"):
        experts(tokens[:2], ids, weights)


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_the_shapes_looked_up_are_those_of_the_models_suite(device, tmp_path, monkeypatch, family):
    model, schema, asked = random_model(family, device, torch.bfloat16), builtin_schemas()["experts"], []

    def noting(*args, **kwargs):
        asked.append(schema.parse(tiletune.explain(tiletune.experts, *args, **kwargs).shape))
        return tiletune.experts(*args, **kwargs)

    monkeypatch.setattr(back_end, "experts", noting)
    model(torch.randint(100, (1, TOKENS), device=device))
    model.config.save_pretrained(tmp_path)
    assert asked == [e.shape(schema) for e in model_suite(tmp_path, [TOKENS]) if e.kernel == schema.name]


def test_no_value_is_read_on_the_host(device):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
            return operator(*args, **(kwargs or {}))

    experts, arguments = random_layer("gpt_oss", device)
    with Watch():
        run(experts, "tiletune", *arguments)
        with pytest.raises(AssertionError):
            run(experts, "eager", *arguments)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_layer_compiles_as_one_graph_with_the_same_result(device, family):
    experts, arguments = random_layer(family, device)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), experts(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 2000])
def test_a_captured_layer_follows_new_routing(device, count):
    experts, _ = random_layer("gpt_oss", device, torch.bfloat16)
    tokens = torch.randn(count, 32, device=device).bfloat16()
    weights, ids = torch.rand(count, 6, device=device).topk(3)
    experts(tokens, ids, weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts(tokens, ids, weights)
    ids.copy_(5 - ids)
    graph.replay()
    assert torch.equal(out, experts(tokens, ids, weights))


@pytest.mark.parametrize(("place", "name"), list(enumerate(["x", "ids", "weights"])))
@pytest.mark.filterwarnings("ignore")
def test_the_result_of_a_collective_is_read_and_other_unusual_tensors_are_refused(device, place, name):
    experts, plain = random_layer("qwen3_moe", device)

    def forward(x):
        return back_end.experts_forward(experts, *plain[:place], x, *plain[place + 1 :])

    assert torch.equal(forward(AsyncCollectiveTensor(plain[place])), forward(plain[place]))
    for change in REFUSED.values():
        with pytest.raises(tiletune.InputError, match=f"^{name} "):
            forward(change(plain[place]))
    with pytest.raises(tiletune.InputError, match=r"torch\.vmap"):
        torch.vmap(forward)(plain[place][None])


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("kind", ["opaque", "freed", "negated"])
def test_a_weight_that_is_not_in_its_memory_is_refused(device, name, kind):
    experts, arguments = random_layer("qwen3_moe", device)
    experts._parameters[name] = REFUSED[kind](experts._parameters[name].data)
    with pytest.raises(tiletune.InputError, match=f"^{name.removesuffix('_proj')} "):
        back_end.experts_forward(experts, *arguments)
