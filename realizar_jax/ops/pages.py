"""An identity between two streamed layers on a CPU, whose matrices lie in a mapped file.

It gives back the pages of the layer that is done, and has the system start to read those of the one that is coming.
"""

import ctypes
import mmap
import threading
import weakref
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import numpy as np

from realizar_jax.errors import UnsupportedError
from realizar_jax.ops.operation import Arrays, Operation, PlainCall
from realizar_jax.ops.options import Options
from realizar_jax.weights.packed import static

MAPPED = (ctypes.c_uint64 * 256)()
"""The files whose pages may be given back. No others are, since those of a copy would turn to zeros.

Each is one word, which a kernel reads at once: its address in units of 4 KiB, above its length in `FILE_UNIT`s.
"""
ADDRESS_UNIT, FILE_UNIT, LENGTH_BITS = 1 << 12, 1 << 16, 27
_lock = threading.Lock()


def releasable(file: mmap.mmap) -> np.ndarray:
    """The bytes of a file of whole `FILE_UNIT`s. It is in `MAPPED` for as long as any view of them lasts."""
    data = np.frombuffer(file, np.uint8)
    with _lock:
        if 0 not in (entries := list(MAPPED)):
            raise UnsupportedError(f"at most {len(MAPPED)} streamed models can be held at once")
        MAPPED[index := entries.index(0)] = data.ctypes.data // ADDRESS_UNIT << LENGTH_BITS | len(file) // FILE_UNIT
    weakref.finalize(data, _forget, index, file)
    return data


def _forget(index: int, file: mmap.mmap) -> None:
    """It holds the `file`, so that nothing else can be mapped there before the entry is gone."""
    MAPPED[index] = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TurnPages(PlainCall):
    row_fields: ClassVar[tuple[str, ...]] = ("x",)

    x: jax.Array
    done: Arrays
    coming: Arrays
    options: Options = static(default=Options())


_turn: Operation[TurnPages] = Operation(
    "turn_pages",
    lambda call: (call.x,),
    derivative=lambda call, moved: (_turn(call), _turn(replace(call, x=moved.x))),
    transpose=lambda call, xs: {"x": _turn(TurnPages(xs[0], done=call.coming, coming=call.done))[0]},
)


def turn_pages(x: jax.Array, done: Any, coming: Any) -> jax.Array:
    def matrices(layer: Any) -> Arrays:
        return tuple(jax.lax.stop_gradient(leaf) for leaf in jax.tree.leaves(layer) if leaf.ndim > 1)

    return _turn(TurnPages(x, matrices(done), matrices(coming)))[0]
