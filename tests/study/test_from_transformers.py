"""Reading a transformers model as users load it. `test_sites_match.py` holds the values against ours."""

import numpy as np
import peft
import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import realizar_jax as rj
from realizar_jax.study.from_transformers import run, site_names
from tests.tiny_models import SHAPE, reference_logits, relative_error, save_tiny, tiny_model

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 24))


def state(model):
    """All that reading might disturb."""
    modules = [(m.training, dict(m._forward_hooks), dict(m._forward_pre_hooks)) for m in model.modules()]
    settings = model.config._attn_implementation, model.config._experts_implementation
    return modules, settings, dict(vars(ALL_ATTENTION_FUNCTIONS)), model.dtype


def test_sites_are_what_transformers_reports_itself():
    model = tiny_model("mixtral")
    found = run(model, TOKENS, site_names(model))
    with torch.no_grad():
        own = model(torch.tensor(TOKENS), output_hidden_states=True, output_attentions=True, output_router_logits=True)
    for name, expected in {
        "embedding": own.hidden_states[0],
        "layers.0.output": own.hidden_states[1],
        "final_norm": own.hidden_states[2],
        "layers.1.attention.weights": own.attentions[1].transpose(1, 2),
        "layers.1.mlp.router": own.router_logits[1].reshape(2, 24, -1),
        "logits": own.logits,
    }.items():
        assert relative_error(found[name], expected.numpy()) < 1e-5, name
    assert list(found) == site_names(model)


@pytest.mark.parametrize("variant", ["gpt2", "qwen3-moe"])
def test_a_model_as_users_load_it_is_read_and_left_as_it_was(tmp_path, variant):
    plain = save_tiny(tmp_path, variant)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()  # GPT-2 has dropout.
    model.lm_head.eval()
    before, names = state(model), site_names(model)
    assert model.config._attn_implementation == "sdpa"

    expected = run(plain, TOKENS, names)
    for chosen in (names, [name for name in names if not name.endswith(("weights", "hidden"))]):
        for name, values in run(model, TOKENS, chosen, stepwise_from=20).items():
            assert relative_error(values, expected[name]) < 1e-5, name
    assert state(model) == before

    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        run(model, TOKENS, names, inputs={"layers.1.input": expected["layers.1.input"]})
    assert state(model) == before


def test_bfloat16_is_run_as_bfloat16():
    model = tiny_model("llama").to(torch.bfloat16)
    found = run(model, TOKENS, site_names(model), inputs={"layers.0.input": np.ones((2, 24, 64), np.float32)})
    with torch.no_grad():
        expected = model(inputs_embeds=torch.ones(2, 24, 64, dtype=torch.bfloat16)).logits.float()
    assert {values.dtype for values in found.values()} == {np.dtype(np.float32)}
    np.testing.assert_array_equal(found["logits"], expected)


def test_a_peft_model_shows_its_adapted_products():
    names = site_names(base := tiny_model("phi3"))
    unadapted = run(base, TOKENS, names)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    found = run(model, TOKENS, names, stepwise_from=22)
    assert site_names(model) == names
    assert relative_error(found["layers.0.attention.k"], unadapted["layers.0.attention.k"]) > 0.01
    for name, expected in run(model.merge_and_unload(), TOKENS, names).items():
        assert relative_error(found[name], expected) < 1e-4, name


def test_the_text_model_is_found_in_a_multimodal_one():
    text = tiny_model("gemma3")
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    found = run(whole, TOKENS, site_names(whole))
    for name, expected in run(text, TOKENS, site_names(text)).items():
        assert relative_error(found[name], expected) < 1e-5, name


def test_inputs_replace_what_a_layer_and_the_head_read():
    model = tiny_model("llama")
    names = site_names(model)
    own, other = run(model, TOKENS, names), run(model, TOKENS[::-1], names)
    inputs = {"layers.0.input": other["embedding"], "layers.1.input": own["layers.1.input"]}
    inputs["layers.1.output"] = other["layers.1.output"]
    found = run(model, TOKENS, names, inputs=inputs, stepwise_from=20)
    for name in names:
        source = own if name.startswith(("embedding", "layers.1.")) else other
        assert relative_error(found[name], source[name]) < 1e-5, name


def test_an_unknown_family_gives_its_logits_alone():
    model = transformers.OlmoForCausalLM(transformers.OlmoConfig(**SHAPE))
    assert site_names(model) == ["logits"]
    found = run(model, TOKENS, ["logits"], stepwise_from=20)
    assert relative_error(found["logits"], reference_logits(model, TOKENS)) < 1e-5


@pytest.mark.parametrize(
    ("tokens", "site", "inputs", "message"),
    [
        (TOKENS[0], "logits", {}, r"integers \[batch, tokens\]"),
        (TOKENS + 96, "logits", {}, "ids from 0 to 95"),
        (TOKENS, "layers.0.mlp.router", {}, "does not show the site 'layers.0.mlp.router'"),
        (TOKENS, "logits", {"layers.0.output": np.zeros((2, 24, 64))}, "can be replaced"),
        (TOKENS, "logits", {"layers.0.input": np.zeros((2, 25, 64))}, r"shape \[2, 24, 64\]"),
    ],
)
def test_bad_input_is_refused(tokens, site, inputs, message):
    with pytest.raises(rj.InputError, match=message):
        run(tiny_model("llama"), tokens, [site], inputs=inputs)


def test_models_without_logits_for_each_token_are_refused():
    with pytest.raises(rj.InputError, match="no output head"):
        run(tiny_model("llama").model, TOKENS, ["logits"])
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=24)
    with pytest.raises(rj.InputError, match="virtual tokens"):
        run(peft.get_peft_model(tiny_model("llama"), tuning), TOKENS, ["logits"])
