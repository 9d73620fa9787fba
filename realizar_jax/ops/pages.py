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

MAPPED = (ctypes.c_int64 * 2 * 256)()
"""Where each such file begins and ends. No other pages are given back, since those of a copy would turn to zeros."""
_lock = threading.Lock()


def allow_release(file: mmap.mmap) -> None:
    start = np.frombuffer(file, np.uint8).ctypes.data
    with _lock:
        if (free := next((span for span in MAPPED if not span[1]), None)) is None:
            raise UnsupportedError(f"at most {len(MAPPED)} streamed models can be held at once")
        free[0], free[1] = start, start + len(file)
    weakref.finalize(file, free.__setitem__, 1, 0)  # It runs before the file is unmapped.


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
