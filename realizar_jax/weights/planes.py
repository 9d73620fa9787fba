"""The GPU layout: each row keeps its fields in separate planes, so that every load is wide and aligned.

Rows are filled up with zeros to whole chunks of 256 columns. Tensor cores share a row among four threads, each taking
four of every sixteen columns, so a chunk's codes are *dealt* into four hands that lie one after another. Only whole
words move, and the format's description still says where in its word each integer lies. Only linear formats
are dealt: the others keep their fields' words in order.
"""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt32

from realizar_jax.weights.codes import Place, Word
from realizar_jax.weights.formats import BlockFormat, Format, LinearFormat
from realizar_jax.weights.packed import PACKING_BYTES, PackedArray, count_rows
from realizar_jax.weights.patterns import take_pattern
from realizar_jax.weights.unpack import ArrayBlock

CHUNK = 256
QUAD = 4
"""How many threads share a row's chunk."""
STEP = 16
"""The columns of one round of the deal."""
LOAD_BYTES = 16
_SECTOR_BYTES = 32
_PLACES = (2,) * 6


@dataclass(frozen=True)
class Region:
    """One plane of a row. It begins at byte `start`, and has `size` bytes for each chunk."""

    start: int
    size: int
    fields: tuple[tuple[str, slice], ...]
    """Each field's bytes among those of a chunk."""
    dealt: bool
    """Whether the words are dealt out among the four threads. If not, each thread reads them all."""


@functools.cache
def regions(format: BlockFormat, chunks: int) -> tuple[Region, ...]:
    """A plane for each field, widest first. The scales share one if together they make a single load."""
    sizes = {name: size * CHUNK // format.block for name, size in format.fields.items()}
    codes = {plane.field: plane for plane in format.codes.planes} if isinstance(format, LinearFormat) else {}
    scales = [name for name in sizes if name not in codes]
    together = sum(sizes[name] for name in scales) == LOAD_BYTES
    groups = [[name] for name in codes] + ([scales] if together else [[name] for name in scales])
    result, start = [], 0
    for names in sorted(groups, key=lambda names: -sum(sizes[name] for name in names)):
        ends = np.cumsum([sizes[name] for name in names]).tolist()
        fields = tuple((name, slice(end - sizes[name], end)) for name, end in zip(names, ends, strict=True))
        result.append(Region(start, ends[-1], fields, dealt=names[0] in codes and codes[names[0]].run >= STEP))
        start += chunks * ends[-1]
    return tuple(result)


def field_places(format: BlockFormat, chunks: int) -> dict[str, tuple[Region, int]]:
    """Each field's plane, and where it begins among a chunk's bytes there."""
    return {name: (region, span.start) for region in regions(format, chunks) for name, span in region.fields}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class PlaneArray(PackedArray):
    """`data` is `uint32[rows, words]`."""

    layout = "planes"

    @classmethod
    def storage(cls, format: Format, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        row_bytes = count_chunks(shape[-1]) * CHUNK // format.block * format.block_bytes
        return jax.ShapeDtypeStruct((count_rows(shape), (row_bytes + -row_bytes % _SECTOR_BYTES) // 4), np.uint32)

    def dequantize(self) -> Float32[Array, "*stack outputs inputs"]:
        return self._values().reshape(self.shape)

    def take(self, rows: Int32[Array, " count"]) -> Float32[Array, "count inputs"]:
        return replace(self, data=self.data[rows])._values()

    def file_bytes(self) -> np.ndarray:
        format, rows, columns = cast(BlockFormat, self.format), self.rows, self.shape[-1]
        chunks, data = count_chunks(columns), np.asarray(self.data).view(np.uint8)
        blocks = np.empty((rows, chunks * CHUNK // format.block, format.block_bytes), np.uint8)
        for region in regions(format, chunks):
            plane = _plane(data, region, chunks)
            if region.dealt:
                plane = _transpose(plane.view("u4"), QUAD, -1).view(np.uint8)
            for name, span in region.fields:
                blocks[..., format.spans[name]] = plane[..., span].reshape(*blocks.shape[:2], -1)
        return format.to_file(blocks[:, : columns // format.block]).reshape(rows, -1)

    @property
    def block(self) -> "PlaneBlock":
        return PlaneBlock(cast(BlockFormat, self.format), jnp, self.data, count_chunks(self.shape[-1]))

    def _values(self) -> Float32[Array, "rows inputs"]:
        block, rows = self.block, len(self.data)
        by_hand = jnp.stack(block.dealt_values(), -1).reshape(rows, block.chunks, block.hands, -1, 4)
        return by_hand.swapaxes(2, 3).reshape(rows, -1)[:, : self.shape[-1]]


@dataclass(frozen=True)
class PlaneBlock(ArrayBlock):
    """A whole matrix as arrays `[rows, chunks, *places]`. A place is four columns, in the order of the deal.

    XLA fuses these into whatever reads them, so nothing that is unpacked need ever be stored. For that, the 64 places
    of a chunk have an axis for each binary digit, and no step reshapes them.
    """

    data: UInt32[Array, "rows words"]
    chunks: int

    @property
    def hands(self) -> int:
        return QUAD if isinstance(self.format, LinearFormat) else 1

    @property
    def columns(self) -> np.ndarray:
        """The first of each place's four, in its chunk."""
        return np.arange(0, CHUNK, 4, dtype=np.uint32).reshape(-1, self.hands).T.reshape(_PLACES)

    def place_scales(self, *, reused: bool) -> tuple[jax.Array, jax.Array | None]:
        """XLA stores those that are `reused` and take some work, so these are left to broadcast over each group."""
        groups = self.columns // self.format.group
        scales = self.scales(groups % (self.format.block // self.format.group))
        if not (reused and self.format.has_factors):
            return scales
        kept = [slice(None if np.diff(groups, axis=axis).any() else 1) for axis in range(groups.ndim)]
        return jax.tree.map(lambda array: array[..., *kept], scales)

    def codes(self) -> UInt32[Array, "rows chunks *places"]:
        """One in each byte."""
        return self.format.codes.four(self, self.columns % self.format.block)

    def dealt_values(self) -> list[Float32[Array, "rows chunks *places"]]:
        """An array for each of a place's four columns."""
        words, scales = self.codes(), self.place_scales(reused=True)
        return [self.values((words << 24 - 8 * byte).astype(jnp.int32) >> 24, *scales) for byte in range(4)]

    def deal(self, x: Float32[Array, "tokens inputs"]) -> Float32[Array, "tokens 4 chunks *places"]:
        """Activations in the order of `dealt_values`."""
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % CHUNK))).reshape(len(x), self.chunks, -1, self.hands, 4)
        return x.transpose(0, 4, 1, 3, 2).reshape(len(x), 4, self.chunks, *_PLACES)

    def word(self, field: str, index: Place = 0) -> Word:
        format, size = self.format, self.format.word_bytes(field)
        region, start = field_places(format, self.chunks)[field]
        byte = start + self.columns // format.block * format.fields[field] + index * size
        if region.dealt:
            byte = byte % LOAD_BYTES // 4 * (region.size // QUAD) + byte // LOAD_BYTES * 4
        items = jax.lax.bitcast_convert_type(self.data, f"uint{8 * size}").reshape(len(self.data), -1)
        taken = take_pattern(items, region.start // size, self.chunks, region.size // size, byte // size)
        return taken.astype(jnp.uint32)

    def levels(self, codes: jax.Array) -> jax.Array:
        """A table's are picked from constants that hold four each, since XLA would store the indices of a gather."""
        if not self.format.levels:
            return super().levels(codes)
        codes = codes.astype(jnp.uint32)
        words: list[Word] = list(np.resize(np.int8(self.format.levels), 16).view(np.uint32))
        for digit in (4, 8):
            words = [jnp.where(codes & digit > 0, high, low) for low, high in itertools.batched(words, 2)]
        return ((words[0] << (~codes << 3 & 24)).astype(jnp.int32) >> 24).astype(jnp.float32)


def count_chunks(columns: int) -> int:
    return -(-columns // CHUNK)


def pack_planes(format: BlockFormat, shape: tuple[int, ...], raw: np.ndarray) -> np.ndarray:
    """A matrix's file bytes as the `data` of a `PlaneArray`."""
    chunks = count_chunks(shape[-1])
    blocks_in_row = chunks * CHUNK // format.block
    data = np.zeros(PlaneArray.storage(format, shape).shape, np.uint32).view(np.uint8)
    source = raw.reshape(count_rows(shape), -1, format.block_bytes)
    step = max(1, PACKING_BYTES // data.shape[1])
    for first in range(0, count_rows(shape), step):
        blocks = format.from_file(source[first : first + step])
        if spare := blocks_in_row - blocks.shape[1]:
            blocks = np.pad(blocks, ((0, 0), (0, spare), (0, 0)))
        for region in regions(format, chunks):
            plane = _plane(data[first : first + step], region, chunks)
            for name, span in region.fields:
                whole = f"V{format.fields[name]}"  # One item a field: NumPy is slow over short runs of bytes.
                plane[..., span].view(whole)[...] = (
                    blocks[..., format.spans[name]].view(whole).reshape(len(blocks), chunks, -1)
                )
            if region.dealt:
                plane.view("u4")[...] = _transpose(plane.view("u4"), -1, QUAD)
    return data.view(np.uint32)


def _plane(rows: np.ndarray, region: Region, chunks: int) -> np.ndarray:
    """`[rows, chunks, bytes]`."""
    return rows[:, region.start : region.start + chunks * region.size].reshape(len(rows), chunks, -1)


def _transpose(words: np.ndarray, *shape: int) -> np.ndarray:
    """Transpose each chunk's words as a matrix of this shape."""
    return np.ascontiguousarray(words.reshape(*words.shape[:2], *shape).swapaxes(2, 3)).reshape(words.shape)
