"""The sites that lie within one call of a kernel.

Each is worked out beside the kernel when it is read, so that no result changes. Only an edit takes its step out of
the kernel.
"""

from dataclasses import replace

import jax

from realizar_jax.errors import UnsupportedError
from realizar_jax.model.cache_layers import CacheLayout
from realizar_jax.model.taps import Taps
from realizar_jax.ops import Attend, Project, attend, project, rms_norm, rope
from realizar_jax.ops.attention_weights import attention_weights, in_a_line, mix_values, visible_keys
from realizar_jax.ops.operation import Arrays
from realizar_jax.ops.projection import finished, normed

_WEIGHTS = "attention.weights"


def with_norm_tapped(call: Project, taps: Taps, part: str) -> Project:
    if not taps.uses(part):
        return call
    x = taps(part, normed(call))
    return replace(call, x=x, norm=None, norm_bias=None) if taps.edits(part) else call


def activate(call: Project, taps: Taps) -> jax.Array:
    """An MLP's hidden values."""
    parts = ("mlp.gate", "mlp.up")[-len(call.weights) :]
    if taps.uses(*parts):
        products = list(map(taps, parts, project(replace(call, activation=None))))
        if taps.edits(*parts):
            return finished(call, products)[0]
    return project(call)[0]


def attend_tapped(call: Attend, taps: Taps, layout: CacheLayout) -> Arrays:
    call, q = _turned(call, taps, "q")
    call, k = _turned(call, taps, "k")
    mixed, *cache = attend(call)
    if taps.uses(_WEIGHTS):
        if layout.window is not None:
            raise UnsupportedError(f"{_WEIGHTS} has no axis of keys in a ring: use a cache with no window")
        line = in_a_line(call, q, k, layout.length)
        weights = taps(_WEIGHTS, attention_weights(line), visible_keys(line))
        mixed = mix_values(line, weights) if taps.edits(_WEIGHTS) else mixed
    return mixed, *cache


def _turned(call: Attend, taps: Taps, name: str) -> tuple[Attend, jax.Array]:
    """The call with any edits in it, and the queries or keys after their norm and the rotation."""
    x, norm, (after_norm, after_rope) = (
        getattr(call, name),
        getattr(call, f"{name}_norm"),
        (f"attention.{name}_{step}" for step in ("norm", "rope")),
    )
    if not taps.uses(after_norm, after_rope, _WEIGHTS):
        return call, x
    x = x if norm is None else taps(after_norm, rms_norm(x, norm, call.epsilon))
    turned = taps(after_rope, rope(x, call.cos, call.sin))
    if taps.edits(after_rope) and call.cos is not None and call.sin is not None:
        # Turned back, since a ring's kernel turns each query in two ways.
        squares = call.cos**2 + call.sin**2
        x = rope(turned, call.cos / squares, -call.sin / squares)
    changes: dict = {name: x, f"{name}_norm": None} if taps.edits(after_norm, after_rope) else {}
    return replace(call, **changes), turned
