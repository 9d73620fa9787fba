import codecs
import json

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.text.from_folder import tokenizer_files, tokenizer_from_folder
from tests.text.samples import FAMILIES, TEXTS, generated, train_sentencepiece

CHAT = [{"role": "user", "content": "ab"}]


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"legacy": True},
        {"add_prefix_space": False},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"added_tokens_decoder": {"267": {"content": "<t>", "rstrip": True, "normalized": False, "special": False}}},
        {"additional_special_tokens": ["<t>"]},
        {"pad_token": {"__type": "AddedToken", "content": "<t>", "normalized": False}},
    ],
    ids=str,
)
def test_sentencepiece_equals_transformers(save_llama_style, config):
    folder = save_llama_style(**config)
    tokenizer, reference = tokenizer_from_folder(folder), AutoTokenizer.from_pretrained(folder)
    for text in ["", "ab b", " a  b", "a</s>b", "a</s> b", "é😊\n", "a<t> b"]:
        ids = reference.encode(text)
        assert tokenizer.encode(text) == ids
        assert tokenizer.encode(text, parse_special=False) == reference.encode(text, split_special_tokens=True)
        for skip in (False, True):
            assert tokenizer.decode(ids, skip_special=skip) == reference.decode(ids, skip_special_tokens=skip)


def test_saved_padding_and_truncation_do_not_apply(save_llama_style, llama_style):
    folder = save_llama_style()
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_padding(length=4)
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = tokenizer_from_folder(folder)
    assert [len(tokenizer.encode(text)) for text in ("a", "a b a b a b")] == [2, 7]


def test_ids_that_pad_the_embedding_decode_to_nothing(save_llama_style):
    folder = save_llama_style()
    (folder / "config.json").write_text('{"vocab_size": 320}')
    tokenizer = tokenizer_from_folder(folder)
    assert tokenizer.decode([319, *tokenizer.encode("ab", add_special=False), 300]) == "ab"
    with pytest.raises(InputError, match="320"):
        tokenizer.decode([320])


def test_the_template_file_wins_and_may_come_from_windows(save_llama_style):
    folder = save_llama_style(chat_template="from the config")
    (folder / "chat_template.jinja").write_bytes(b"{% if true %}\r\none\r\ntwo{% endif %}\r\n")
    for path in folder.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert tokenizer_from_folder(folder).render(CHAT) == "one\ntwo"


def test_named_templates_are_chosen_as_transformers_chooses(save_llama_style):
    folder = save_llama_style(chat_template=[{"name": name, "template": name} for name in ("tool_use", "default")])
    tokenizer, reference = tokenizer_from_folder(folder), AutoTokenizer.from_pretrained(folder)
    for tools in (None, [{"type": "function"}]):
        assert tokenizer.render(CHAT, tools=tools) == reference.apply_chat_template(CHAT, tools=tools, tokenize=False)


def test_special_tokens_map_names_the_tokens_of_an_older_checkpoint(save_llama_style):
    folder = save_llama_style(chat_template="{{ eos_token }}", eos_token=None)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    assert tokenizer_from_folder(folder).render(CHAT) == "</s>"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b'{"model": {'),
        ("tokenizer.json", b"\xff\xfe"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", b'{"bos_token": 7}'),
        ("tokenizer_config.json", b'{"chat_template": [{"name": "default"}]}'),
        ("config.json", b'{"vocab_size": "many"}'),
    ],
)
def test_a_missing_or_damaged_file_is_named(save_llama_style, name, content):
    folder = save_llama_style()
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_bytes(content)
    with pytest.raises(FileError, match=name):
        tokenizer_from_folder(folder)


def test_a_merge_that_makes_tokenizers_panic_is_a_file_error(tmp_path):
    model = {"type": "BPE", "vocab": {"aaaa": 0, "bbbb": 1}, "merges": ["aaaa bbbb"]}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    with pytest.raises(FileError, match="is not a tokenizer"):
        tokenizer_from_folder(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("older", [False, True], ids=["tokenizer.json", "older files"])
def test_each_family_equals_transformers(save_family, family, older):
    tokenizer = tokenizer_from_folder(save_family(family, older))
    reference = AutoTokenizer.from_pretrained(save_family(family, older and family != "qwen3.5"))
    assert list(map(tokenizer.encode, TEXTS)) == reference(TEXTS)["input_ids"]
    assert tokenizer.special_tokens == reference.special_tokens_map


@pytest.mark.parametrize("family", ["mistral", "gemma"])
def test_tokenizer_model_equals_sentencepiece(save_family, family):
    folder, text = save_family(family, older=True), generated(3000)
    reference = sentencepiece.SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())
    tokenizer = tokenizer_from_folder(folder)
    assert tokenizer.encode(text) == reference.encode(text, add_bos=True)
    assert tokenizer.decode(reference.encode(text)) == text


def test_older_files_may_come_from_windows(save_family):
    folder = save_family("phi-2", older=True)
    expected = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    for path in folder.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + (path.read_bytes() + b"\n").replace(b"\n", b"\r\n"))
    assert list(map(tokenizer_from_folder(folder).encode, TEXTS)) == expected


def test_older_files_that_need_more_than_is_known_are_refused_by_name(save_family):
    folder = save_family("gpt-2", older=True)
    (folder / "config.json").unlink()
    with pytest.raises(UnsupportedError, match="split rule is unknown"):
        tokenizer_from_folder(folder)
    for cause, options in {"UNIGRAM": {"model_type": "unigram"}, "byte fallback": {"byte_fallback": False}}.items():
        (folder / "tokenizer.model").write_bytes(train_sentencepiece(**options))
        with pytest.raises(UnsupportedError, match=cause):
            tokenizer_from_folder(folder)


@pytest.mark.parametrize("lines", [0, 500, -1])
def test_a_truncated_list_of_merges_is_noticed(save_family, lines):
    path = save_family("gpt-2", older=True) / "merges.txt"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:lines]))
    with pytest.raises(FileError, match=r"merges\.txt is truncated"):
        tokenizer_from_folder(path.parent)


def test_only_one_vocabulary_is_fetched():
    wanted = ["config.json", "additional_chat_templates/rag.jinja", "tokenizer.model"]
    assert tokenizer_files([*wanted, "vocab.json", "merges.txt", "onnx/tokenizer.json", "notes.jinja"]) == wanted
