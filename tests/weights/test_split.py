"""However a matrix is cut, its parts' products add up to the whole one."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from realizar_jax.model.splits import Heads, _grouped
from realizar_jax.weights.host import Columns
from realizar_jax.weights.split import Cover, Split, taken

parts = st.integers(2, 9)


@given(st.integers(1, 9), st.integers(1, 7), parts)
def test_each_head_is_on_one_device_and_beside_its_key(keys, group, parts):
    heads, shared = _grouped(keys * group, keys, parts)
    assert sorted(heads.items[heads.items >= 0]) == list(range(keys * group))
    beside = np.repeat(shared.items, heads.room // shared.room, 1)
    np.testing.assert_array_equal(beside[heads.items >= 0], heads.items[heads.items >= 0] // group)


@given(st.integers(1, 5), st.integers(1, 4), parts)
def test_spread_channels_join_again(keys, group, parts):
    split = Heads(parts, 1, keys, keys * group, 3, 2).channels
    values = np.arange(1, 1 + 2 * split.length).reshape(2, -1)
    assert split.length == 6 * keys + 2 * keys * group
    np.testing.assert_array_equal(split.joined(split.spread(values, 1), 1), values)


@given(st.integers(1, 12), st.sampled_from([2, 4, 6, 8]), st.sampled_from([1, 4, 8]), parts, st.randoms())
def test_the_products_of_a_cover_add_up(heads, size, block, parts, random):
    width, rng = heads * size, np.random.default_rng(0)
    columns = Columns(size, tuple(random.sample(range(heads), heads))) if block > 1 else None
    cover, (row, x) = Cover(Split.evenly(heads, parts).times(size), block, columns), rng.integers(1, 99, (2, width))
    stored = np.pad(columns.stored(row) if columns else row, (0, -width % block), constant_values=7).reshape(-1, block)
    held = taken(stored, cover.blocks, 0).reshape(parts, -1)
    own = taken(x, cover.split.items, 0, fill=1000)  # A head of padding gives no zeros.
    met = own if cover.is_aligned else np.stack([taken(*each, 0) for each in zip(own, cover.met, strict=True)])
    assert (held * met).sum() == row @ x
    np.testing.assert_array_equal(held.ravel()[cover.places], row)
