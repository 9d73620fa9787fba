"""A damaged tokenizer is refused with one of our errors, or works."""

import contextlib
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realizar_jax.errors import FileError, RealizarError
from realizar_jax.formats.gguf import read_gguf
from realizar_jax.text.apr import apr_end_tokens, apr_metadata, tokenizer_from_apr
from realizar_jax.text.from_folder import tokenizer_from_folder
from realizar_jax.text.from_gguf import end_tokens, tokenizer_from_gguf
from realizar_jax.text.to_folder import folder_files
from realizar_jax.text.to_gguf import gguf_metadata
from tests.text.samples import TEXTS, save_gguf

MISSING = object()
ODD_VALUES = [
    MISSING,
    None,
    True,
    -1,
    0,
    7,
    2**32 - 2,
    2**70,
    0.5,
    "",
    "a b",
    "\ud800",
    [],
    [1],
    ["a"],
    [[]],
    {},
    {"a": 1},
]
examples = settings(max_examples=100)


def refused_or_works(load, source):
    with contextlib.suppress(RealizarError):
        tokenizer = load(source)
        ids = tokenizer.encode(TEXTS[-1])
        assert all(0 <= token < tokenizer.vocab_size for token in ids)
        tokenizer.decode(ids)
        for save in (folder_files, lambda tokenizer: apr_metadata(tokenizer, 2000)):
            with contextlib.suppress(RealizarError):
                save(tokenizer)
        tokenizer.encode_chat([{"role": "user", "content": "a"}])


def damaged_bytes(content, random):
    start = random.randrange(len(content))
    if random.random() < 0.2:
        return content[:start]
    return content[:start] + random.randbytes(1) + content[start + 1 :]


def damaged_json(value, random):
    """With one value, at any depth, removed or replaced."""
    copy = value.copy()
    key = random.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if copy[key] and isinstance(copy[key], dict | list) and random.random() < 0.8:
        copy[key] = damaged_json(copy[key], random)
    elif (odd := random.choice(ODD_VALUES)) is MISSING:
        del copy[key]
    else:
        copy[key] = odd
    return copy


@pytest.fixture(scope="module", params=["qwen2", "phi-3"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folders(save_family, family):
    return [save_family(family, older) for older in (False, True)]


@pytest.fixture(scope="module")
def tokenizer(folders):
    (folders[0] / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    return tokenizer_from_folder(folders[0])


@examples
@given(random=st.randoms(use_true_random=True))
def test_folders(folders, tmp_path, random):
    folder = shutil.copytree(random.choice(folders), tmp_path / "copy")
    path = random.choice(sorted(folder.glob("*.json")) + sorted(folder.glob("[mt]*")))
    if path.suffix == ".json" and random.random() < 0.8:
        path.write_text(json.dumps(damaged_json(json.loads(path.read_bytes()), random)))
    else:
        path.write_bytes(damaged_bytes(path.read_bytes(), random))
    try:
        refused_or_works(tokenizer_from_folder, folder)
    finally:
        shutil.rmtree(folder)


@examples
@given(random=st.randoms(use_true_random=True))
def test_gguf(tokenizer, tmp_path, random):
    path = save_gguf(tmp_path / "vocab.gguf", gguf_metadata(tokenizer, tokenizer.vocab_size))
    path.write_bytes(damaged_bytes(path.read_bytes(), random))
    with contextlib.suppress(RealizarError):
        metadata = read_gguf(path).metadata
        refused_or_works(tokenizer_from_gguf, metadata)
        end_tokens(metadata)


@examples
@given(random=st.randoms(use_true_random=True))
def test_apr(tokenizer, family, random):
    metadata = apr_metadata(tokenizer, tokenizer.vocab_size) | {"architecture": family}
    if random.random() < 0.5:
        del metadata["tokenizer.complete"], metadata["tokenizer.token_type"], metadata["tokenizer.pre_type"]
    metadata = damaged_json(metadata, random)
    refused_or_works(tokenizer_from_apr, metadata)
    with contextlib.suppress(RealizarError):
        apr_end_tokens(metadata)


@pytest.mark.parametrize(
    ("stage", "change", "cause"),
    [
        ("model", {"vocab": {"a": 2**32 - 2}, "merges": []}, "over the limit"),
        ("post_processor", {"special_tokens": {}}, "damaged"),
        ("post_processor", {"special_tokens": {"<s>": {"id": "<s>", "ids": [999], "tokens": ["<s>"]}}}, "999"),
    ],
)
def test_a_file_that_tokenizers_accepts_may_still_be_damaged(save_llama_style, stage, change, cause):
    path = save_llama_style() / "tokenizer.json"
    spec = json.loads(path.read_bytes())
    path.write_text(json.dumps(spec | {stage: spec[stage] | change}))
    with pytest.raises(FileError, match=cause):
        tokenizer_from_folder(path.parent)
