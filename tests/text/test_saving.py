import json

import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.formats.gguf import read_gguf
from realizar_jax.text.apr import apr_metadata, tokenizer_from_apr
from realizar_jax.text.from_folder import tokenizer_from_folder
from realizar_jax.text.from_gguf import tokenizer_from_gguf
from realizar_jax.text.to_folder import folder_files
from realizar_jax.text.to_gguf import gguf_metadata
from realizar_jax.text.tokenizer import Tokenizer
from tests.text.samples import FAMILIES, SPECIALS, TEXTS, generated, llama_cpp_ids, save_gguf

TEMPLATES = {"default": "a{{ eos_token }}\n", "tool_use": "b", "rag": "é"}


def save_folder(tokenizer, folder):
    for name, content in folder_files(tokenizer).items():
        (folder / name).parent.mkdir(exist_ok=True)
        if content is None:
            (folder / name).unlink(missing_ok=True)
        else:
            (folder / name).write_bytes(content)
    return folder


def via_gguf(tokenizer, folder):
    path = save_gguf(folder / "vocab.gguf", gguf_metadata(tokenizer, tokenizer.vocab_size + 3))
    return tokenizer_from_gguf(read_gguf(path).metadata)


def via_apr(tokenizer, _):
    return tokenizer_from_apr(json.loads(json.dumps(apr_metadata(tokenizer, tokenizer.vocab_size))))


def via_folder(tokenizer, folder):
    return tokenizer_from_folder(save_folder(tokenizer, folder))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("older", [False, True], ids=["tokenizer.json", "older files"])
def test_a_tokenizer_survives_every_format(save_family, tmp_path, family, older):
    source = save_family(family, older)
    config = json.loads((source / "tokenizer_config.json").read_text())
    config["chat_template"] = [{"name": name, "template": template} for name, template in TEMPLATES.items()]
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    original = tokenizer = tokenizer_from_folder(source)
    expected = [original.encode(text) for text in TEXTS]
    for via in (via_folder, via_apr, via_gguf, via_folder, via_gguf, via_apr):
        tokenizer = via(tokenizer, tmp_path)
        assert [tokenizer.encode(text) for text in TEXTS] == expected
        assert list(map(tokenizer.decode, expected)) == list(map(original.decode, expected))
        assert tokenizer.special_tokens == original.special_tokens
        assert tokenizer.chat_templates == TEMPLATES


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_reads_our_folder(save_family, tmp_path, family):
    tokenizer = via_gguf(tokenizer_from_folder(save_family(family)), tmp_path)
    save_folder(tokenizer, tmp_path)
    # For the model types qwen2 and qwen3_5, AutoTokenizer imposes Qwen's split rule on any files.
    for model_type in {FAMILIES[family][0], "llama", "mistral", "phi3", "gpt2", "gemma3_text", "qwen3"}:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        reference = AutoTokenizer.from_pretrained(tmp_path)
        assert reference(TEXTS)["input_ids"] == list(map(tokenizer.encode, TEXTS))
        assert reference.special_tokens_map == tokenizer.special_tokens


@pytest.mark.llamacpp
@pytest.mark.parametrize("family", [*FAMILIES, "smollm2"])
def test_llama_cpp_reads_our_metadata(save_family, smollm2, tmp_path, family):
    tokenizer = tokenizer_from_folder(smollm2 if family == "smollm2" else save_family(family))
    # The cases where llama.cpp departs from transformers, which docs/text.md lists.
    departures = {"qwen2": ["\u0301"], "qwen3.5": ["\u0301"], "phi-3": ["\u00a0", "\u3000"], "llama-2": ["</s>"]}
    text = "a" + generated(3000, extra=SPECIALS, without=departures.get(family, []))
    assert llama_cpp_ids(tmp_path, gguf_metadata(tokenizer, tokenizer.vocab_size + 5), text) == tokenizer.encode(text)


@pytest.mark.parametrize("name", ["llama-spm", "deepseek-coder"])
def test_published_vocabularies_survive_apr_exactly_and_a_folder_in_effect(shared_data, tmp_path, name):
    metadata = read_gguf(shared_data / "vocab" / f"ggml-vocab-{name}.gguf").metadata
    tokenizer = tokenizer_from_gguf(metadata)
    written = gguf_metadata(via_apr(tokenizer, None), tokenizer.vocab_size)
    assert written.keys() == {key for key in metadata if key.startswith("tokenizer.")}
    for key, value in written.items():
        if isinstance(value, np.ndarray):
            np.testing.assert_array_equal(value, metadata[key], strict=True)
        else:
            assert value == metadata[key]
    again = via_gguf(via_folder(tokenizer, tmp_path), tmp_path)
    text = generated(2000) + "".join(" " * count + "a" for count in range(40))
    assert again.encode(text) == tokenizer.encode(text)


def test_saving_over_another_tokenizer_leaves_nothing_of_it(save_family, llama_style):
    folder = save_family("phi-2")
    (folder / "chat_template.jinja").write_text("stale")
    tokenizer = via_folder(llama_style, folder)
    assert {path.name for path in folder.glob("*.*")} == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert (tokenizer.special_tokens, tokenizer.chat_template) == (llama_style.special_tokens, None)


def test_a_template_is_never_saved_outside_the_folder(llama_style):
    metadata = gguf_metadata(llama_style, llama_style.vocab_size) | {"tokenizer.chat_template.../a": ""}
    with pytest.raises(UnsupportedError, match=r"'\.\./a'"):
        folder_files(tokenizer_from_gguf(metadata))


def test_the_vocabulary_takes_the_size_of_the_embedding(save_family):
    tokenizer = tokenizer_from_folder(save_family("mistral", older=True))
    size = tokenizer.vocab_size
    padded = gguf_metadata(tokenizer, size + 2)
    assert padded["tokenizer.ggml.tokens"][size - 1 :] == ["[INST]", f"[PAD{size}]", f"[PAD{size + 1}]"]
    assert padded["tokenizer.ggml.token_type"][size - 1 :].tolist() == [3, 5, 5]
    assert len(padded["tokenizer.ggml.scores"]) == size + 2
    assert len(gguf_metadata(tokenizer, size - 1)["tokenizer.ggml.tokens"]) == size - 1
    with pytest.raises(InputError, match=f"{size} tokens"):
        gguf_metadata(tokenizer, size - 2)


def byte_level(whole_words=False, **stages):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2}, [], ignore_merges=whole_words))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    for stage, value in stages.items():
        setattr(backend, stage, value)
    return backend


def split_by(pattern, behavior="isolated", invert=False):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), behavior, invert)
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


def test_the_split_rule_is_known_by_its_content(smol):
    llama3 = TikTokenConverter().pattern
    for name, backend in {
        "llama-bpe": byte_level(whole_words=True, pre_tokenizer=split_by(llama3)),
        "dbrx": byte_level(pre_tokenizer=split_by(llama3, "removed", invert=True)),
        "gpt-2": byte_level(),
    }.items():
        assert gguf_metadata(Tokenizer(backend), 3)["tokenizer.ggml.pre"] == name
    assert gguf_metadata(smol, smol.vocab_size)["tokenizer.ggml.pre"] == "smollm"


def test_what_gguf_cannot_hold_is_refused_by_name_and_still_saves_as_a_folder(tmp_path):
    never_merged = tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [], byte_fallback=True)
    two_in_front = processors.TemplateProcessing("b c $A", special_tokens=[("b", 1), ("c", 2)])
    for cause, backend in {
        "split rule.*a-z": byte_level(pre_tokenizer=split_by("[a-z]+")),
        "ignore_merges is True": byte_level(whole_words=True),
        "pre-tokenizer step": byte_level(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
        "Lowercase": byte_level(normalizer=normalizers.Lowercase()),
        "post-processor": byte_level(post_processor=two_in_front),
        "Unigram": byte_level(model=tokenizers.models.Unigram([("a", 0.0), ("b", 0.0)], 0)),
        "neither byte-level nor": byte_level(pre_tokenizer=None),
        "never make the token 'ab'": byte_level(model=never_merged, pre_tokenizer=None),
    }.items():
        tokenizer = Tokenizer(backend)
        with pytest.raises(UnsupportedError, match=cause):
            gguf_metadata(tokenizer, 8)
        assert via_folder(tokenizer, tmp_path).encode("ab a") == backend.encode("ab a").ids


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
def test_how_an_added_token_meets_its_neighbours_survives_gguf_and_apr(flag):
    backend = byte_level()
    backend.add_tokens([tokenizers.AddedToken("cab", normalized=False, **{flag: True})])
    tokenizer, size, text = Tokenizer(backend), backend.get_vocab_size(), "a cab acab b"
    for loaded in (
        tokenizer_from_gguf(gguf_metadata(tokenizer, size)),
        tokenizer_from_apr(apr_metadata(tokenizer, size)),
    ):
        assert loaded.encode(text) == backend.encode(text).ids
