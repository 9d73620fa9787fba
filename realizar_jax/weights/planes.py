"""The GPU layout: each row keeps its fields in separate planes, so that every load is wide and aligned.

Rows are filled up with zeros to whole chunks of 256 columns. Tensor cores share a row among four threads, each taking
four of every sixteen columns, so a chunk's codes are *dealt* into four hands that lie one after another. Only whole
words move, and the format's description still says where in its word each integer lies. Only linear formats
are dealt: the others keep their fields' words in order.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32, UInt8, UInt32

from realizar_jax.weights.codes import Integers, Plane
from realizar_jax.weights.formats import BlockFormat, Format, LinearFormat
from realizar_jax.weights.packed import PACKING_BYTES, PackedArray, count_rows
from realizar_jax.weights.unpack import Fields, unpack_blocks

CHUNK = 256
QUAD = 4
"""How many threads share a row's chunk."""
STEP = 16
"""The columns of one round of the deal."""
LOAD_BYTES = 16
_SECTOR_BYTES = 32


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

    def dealt_values(self) -> Float32[Array, "rows dealt"]:
        """A linear format's matrix with its columns in the order of `deal_columns`. XLA fuses this into its reader."""
        format, chunks, rows = cast(LinearFormat, self.format), count_chunks(self.shape[-1]), len(self.data)
        places = {name: region for region in regions(format, chunks) for name, _ in region.fields}
        fields = self._fields()

        def for_each_code(groups: jax.Array) -> jax.Array:
            return jnp.repeat(groups.reshape(rows, chunks, -1), format.group // STEP, -1)[:, :, None, :, None]

        codes, filled = jnp.uint32(0), 0
        for plane in format.codes.planes:
            words = _plane(self.data, places[plane.field], chunks)
            codes |= _dealt_bits(plane, words) << filled
            filled += plane.bits
        codes = codes.astype(jnp.int8 if format.codes.signed else jnp.int32).astype(jnp.float32) - format.zero
        groups = format.block // format.group
        # With no factors, `dmin` is added.
        factors = _integers(format.factors, fields) if format.factors else jnp.repeat(jnp.int32([1, -1]), groups)
        values = for_each_code(_half(fields["d"]) * (factors[..., :groups] - format.factor_zero)) * codes
        if format.has_minimum:
            values -= for_each_code(_half(fields["dmin"]) * factors[..., groups:])
        return values.reshape(rows, -1)

    def _fields(self) -> Fields:
        """Each as `uint8[rows, chunks, blocks, bytes]`."""
        format, chunks, rows = cast(BlockFormat, self.format), count_chunks(self.shape[-1]), len(self.data)
        data_bytes = jax.lax.bitcast_convert_type(self.data, jnp.uint8).reshape(rows, -1)
        return {
            name: _plane(data_bytes, region, chunks)[..., span].reshape(rows, chunks, CHUNK // format.block, -1)
            for region in regions(format, chunks)
            for name, span in region.fields
        }

    def _values(self) -> Float32[Array, "rows inputs"]:
        if isinstance(self.format, LinearFormat):
            values = self.dealt_values().reshape(len(self.data), -1, QUAD, CHUNK // STEP, STEP // QUAD).swapaxes(2, 3)
        else:
            values = unpack_blocks(cast(BlockFormat, self.format), self._fields(), jnp)
        return values.reshape(len(values), -1)[:, : self.shape[-1]]


def deal_columns(x: Float32[Array, "rows columns"]) -> Float32[Array, "rows dealt"]:
    steps = jnp.pad(x, ((0, 0), (0, -x.shape[1] % CHUNK))).reshape(len(x), -1, CHUNK // STEP, QUAD, STEP // QUAD)
    return steps.swapaxes(2, 3).reshape(len(x), -1)


def _dealt_bits(plane: Plane, words: UInt32[Array, "rows chunks words"]) -> UInt32[Array, "rows chunks 4 16 4"]:
    """One plane of the codes by hand, step and column, with nothing but a broadcast shift."""
    lead, levels = words.shape[:2], jnp.arange(8 // plane.bits, dtype=jnp.uint32)
    if plane.run >= STEP:
        words, levels = words.reshape(*lead, QUAD, -1, 1, plane.run // STEP, 1), levels[:, None, None]
    else:  # A run is one word, and its levels go round the four hands.
        words, levels = words.reshape(*lead, 1, -1, 1, 1), levels.reshape(-1, QUAD).T[:, None, :, None]
    bits = words >> plane.bits * levels + 8 * jnp.arange(4, dtype=jnp.uint32) & (1 << plane.bits) - 1
    return bits.reshape(*lead, QUAD, CHUNK // STEP, STEP // QUAD)


def _integers(integers: Integers, fields: Fields) -> Int32[Array, "... count"]:
    """With broadcasts alone, where `unpack_blocks` would gather."""
    result, filled = jnp.uint8(0), 0
    for plane in integers.planes:
        lead = fields[plane.field].shape[:-1]
        runs = fields[plane.field].reshape(*lead, -1, 1, plane.run)
        shifts = jnp.arange(0, 8, plane.bits, dtype=jnp.uint8)[:, None]
        result |= (runs >> shifts & (1 << plane.bits) - 1).reshape(*lead, -1) << filled
        filled += plane.bits
    return (result.astype(jnp.int8) if integers.signed else result).astype(jnp.int32)


def _half(field: UInt8[Array, "... 2"]) -> Float32[Array, "... 1"]:
    return jax.lax.bitcast_convert_type(field, jnp.float16).astype(jnp.float32)[..., None]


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


def _plane(rows: Any, region: Region, chunks: int) -> Any:
    """`[rows, chunks, items]`, of bytes or of words."""
    start, stop = (byte // rows.dtype.itemsize for byte in (region.start, region.start + chunks * region.size))
    return rows[:, start:stop].reshape(len(rows), chunks, -1)


def _transpose(words: np.ndarray, *shape: int) -> np.ndarray:
    """Transpose each chunk's words as a matrix of this shape."""
    return np.ascontiguousarray(words.reshape(*words.shape[:2], *shape).swapaxes(2, 3)).reshape(words.shape)
