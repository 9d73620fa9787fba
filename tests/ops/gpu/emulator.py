"""Runs the Hopper kernels in NumPy: all threads of the grid in step, with each instruction as PTX defines it.

A load or store that is misaligned or outside every array fails, and so does a race. Timing cannot be seen here.
"""

import contextlib

import jax
import ml_dtypes
import numpy as np

from tests.ops.gpu.races import Accesses

GAP = 4096


class Lanes(np.ndarray):
    """A register of every thread. Python integers wrap round, as they do on the card."""

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        plain = [np.asarray(x) if isinstance(x, Lanes) else x for x in inputs]
        plain = [x % 2**32 if type(x) is int else x for x in plain]
        return getattr(ufunc, method)(*plain, **kwargs).view(Lanes)


class Memory:
    def __init__(self, arrays, starts):
        self.bytes = np.full(starts[-1], 0xFF, np.uint8)
        self.owned, self.accesses = np.zeros(starts[-1], bool), Accesses()
        for array, start in zip(arrays, starts, strict=False):
            self.bytes[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
            self.owned[start : start + array.nbytes] = True

    def locate(self, addresses, size):
        assert (addresses % size == 0).all(), "a misaligned access"
        places = addresses.astype(np.int64)[:, None] + np.arange(size)
        assert self.owned[places].all(), "an access outside every array"
        return places


def elementwise(function, *types):
    def method(self, *operands):
        values = (np.asarray(self.lanes(x)).view(type) for x, type in zip(operands, types, strict=True))
        result = np.ascontiguousarray(function(*values))
        return result.view(np.uint32 if result.dtype == np.int32 else result.dtype).view(Lanes)

    return method


def pack(dtype):
    return elementwise(lambda high, low: np.stack([low, high], 1).astype(dtype).view("u4")[:, 0], "f4", "f4")


def permute_bytes(a, b, selector):
    source = np.stack([a, b], 1).view(np.int8)
    choices = [int(selector[0]) >> 4 * place & 15 for place in range(4)]
    return np.stack([source[:, c & 7] >> (7 if c & 8 else 0) for c in choices], 1).view("u4")[:, 0]


def dot_bytes(a, b, c):
    return (a.view(np.int8).astype("i4") * b.view(np.int8)).reshape(-1, 4).sum(1, dtype="i4") + c


class EmulatedThread:
    def __init__(self, grid, memory):
        self.grid, self.memory, self.count = grid, memory, grid.blocks * grid.threads
        self.block, self.index = (x.view(Lanes) for x in np.divmod(np.arange(self.count, dtype="u4"), grid.threads))
        self.active = np.ones(self.count, bool)
        self.barriers = np.zeros((self.count, 2), int)  # Passed with the block, and with the cluster.
        self.shared = self.lanes(0)
        self.shared_stride = -(-grid.shared_bytes // GAP) * GAP + GAP
        starts = np.arange(grid.blocks + 1) * self.shared_stride
        self.shared_memory = Memory([np.full(grid.shared_bytes, 0xFF, np.uint8)] * grid.blocks, starts)

    def lanes(self, value):
        if isinstance(value, np.ndarray):
            return value
        return np.full(self.count, value, "f4" if isinstance(value, float) else "u4").view(Lanes)

    fma = elementwise(lambda a, b, c: (a.astype("f8") * b + c).astype("f4"), "f4", "f4", "f4")
    maximum = elementwise(np.maximum, "f4", "f4")
    absolute = elementwise(np.abs, "f4")
    divide = elementwise(np.divide, "f4", "f4")
    rsqrt = elementwise(lambda x: 1 / np.sqrt(x), "f4")
    exp2 = elementwise(np.exp2, "f4")
    log2 = elementwise(np.log2, "f4")
    minimum = elementwise(np.minimum, "u4", "u4")
    multiply_wide = elementwise(lambda a, b: a.astype("u8") * b, "u4", "u4")
    signed_to_float = elementwise(lambda x: x.astype("f4"), "i4")
    permute_bytes = elementwise(permute_bytes, "u4", "u4", "u4")
    dot_bytes = elementwise(dot_bytes, "u4", "u4", "i4")
    pack_float16, pack_bfloat16 = pack(np.float16), pack(ml_dtypes.bfloat16)
    bits, from_bits = elementwise(np.copy, "u4"), elementwise(np.copy, "f4")

    def unpack_float16(self, word, half):
        return word.view(np.float16)[half::2].astype("f4")

    def select(self, condition, chosen, otherwise):
        return np.where(condition, chosen, self.lanes(otherwise)).view(Lanes)

    def assert_together(self, threads):
        groups = self.active.reshape(-1, threads)
        assert (groups == groups[:, :1]).all(), "only some threads reach an instruction that needs them all"

    def exchange(self, value, distance):
        self.assert_together(32)
        return value[np.arange(self.count) ^ distance]

    def mma(self, a, b, c):
        self.assert_together(32)
        c = np.stack([self.lanes(x) for x in c], 1)
        narrow, wide = (ml_dtypes.bfloat16, "f4") if c.dtype == np.float32 else (np.int8, "i4")

        def matrix(registers):
            """`[warps, 8, k]`: each register adds four threads' values to a row."""
            parts = [np.ascontiguousarray(x).view(narrow).reshape(self.count // 32, 8, -1) for x in registers]
            return np.concatenate(parts, -1).astype(wide)

        halves = [(matrix(a[half::2]) @ matrix(b).swapaxes(1, 2)).reshape(-1, 2) for half in (0, 1)]
        return [x.copy().view(c.dtype).view(Lanes) for x in (np.concatenate(halves, 1) + c.view(wide)).T]

    def locate(self, address, size, active, block=None):
        address = np.asarray(address)
        if address.dtype == np.uint64:
            return self.memory, self.memory.locate(address[active], size)
        assert (address[active] < self.shared_stride).all()
        address = address + np.asarray(self.block if block is None else block) * self.shared_stride
        return self.shared_memory, self.shared_memory.locate(address[active], size)

    def load(self, address, size, *, floats=False, where=None):
        active = self.active if where is None else self.active & np.asarray(where)
        memory, places = self.locate(address, size, active)
        loaded = np.zeros((self.count, max(size, 4)), np.uint8)
        loaded[active, :size] = memory.bytes[places]
        memory.accesses.note(places, np.flatnonzero(active), self.barriers[active])
        return [word.copy().view(Lanes) for word in loaded.view("f4" if floats else "u4").T]

    def store(self, address, words, block=None):
        memory, places = self.locate(address, 4 * len(words), self.active, block)
        values = np.stack([np.asarray(word).view("u4") for word in words], 1)[self.active]
        memory.bytes[places] = values.view(np.uint8)
        memory.accesses.note(places, np.flatnonzero(self.active), self.barriers[self.active], values)

    def store_in_leader(self, address, word):
        self.store(address, [word], self.block - self.block % self.grid.cluster)

    def prefetch(self, address, size):
        assert (self.lanes(size)[self.active] % 16 == 0).all()
        for end in (address, address + size + np.uint64(2**64 - 16)):
            self.locate(end, 16, self.active)

    def await_inputs(self):
        self.assert_together(self.grid.threads)

    def sync_block(self):
        self.assert_together(self.grid.threads)
        self.barriers[self.active, 0] += 1

    def sync_cluster(self):
        self.assert_together(self.grid.threads * self.grid.cluster)
        self.barriers[self.active] += 1

    @contextlib.contextmanager
    def when(self, condition):
        before, self.active = self.active, self.active & np.asarray(condition)
        yield
        self.active = before

    def loop(self, start, stop, step, body, state=()):
        index, state = self.lanes(start), jax.tree.map(self.lanes, state)
        assert (np.int64(index) < np.int64(self.lanes(stop)) + step)[self.active].all(), "the count would wrap round"
        while (running := self.active & np.asarray(index < stop)).any():
            with self.when(running):
                if (result := body(index, state)) is not None:
                    state = jax.tree.map(
                        lambda new, old, running=running: self.select(running, new, old), result, state
                    )
            index = index + step
        return state


def launch(name, kernel, grid, inputs, outputs, updated=()):
    """Stands in for `thread.launch`. Memory that nothing has written holds NaN."""
    blank = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), outputs)
    arrays, tree = jax.tree.flatten(jax.tree.map(np.asarray, (inputs, blank, updated)))
    starts = np.cumsum([GAP] + [-(-array.nbytes // GAP) * GAP + GAP for array in arrays])
    memory = Memory(arrays, starts)
    thread = EmulatedThread(grid, memory)
    with np.errstate(all="ignore"):
        kernel(thread, *tree.unflatten([np.full(thread.count, start, "u8").view(Lanes) for start in starts[:-1]]))
    for space in (memory, thread.shared_memory):
        space.accesses.check(grid)
    after = [
        memory.bytes[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
        for x, start in zip(arrays, starts, strict=False)
    ]
    return tree.unflatten(after)[1:]
