import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.text.tokenizer import Tokenizer


def streamed(tokenizer, ids, context=(), **options):
    decoder = tokenizer.stream_decoder(context, **options)
    return [*map(decoder.push, ids), decoder.flush()]


# The low ids are the special tokens and the single bytes, which make broken characters.
@given(st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=40), st.booleans())
def test_any_ids_decode_and_stream_as_transformers_decodes_them(smol, smol_reference, ids, skip_special):
    expected = smol_reference.decode(ids, skip_special_tokens=skip_special)
    assert smol.decode(ids, skip_special=skip_special) == expected
    assert "".join(streamed(smol, ids, skip_special=skip_special)) == expected


@pytest.mark.parametrize("name", ["smol", "llama_style"])
def test_a_character_is_never_split(request, name):
    tokenizer = request.getfixturevalue(name)
    text = "a😊 日本語"
    pieces = streamed(tokenizer, tokenizer.encode(text, add_special=False))
    assert "" in pieces[:-1]
    assert "".join(pieces) == text


@given(st.text(), st.data())
def test_a_stream_continues_its_context_from_any_token(llama_style, text, data):
    ids = llama_style.encode("a" + text.replace("▁", ""), add_special=False, parse_special=False)
    cut = data.draw(st.integers(0, len(ids)))
    head = "".join(streamed(llama_style, ids[:cut])[:-1])
    assert head + "".join(streamed(llama_style, ids[cut:], ids[:cut])) == "a" + text.replace("▁", "")


def test_the_leading_space_is_dropped_only_at_the_start_of_the_text(llama_style):
    bos, first, second = llama_style.encode("a b")
    assert streamed(llama_style, [second], [bos, first], skip_special=True) == [" b", ""]
    assert streamed(llama_style, [second], [bos], skip_special=True) == ["b", ""]


def test_flush_shows_an_unfinished_character(llama_style):
    ids = llama_style.encode("a😊", add_special=False)
    assert streamed(llama_style, ids[:-1]) == ["a", "", "", "", "\ufffd"]


def test_bytes_that_start_no_character_are_not_held_back(llama_style):
    stray = 3 + 0x80
    assert streamed(llama_style, [stray] * 1000) == ["\ufffd"] * 1000 + [""]


def test_arrays_decode_like_lists(smol):
    assert smol.decode(np.array(smol.encode("Hello there"), np.int32)) == "Hello there"


@pytest.mark.parametrize("ids", [[-1], [49152], [2**70], [1.0], ["a"], np.zeros((1, 2), int)])
def test_a_bad_id_is_refused(smol, ids):
    for call in (smol.decode, smol.pieces, smol.stream_decoder):
        with pytest.raises(InputError, match="token id"):
            call(ids)


def test_a_decoder_of_another_kind_is_refused_by_name():
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0}))
    backend.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(UnsupportedError, match="WordPiece"):
        Tokenizer(backend)
