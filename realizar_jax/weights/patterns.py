"""Taking the same items from each stretch of a row, in a way that XLA fuses into whatever reads them."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt


def take_pattern(
    rows: UInt[Array, "rows items"], start: int, count: int, size: int, pattern: np.ndarray
) -> UInt[Array, "rows count *places"]:
    """`rows[:, start + size * stretch + pattern]` for `count` stretches. Each axis of the pattern has length two.

    XLA stores the result of a gather. But in most patterns each axis either is a binary digit of the item or changes
    nothing, and that is only a broadcast.
    """
    first = int(pattern.flat[0])
    strides = [int(pattern[tuple(step)]) - first for step in np.eye(pattern.ndim, dtype=int)]
    moving, digits = [stride for stride in strides if stride], _digits(size)
    regular = moving == [digit for digit in digits if digit in moving and not first & digit]
    rebuilt = first + np.tensordot(strides, np.indices(pattern.shape), 1)
    if size.bit_count() > 1 or not regular or (rebuilt != pattern).any():
        return rows[:, start : start + count * size].reshape(len(rows), count, size)[..., pattern]

    # An axis for each digit of an item, and between them one for each digit of a place that changes nothing.
    axes = list(digits)
    for index, stride in reversed(list(enumerate(strides))):
        if not stride:
            following = strides[index + 1 :]
            axes.insert(next((axes.index(later) for later in following if later), len(axes)), 0)
    before, after = -start % size, (start - rows.shape[1]) % size
    rows = jnp.pad(rows, ((0, 0), (before, after))).reshape(len(rows), -1, *(2 if axis else 1 for axis in axes))
    if 0 in axes:
        # These are zeros. XLA cannot tell, or it would move the slice before the broadcast and then store that.
        shape = (*rows.shape[:2], *[2] * len(axes))
        rows = rows | jax.lax.broadcasted_iota(rows.dtype, shape, 2 + axes.index(0)) >> 1
    stretch = (start + before) // size
    chosen = [slice(None) if axis in strides else int(first & axis > 0) for axis in axes]
    return rows[:, stretch : stretch + count, *chosen].reshape(len(rows), count, *pattern.shape)


def _digits(count: int) -> list[int]:
    """The values of the binary digits of numbers below `count`, highest first."""
    return [1 << place for place in reversed(range((count - 1).bit_length()))]
