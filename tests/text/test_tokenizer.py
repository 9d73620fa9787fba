from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from realizar_jax.errors import InputError

FRAGMENTS = ["<|im_end|>", "<|im_start|>", " ", "  ", "\r\n", "2024", "'s", "naïve", "😊", "日本語"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), max_size=12).map("".join)


@given(texts, st.booleans())
@example("", True)
@example("a  12<|im_end|>", False)
def test_ids_pieces_and_offsets_equal_transformers(smol, smol_reference, text, parse_special):
    expected = smol_reference(text, split_special_tokens=not parse_special, return_offsets_mapping=True)
    ids = smol.encode(text, parse_special=parse_special)
    assert ids == expected["input_ids"]
    assert smol.offsets(text, parse_special=parse_special) == expected["offset_mapping"]
    assert smol.pieces(ids) == smol_reference.convert_ids_to_tokens(ids)


def test_threads_that_differ_in_parse_special_do_not_disturb_each_other(smol, smol_reference):
    text = "a<|im_end|>" * 20
    expected = [smol_reference.encode(text, split_special_tokens=split) for split in (True, False)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda turn: smol.encode(text, parse_special=bool(turn % 2)), range(400)))
    assert results == expected * 200


def test_bos_is_added_but_never_twice(llama_style):
    assert llama_style.pieces(llama_style.encode("ab")) == ["<s>", "▁ab"]
    assert llama_style.pieces(llama_style.encode("ab", add_special=False)) == ["▁ab"]
    assert llama_style.pieces(llama_style.encode("<s> ab")) == ["<s>", "▁ab"]
    assert llama_style.offsets("<s> ab") == [(0, 3), (3, 6)]
    assert llama_style.encode("<s>", parse_special=False).count(1) == 1


@pytest.mark.parametrize(("text", "cause"), [(b"bytes", "not bytes"), (["a"], "not list"), ("a\udcff", "character 1")])
def test_what_is_not_text_is_refused(smol, text, cause):
    with pytest.raises(InputError, match=cause):
        smol.encode(text)
