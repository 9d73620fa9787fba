"""A block of keys with one key in each lane, so that scores need no sum across lanes."""

from collections.abc import Callable

from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.emit import I16, Code, Value, concatenated
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.stored_heads import StoredHeads
from realizar_jax.ops.storage import BLOCK

_SQUARE = 8  # So many 16-bit numbers fill 128 bits, within which shuffles are cheap.
type Meanwhile = Callable[[Value, int], None]
"""Called within a loop with its turn, and how many turns a whole block takes."""


class TurnedKeys:
    """Keys of 16 bits are turned before they are widened, which takes half the shuffles."""

    def __init__(self, code: Code, isa: InstructionSet, size: int, dtype: str, *, reused: bool) -> None:
        """Keys that will be `reused` are widened once, and others as they are read."""
        self._isa, self._size, self._is_narrow = isa, size, dtype in ("float16", "bfloat16")
        self._dtype, self._item_bytes = (dtype, 2) if self._is_narrow and not reused else ("float32", 4)
        self._address = code.stack(size * BLOCK * self._item_bytes)

    def load(self, dimension: Value, key: Value) -> Value:
        return maths.load_floats(self._at(dimension, key), self._dtype, self._isa.lanes)

    def fill(self, keys: StoredHeads, last: Value, meanwhile: Meanwhile) -> None:
        """The last key stands in for any past it."""
        code, lanes = last.code, self._isa.lanes
        count, depth = (2 * lanes, _SQUARE) if self._is_narrow else (lanes, lanes)
        with code.loop(last + 1, step=count) as first, code.either(first + (count - 1) <= last) as branches:
            for branch, is_whole in zip(branches, (True, False), strict=True):
                with branch, code.loop(self._size, step=depth) as dimension:
                    meanwhile((first // count * self._size + dimension) // depth, BLOCK // count * self._size // depth)
                    heads = [
                        keys.at(first).at(key if is_whole else (last - first).minimum(key)) for key in range(count)
                    ]
                    for offset, row in enumerate(self._turned(heads, dimension)):
                        self._at(dimension + offset, first).store(row)

    def _turned(self, heads: list[StoredHeads], dimension: Value) -> list[Value]:
        if not self._is_narrow:
            return maths.transposed([head.load(dimension, self._isa.lanes) for head in heads])
        pieces = [(head.data + 2 * dimension).load(I16, _SQUARE) for head in heads]
        rows = maths.turned_squares([concatenated(pieces[row::_SQUARE]) for row in range(_SQUARE)], 1)
        return rows if self._dtype == heads[0].dtype else [maths.widen(row, heads[0].dtype) for row in rows]

    def _at(self, dimension: Value, key: Value) -> Value:
        return self._address + (dimension * BLOCK + key) * self._item_bytes
