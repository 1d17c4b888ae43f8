import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Mxfp4Config

import tiletune
import tiletune.integrations.transformers as back_end
from support.checkpoints import fp8_checkpoint, mxfp4_checkpoint
from tiletune.autotune.suites.models import model_suite
from tiletune.autotune.values.catalog import builtin_schemas
from tiletune.integrations import fp8_layers, mxfp4_experts

BLOCK, PROMPT = [128, 128], [[5, 17, 60]]
# Of a result's norm. A row in FP8 is off by 2.7%, and a layer has three such roundings behind its result.
MOST_ERROR = {"fp8": 0.08, "mxfp4": 0.02}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "fp8": fp8_checkpoint(tmp_path_factory.mktemp("fp8"), BLOCK),
        "mxfp4": mxfp4_checkpoint(tmp_path_factory.mktemp("mxfp4")),
    }


def load(folder, device, **options):
    options = {"experts_implementation": "tiletune", "dtype": torch.bfloat16} | options
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options).to(device)


def both(folder, device):
    plain = load(folder / "plain", device, experts_implementation="eager", dtype=torch.float32)
    return load(folder / "quantised", device), plain


def experts_of(model):
    return model.model.layers[0].mlp.experts


def through_experts(model, x=None):
    like = {"device": model.device, "dtype": model.dtype}
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(3, model.config.hidden_size, generator=generator).bfloat16().to(**like)
    ids = torch.tensor([[0, 1], [2, 0], [1, 2]], device=model.device)
    return experts_of(model)(rows if x is None else x.to(**like), ids, torch.full((3, 2), 0.5, **like))


def error(got, expected):
    return ((got.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_checkpoint_gives_the_logits_of_the_same_model_dequantised(device, folders, kind):
    ours, plain = both(folders[kind], device)
    prompt = torch.tensor(PROMPT, device=device)
    assert error(ours(prompt).logits, plain(prompt).logits) < 2 * MOST_ERROR[kind]
    assert error(through_experts(ours), through_experts(plain)) < MOST_ERROR[kind]


@pytest.mark.parametrize(
    "options",
    [
        {"block": BLOCK, "scale_dtype": torch.float8_e8m0fnu},
        {"block": None, "static": True},
        {"block": BLOCK, "moe_intermediate_size": 48},
    ],
    ids=["ue8m0", "static by tensors", "short blocks"],
)
def test_other_kinds_of_fp8_scales_are_right(device, tmp_path, options):
    ours, plain = both(fp8_checkpoint(tmp_path, **options), device)
    assert error(through_experts(ours), through_experts(plain)) < MOST_ERROR["fp8"]
    x = torch.randn(2, 160, device=device).bfloat16()
    projections = (model.model.layers[0].self_attn.k_proj(x.to(model.dtype)) for model in (ours, plain))
    assert error(*projections) < MOST_ERROR["fp8"] / 2


def test_fp8_scales_that_could_mean_two_things_are_refused(device, tmp_path):
    model = load(fp8_checkpoint(tmp_path, BLOCK, moe_intermediate_size=96) / "quantised", device)
    with pytest.raises(tiletune.InputError, match="do not divide the experts' width of 96"):
        through_experts(model)


def test_fp8_experts_keep_a_gate_with_a_limit(device, folders):
    ours, plain = both(folders["fp8"], device)
    experts_of(ours).limit = 0.5
    plain.set_experts_implementation("batched_mm")  # which asks the module for its gate
    experts_of(plain)._apply_gate = experts_of(ours)._apply_gate
    assert error(through_experts(ours), through_experts(plain)) < MOST_ERROR["fp8"]


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_the_inputs_gradient_passes_the_frozen_weights(device, folders, kind):
    ours, plain = both(folders[kind], device)
    x = torch.randn(3, ours.config.hidden_size, device=device).bfloat16().float().requires_grad_()
    with torch.enable_grad():
        outs = (
            through_experts(m, x).sum() + m.model.layers[0].self_attn.k_proj(x.to(m.dtype)).sum()
            for m in (ours, plain)
        )
        assert error(*(torch.autograd.grad(out, x)[0] for out in outs)) < MOST_ERROR[kind]


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_every_parameter_that_requires_a_gradient_gets_one(device, folders, kind):
    model, prompt = load(folders[kind] / "quantised", device), torch.tensor(PROMPT, device=device)
    with torch.enable_grad():
        model(prompt, labels=prompt).loss.backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None] == []


def test_a_dense_fp8_layer_gives_the_same_with_gradients_on(device, folders):
    layer = load(folders["fp8"] / "quantised", device).model.layers[0].self_attn.k_proj
    layer.bias = torch.nn.Parameter(torch.ones(layer.out_features, device=device).bfloat16())
    x = torch.randn(3, layer.in_features, device=device).bfloat16().requires_grad_()
    expected, gradients = layer(x), []
    for run in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        with torch.enable_grad():
            out = run(x)
            assert torch.equal(out, expected)
            gradients.append(torch.autograd.grad(out.sum(), (x, layer.bias)))
    assert torch.equal(gradients[0][0], gradients[1][0])
    assert all((of_bias == 3).all() for _, of_bias in gradients)


def test_gpt_oss_never_holds_wide_weights(device, folders):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            is_scratch = "empty" in operator.__name__ or "zeros" in operator.__name__  # as split-K's sums are
            for tensor in () if is_scratch else tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and not tensor.is_meta and tensor.is_floating_point():
                    assert tensor.numel() < 3 * 64 * 96
            return result

    with Watch():
        through_experts(load(folders["mxfp4"] / "quantised", device))
        with pytest.raises(AssertionError):
            through_experts(load(folders["mxfp4"] / "plain", device))


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_casting_moving_and_saving_leave_the_weights_as_they_were(device, folders, tmp_path, kind):
    folder = folders[kind]
    if kind == "fp8":  # transformers 5.17 saves a single row of scales as a vector
        folder = fp8_checkpoint(tmp_path, [32, 32], hidden_size=64, moe_intermediate_size=64)
    model = copy.deepcopy(load(folder / "quantised", device))
    model.to(torch.float32).cpu().to(device, torch.bfloat16).save_pretrained(tmp_path)
    saved, original = (load_file(f / "model.safetensors") for f in (tmp_path, folder / "quantised"))
    assert saved.keys() == original.keys()
    for name, tensor in original.items():
        assert saved[name].dtype == tensor.dtype
        assert torch.equal(saved[name].view(torch.uint8), tensor.view(torch.uint8))
    assert torch.equal(through_experts(load(tmp_path, device)), through_experts(model))


def test_mxfp4_weights_come_back_from_a_state_dict(device, folders):
    model = load(folders["mxfp4"] / "quantised", device)
    state, key = model.state_dict(), "model.layers.0.mlp.experts.down_proj_blocks"
    model.load_state_dict(state | {key: state[key].flip(0)})
    assert torch.equal(model.state_dict()[key], state[key].flip(0))
    with pytest.raises(RuntimeError, match="down_proj takes both"):
        model.load_state_dict(state | {key: state[key][1:]})


def test_gpt_oss_is_refused_what_would_lose_its_weights(device, folders, tmp_path):
    model = load(folders["mxfp4"] / "quantised", device)
    with pytest.raises(tiletune.InputError, match="offloads"):
        model.hf_quantizer.validate_environment(device_map={"model": 0, "lm_head": "cpu"})
    model.save_pretrained(tmp_path)
    model.set_experts_implementation("eager")
    with pytest.raises(tiletune.InputError, match="no other back end"):
        through_experts(model)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file({name: t.clone() for name, t in tensors.items() if "down_proj_scales" not in name}, file)
    with pytest.raises(tiletune.InputError, match=r"has no .*down_proj_scales"):
        load(tmp_path, device)


def test_a_checkpoint_is_still_dequantised_on_request(device, folders):
    asked = Mxfp4Config(dequantize=True)
    wide = experts_of(load(folders["mxfp4"] / "quantised", device, quantization_config=asked))
    assert torch.equal(wide.down_proj, experts_of(load(folders["mxfp4"] / "plain", device)).down_proj)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_the_shapes_looked_up_are_in_the_models_suite(device, folders, monkeypatch, kind):
    model, asked = load(folders[kind] / "quantised", device), set()

    def noting(function, args, kwargs):
        schema = builtin_schemas()[function.__name__]
        asked.add((schema.name, schema.parse(tiletune.explain(function, *args, **kwargs).shape)))
        columns = args[1].shape[1] if function is tiletune.gemm else args[0].shape[1]
        return torch.zeros(3, columns, device=device, dtype=torch.bfloat16)

    for module, name in ((back_end, "experts"), (mxfp4_experts, "experts"), (fp8_layers, "gemm")):
        monkeypatch.setattr(module, name, lambda *a, name=name, **k: noting(getattr(tiletune, name), a, k))
    model(torch.tensor(PROMPT, device=device))
    listed = model_suite(folders[kind] / "quantised", [3])
    assert len(asked) == (4 if kind == "fp8" else 1)
    assert asked <= {(entry.kernel, entry.shape(builtin_schemas()[entry.kernel])) for entry in listed}


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_quantised_layer_compiles_as_one_graph(device, folders, kind):
    model = load(folders[kind] / "quantised", device)
    eager = through_experts(model)
    experts_of(model).compile(fullgraph=True, backend="aot_eager")
    assert torch.equal(through_experts(model), eager)
