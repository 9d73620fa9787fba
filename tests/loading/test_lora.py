"""Adapters, with PEFT as the reference."""

import copy
import json
import warnings
from dataclasses import replace

import jax
import numpy as np
import optax
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import realizar_jax as rj
from realizar_jax.loading.presets import PRESETS
from tests.tiny_models import gguf_contents, reference_logits, relative_error, tiny_model, write_gguf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
slow = pytest.mark.slow

TOKENS, KEY = np.random.default_rng(0).integers(0, 96, (2, 11)), jax.random.key(0)
PATTERNS = {"rank_pattern": {"layers.1.self_attn.k_proj": 2}, "alpha_pattern": {"v_proj": 3, r"layers\.0\.mlp.*": 20}}


def with_peft(reference, folder, **settings):
    """A PEFT model with random factors, which are saved in `folder`."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted, generator = peft.get_peft_model(copy.deepcopy(reference), config).eval(), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, factor in adapted.named_parameters():
            if "lora_" in name:
                factor.normal_(0, 0.1, generator=generator)
    adapted.save_pretrained(folder)
    return adapted


def random_adapter(model, size=0.1, **options):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda factor: size * rng.standard_normal(factor.shape, np.float32), rj.lora.init(model, KEY, **options)
    )


def logits(model, adapter=None):
    return np.asarray(rj.forward(model if adapter is None else rj.lora.attach(model, adapter), TOKENS).logits)


def loss(adapter, model, tokens):
    return -rj.score(rj.lora.attach(model, adapter), tokens).mean()


@pytest.fixture(scope="module")
def llama(twins, tmp_path_factory):
    """The model, the folder of an adapter for it, and PEFT's logits."""
    (model, reference), folder = twins("llama3"), tmp_path_factory.mktemp("an adapter")
    return model, folder, reference_logits(with_peft(reference, folder, use_rslora=True, **PATTERNS), TOKENS)


def test_an_adapter_gives_pefts_logits_on_the_safetensors_and_on_the_gguf(llama, twins, tmp_path):
    model, folder, expected = llama
    permuted = rj.load(write_gguf(tmp_path / "m.gguf", *gguf_contents(twins("llama3")[1])), precision="exact")
    for each in (model, permuted):
        assert relative_error(logits(each, rj.lora.load(folder, each)), expected) < 1e-5
    assert relative_error(reference_logits(twins("llama3")[1], TOKENS), expected) > 0.1


@slow
@pytest.mark.parametrize(
    ("variant", "targets"),
    [
        ("gpt2", ["c_attn", "c_proj", "c_fc", "wpe"]),
        ("phi3", "all-linear"),
        ("llama-tied", ["embed_tokens", "lm_head"]),
        ("qwen3-next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]),
    ],
)
def test_adapters_go_both_ways_between_us_and_peft(variant, targets, twins, tmp_path):
    """Ours has an `a` for each weight of a fused tensor, where PEFT's has one for all."""
    model, reference = twins(variant)
    expected = reference_logits(with_peft(reference, tmp_path / "theirs", target_modules=targets), TOKENS)
    loaded = rj.lora.load(tmp_path / "theirs", model)
    assert relative_error(logits(model, loaded), expected) < 1e-4
    ours = random_adapter(model, rank=4, alpha=6, targets=list(loaded.factors))
    for adapter in (loaded, ours):
        back = peft.PeftModel.from_pretrained(copy.deepcopy(reference), rj.lora.save(adapter, tmp_path / "ours"))
        assert relative_error(logits(model, adapter), reference_logits(back, TOKENS)) < 1e-4


def test_part_of_a_fused_tensor_is_saved_with_its_own_rank_and_scale(twins, tmp_path):
    model, reference = twins("phi3")
    parts = (random_adapter(model, rank=2, alpha=5, targets="*.0.*.q"), random_adapter(model, rank=3, targets="*.v"))
    adapter = replace(parts[0], factors=parts[0].factors | parts[1].factors)
    merged = peft.PeftModel.from_pretrained(copy.deepcopy(reference), rj.lora.save(adapter, tmp_path))
    adapted = rj.lora.attach(model, adapter).weights
    for index, layer in enumerate(merged.merge_and_unload().model.layers):
        expected = np.concatenate([adapted[f"layers.{index}.attention.{name}"] for name in "qkv"])
        assert relative_error(layer.self_attn.qkv_proj.weight.detach(), expected) < 1e-6


@slow
def test_an_adapter_follows_a_matrix_whose_columns_the_gguf_moves(twins, tmp_path):
    model = rj.quantize(twins("qwen3.5")[0], "Q8_0")
    assert model.layers[0].delta.out.layout == "rearranged"
    adapter = random_adapter(model, targets="*.delta.out")
    assert relative_error(logits(model, adapter), logits(rj.lora.merge(model, adapter, weights="F32"))) < 1e-4


@slow
@pytest.mark.parametrize(("kernels", "remat"), [("auto", False), ("auto", True), ("reference", False)])
def test_gradients_through_packed_weights_match_torchs_on_the_dequantised_model(kernels, remat, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    reference = tiny_model("llama", **sizes)
    reference.save_pretrained(tmp_path / "dense")
    model = rj.quantize(rj.load(tmp_path / "dense", precision="exact"), "Q4_K_M")
    assert {"Q4_K", "Q6_K"} <= {getattr(weight, "type", None) for weight in model.weights.values()}
    adapted = with_peft(type(reference).from_pretrained(rj.save(model, tmp_path / "unpacked")), tmp_path / "adapter")
    adapted(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()

    adapter = rj.lora.load(tmp_path / "adapter", model)
    gradient = jax.jit(jax.grad(loss))(adapter, model.with_options(kernels=kernels, remat=remat), TOKENS)
    found = load_file(rj.lora.save(gradient, tmp_path / "gradient") / "adapter_model.safetensors")
    expected = {name.replace(".default", ""): x.grad for name, x in adapted.named_parameters() if x.requires_grad}
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name].numpy()) for name in found) < 1e-4


@slow
def test_training_lowers_the_loss_on_held_out_sequences(twins):
    """Each sequence counts up by three from its own start."""
    model, optimizer = rj.quantize(twins("qwen3")[0].with_options(precision="fast"), "Q4_0"), optax.adamw(1e-2)
    sequences = (np.random.default_rng(0).permutation(96)[:, None] + 3 * np.arange(8)) % 96
    held_out, batches = sequences[:16], sequences[16:].reshape(5, 16, 8)

    @jax.jit
    def step(adapter, state, model, tokens):
        value, gradient = jax.value_and_grad(loss)(adapter, model, tokens)
        changes, state = optimizer.update(gradient, state, adapter)
        return optax.apply_updates(adapter, changes), state, value

    adapter = rj.lora.init(model, KEY)
    state = jax.device_put(optimizer.init(adapter), model.device)
    before = step(adapter, state, model, held_out)[2]
    assert float(before) == pytest.approx(-float(rj.score(model, held_out).mean()), rel=1e-2)
    for tokens in [*batches] * 12:
        adapter, state, _ = step(adapter, state, model, tokens)
    assert step(adapter, state, model, held_out)[2] < np.log(96) / 2 < before / 2


@slow
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_gradient_step_never_holds_the_model_unpacked(kernels):
    """Kernels hold no matrix whole. XLA holds a few, of the 30."""
    model = rj.random_model(replace(PRESETS["tiny"], layers=4), weights="Q8_0", kernels=kernels)
    largest = 4 * max(np.prod(weight.shape) for weight in model.weights.values())
    compiled = jax.jit(jax.grad(loss)).lower(rj.lora.init(model, KEY, rank=1), model, TOKENS[:1, :3]).compile()
    assert (
        compiled.memory_analysis().temp_size_in_bytes < (4 if "reference" in model.kernels().values() else 1) * largest
    )


@slow
def test_generate_and_a_second_adapter_see_the_update(llama):
    model, folder, _ = llama
    first, second = rj.lora.load(folder, model), random_adapter(model, targets=["*.q", "*.down"])
    attached = rj.lora.attach(rj.lora.attach(model, first), second)
    merged = rj.lora.merge(rj.lora.merge(model, first), second)
    ours, expected = (rj.generate(each, TOKENS, max_new_tokens=6, eos=()) for each in (attached, merged))
    assert np.array_equal(ours.tokens, expected.tokens)
    assert relative_error(ours.logprobs, np.asarray(expected.logprobs)) < 1e-4


def test_merging_and_dequantising_give_pefts_model(llama):
    model, folder, expected = llama
    adapter = rj.lora.load(folder, model)
    merged = rj.lora.merge(model, adapter)
    assert relative_error(logits(merged), expected) < 1e-5
    dense = rj.dequantize(rj.lora.attach(model, adapter), name := "layers.1.attention.k")
    assert relative_error(dense.weights[name], np.asarray(merged.weights[name])) < 1e-6


def test_merged_packed_weights_stay_packed_and_a_lost_update_is_reported(llama):
    model, name = rj.quantize(llama[0], "Q4_0"), "layers.0.mlp.up"
    adapter = random_adapter(model, 0.05, targets=name)
    with warnings.catch_warnings(action="error"):
        merged = rj.lora.merge(model, adapter)
    assert (merged.weights[name].type, merged.embedding) == ("Q8_0", model.embedding)
    factors, change = adapter.factors[name], np.asarray(merged.weights[name]) - np.asarray(model.weights[name])
    assert np.linalg.norm(change - factors.b @ factors.a) < 0.15 * np.linalg.norm(factors.b @ factors.a)
    with pytest.warns(UserWarning, match="of the adapter's update"):
        rj.lora.merge(model, adapter, weights="Q4_0")


def test_what_a_file_would_drop_is_refused(llama, tmp_path):
    model = llama[0]
    attached = rj.lora.attach(model, rj.lora.load(llama[1], model))
    edited = model.with_edits(rj.edits.ablate("layers.0.mlp.out"))
    for changed, reason in ((attached, "adapter attached"), (edited, "has edits")):
        with pytest.raises(rj.InputError, match=reason):
            rj.save(changed, tmp_path / "m.gguf")
    with pytest.raises(rj.InputError, match="adapter attached"):
        rj.quantize(attached, "Q8_0")
    assert rj.quantize(edited, "Q8_0").edits == edited.edits
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"some_later_variant": {"on": 1}}, "some_later_variant"),
        ({"lora_alpha": "8"}, "lora_alpha must be"),
        ({"alpha_pattern": {"(": 2}}, "no regular expression"),
    ],
)
def test_settings_that_change_the_maths_are_refused_by_name(llama, tmp_path, settings, reason):
    model, folder, _ = llama
    (tmp_path / "adapter_model.safetensors").symlink_to(folder / "adapter_model.safetensors")
    text = json.dumps(json.loads((folder / "adapter_config.json").read_text()) | settings)
    (tmp_path / "adapter_config.json").write_text(text, encoding="utf-8-sig")
    with pytest.raises(rj.RealizarError, match=reason):
        rj.lora.load(tmp_path, model)


A, EMBEDDING = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight", "base_model.model.model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors: tensors.pop(A), "up_proj.lora_B.weight' is not one of a pair"),
        (lambda tensors: tensors.update({A: tensors[A][:, :32].clone()}), r"up_proj have shapes \(4, 32\)"),
        (lambda tensors: tensors[A].fill_(np.nan), "not finite"),
        (lambda tensors: tensors.update({A: tensors[A].int()}), "not an array of floats"),
        (lambda tensors: tensors.update({EMBEDDING: torch.ones(96, 64)}), "needs another base"),
        (lambda tensors: tensors.clear(), "no factors"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(llama, tmp_path, change, reason):
    model, folder, _ = llama
    (tmp_path / "adapter_config.json").symlink_to(folder / "adapter_config.json")
    change(tensors := load_file(folder / "adapter_model.safetensors"))
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(rj.RealizarError, match=reason):
        rj.lora.load(tmp_path, model)


def test_bad_arguments_are_refused_and_lose_nothing(llama, twins, tmp_path):
    model, folder, _ = llama
    adapter = rj.lora.load(folder, model)
    saved = (rj.lora.save(adapter, tmp_path / "kept") / "adapter_model.safetensors").read_bytes()
    refusals = {
        "did you mean 'layers.0.mlp.up'": lambda: rj.lora.init(model, KEY, targets="layers.0.mlp.upp"),
        "rank must be": lambda: rj.lora.init(model, KEY, rank=0),
        "alpha must be": lambda: rj.lora.init(model, KEY, alpha=float("nan")),
        "random key": lambda: rj.lora.init(model, 0),
        "do not fit": lambda: rj.lora.attach(twins("phi3")[0], adapter),
        "an Adapter is needed": lambda: rj.lora.attach(model, adapter.factors),
        "no adapter_config.json": lambda: rj.lora.load(tmp_path, model),
        "names a file": lambda: rj.lora.save(adapter, tmp_path / "adapter.safetensors"),
        "not finite": lambda: rj.lora.save(jax.tree.map(lambda x: np.nan * np.asarray(x), adapter), tmp_path / "kept"),
    }
    for reason, call in refusals.items():
        with pytest.raises(rj.RealizarError, match=reason):
            call()
    assert (tmp_path / "kept/adapter_model.safetensors").read_bytes() == saved


@slow
def test_an_adapter_has_forward_derivatives_and_a_gradient_for_each_example(llama):
    model = llama[0]
    adapter = random_adapter(model, targets=["*.1.*.v", "*.1.*.down"])

    @jax.jit
    def derivatives(adapter, model):
        each = jax.vmap(jax.grad(loss), (None, None, 0))(adapter, model, TOKENS[:, None])
        return each, jax.jvp(lambda adapter: loss(adapter, model, TOKENS), [adapter], [adapter])[1]

    each, slope = derivatives(adapter, model)
    step = [float(loss(jax.tree.map(lambda x, k=k: k * x, adapter), model, TOKENS)) for k in (0.95, 1.05)]
    along = sum(map(np.vdot, (x.mean(0) for x in jax.tree.leaves(each)), jax.tree.leaves(adapter)))
    assert [float(slope), along] == pytest.approx(2 * [(step[1] - step[0]) / 0.1], rel=1e-2)
