from hypothesis import given, settings
from hypothesis import strategies as st

from realizar_jax.generation.stops import StopFilter


@settings(max_examples=300)
@given(st.lists(st.text("ab", max_size=4), min_size=1), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_is_neither_leaked_nor_lost_however_it_is_cut(pieces, stops):
    text = "".join(pieces)
    prefixes = (text[:end] for end in range(len(text) + 1))
    first = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
    expected = text if first is None else min((first.removesuffix(stop) for stop in stops), key=len)

    stop_filter, passed = StopFilter(tuple(stops)), ""
    for count, piece in enumerate(pieces, 1):
        if not stop_filter.stopped:
            passed += stop_filter.push(piece, last=count == len(pieces))
    assert (passed, stop_filter.stopped) == (expected, first is not None)


def test_only_what_may_start_a_stop_string_waits():
    stop_filter = StopFilter(("END",))
    assert [stop_filter.push(piece) for piece in ("an E", "N", "EMY")] == ["an ", "", "ENEMY"]
