"""Files from llama.cpp's converter, against transformers on the checkpoints that they came from."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers

import realizar_jax as rj
from benchmarks import llamacpp
from benchmarks.accuracy import by_decode, by_prefill, llamacpp_kl
from benchmarks.model_files import GPT2, hub_folder, real_gguf, smollm2_gguf
from tests.tiny_models import (
    LOST_IN_GGUF,
    SHAPE,
    VARIANTS,
    assert_matches_every_way,
    reference_logits,
    relative_error,
    save_tiny,
    tiny_model,
)

pytestmark = pytest.mark.llamacpp


def test_smollm2_matches_transformers(smollm2):
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    prompt = transformers.AutoTokenizer.from_pretrained(smollm2).encode("The history of the printing press begins")
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=64, do_sample=False).numpy()
    expected = reference_logits(reference, tokens)

    model = rj.load(smollm2_gguf("F32"), precision="exact")
    assert relative_error(by_prefill(model, tokens), expected) < 1e-4
    assert relative_error(by_decode(model, tokens), expected) < 1e-4
    generated = rj.generate(model, [prompt], max_new_tokens=64, eos=())
    np.testing.assert_array_equal(generated.tokens, tokens[:, len(prompt) :])


@pytest.fixture(scope="module")
def converted(tmp_path_factory, text):
    """A folder for each variant, with llama.cpp's conversion of it beside it."""
    root = tmp_path_factory.mktemp("converted")
    options = {"model_type": "bpe", "vocab_size": SHAPE["vocab_size"], "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=root / "tokenizer", **options)
    for variant in VARIANTS:
        save_tiny(root / variant, variant)
        shutil.copy(root / "tokenizer.model", root / variant)
    llamacpp.run(
        sys.executable, Path(__file__).with_name("convert_all.py"), llamacpp.source(), *map(root.joinpath, VARIANTS)
    )
    return root


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    words = ["".join(np.random.default_rng(seed).choice(list("abcdefgh"), 1 + seed % 5)) for seed in range(600)]
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_text(" ".join(words))
    return path


@pytest.mark.parametrize("variant", VARIANTS)
def test_small_random_models_match_transformers(converted, variant):
    model = rj.load(converted / f"{variant}.gguf", precision="exact", overrides=LOST_IN_GGUF.get(variant))
    assert_matches_every_way(model, tiny_model(variant), np.random.default_rng(0).integers(96, size=(2, 90)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_llamacpp_runs_our_files_as_it_runs_its_own(converted, variant, text, tmp_path):
    """Its own tools make the base. Ours comes from the same checkpoint, with only the tokenizer borrowed."""
    theirs = converted / f"{variant}.gguf"
    model, tokenizer = rj.load(converted / variant), rj.load_tokenizer(theirs)
    packed = rj.quantize(model, "Q8_0"), llamacpp.quantize(theirs, tmp_path / "theirs.gguf", "Q8_0")
    for ours, base in ((model, theirs), packed):
        (kl,) = llamacpp_kl(text, base, [rj.save(ours, tmp_path / "ours.gguf", tokenizer=tokenizer)], context=64)
        assert abs(kl) < 1e-5


def test_real_gpt2_matches_transformers():
    reference = transformers.AutoModelForCausalLM.from_pretrained(hub_folder(GPT2), attn_implementation="eager")
    path = real_gguf(GPT2, "F32")
    tokens = np.array([rj.load_tokenizer(path).encode("The history of the printing press begins in 1440, in Mainz.")])
    assert_matches_every_way(rj.load(path, precision="exact"), reference, tokens)


def test_the_files_tokenizer_gives_the_ids_of_tokenizer_json(smollm2, wikitext):
    text = wikitext.read_text(encoding="utf-8")
    expected = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(text).ids
    assert rj.load_tokenizer(smollm2_gguf("Q4_K_M")).encode(text) == expected
