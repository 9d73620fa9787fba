"""Random arguments for the operations."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.shapes import uploaded
from realizar_jax.ops import Attend, Options, Project, Recur
from realizar_jax.weights.formats import FORMATS
from realizar_jax.weights.random import random_matrix


def packed(name, rows, columns, rng):
    raw = random_matrix(FORMATS[name], (rows, columns), rng)
    return uploaded(name, (rows, columns), raw, jax.devices("cpu")[0])


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def projection(types, rows, columns, shape, *, precision="fast", norm=False, bias=False, gated=False, residual=False):
    rng = np.random.default_rng(0)
    real = rng.random(shape) < 0.8
    real.flat[0] = True
    return Project(
        x=normal(rng, *shape, columns),
        weights=tuple(packed(name, count, columns, rng) for name, count in zip(types, rows, strict=True)),
        biases=tuple(normal(rng, count) if bias else None for count in rows),
        real=real,
        norm=normal(rng, columns) if norm else None,
        residual=normal(rng, *shape, rows[0]) if residual else None,
        epsilon=1e-2,
        activation="silu" if gated else None,
        options=Options(precision),
    )


def routed(types, experts, rows, columns, choice, **fused):
    """A projection by stacks, for tokens `[batch, tokens]` that make these choices."""
    call = projection(types, [rows] * len(types), columns, np.shape(choice), gated=len(types) == 2, **fused)
    rng, shape = np.random.default_rng(1), (experts, rows, columns)
    stacks = tuple(
        uploaded(name, shape, random_matrix(FORMATS[name], shape, rng), jax.devices("cpu")[0]) for name in types
    )
    return replace(call, weights=stacks, choice=np.asarray(choice, np.int32))


def attention(held, tokens, heads, kv_heads, size, length, *, dtype="float32", norm=False, pairs=None, window=None):
    """`held` says how many tokens each row's cache has. What lies past them or before the window is NaN."""
    rng, batch = np.random.default_rng(0), len(held)
    real = rng.random((batch, tokens)) < 0.8
    real[0, 0] = True
    age = np.reshape(held, (-1, 1, 1, 1)) - np.arange(length)[:, None]
    filled = (age > 0) & (age < (window or np.inf))
    keys, values = (np.where(filled, normal(rng, batch, kv_heads, length, size), np.nan) for _ in range(2))
    angles = normal(rng, batch, tokens, size // 2 if pairs is None else pairs)
    return Attend(
        q=2 * normal(rng, batch, tokens, heads, size),
        k=normal(rng, batch, tokens, kv_heads, size),
        v=normal(rng, batch, tokens, kv_heads, size),
        keys=jnp.asarray(keys, dtype),
        values=jnp.asarray(values, dtype),
        slots=np.where(real, np.reshape(held, (-1, 1)) + real.cumsum(1) - 1, -1).astype(np.int32),
        cos=np.cos(angles) if angles.size else None,
        sin=np.sin(angles) if angles.size else None,
        q_norm=normal(rng, size) if norm else None,
        k_norm=normal(rng, size) if norm else None,
        epsilon=1e-2,
        scale=size**-0.5,
        window=window,
        options=Options(),
    )


def recurrence(real, key_heads, heads, key_size, value_size, *, taps=4, steepest=1.0):
    """Padding holds NaN. The log-decays of the last head are about `-steepest`, and those of the first a thousandth."""
    rng, real, channels = (
        np.random.default_rng(0),
        np.asarray(real, bool),
        2 * key_heads * key_size + heads * value_size,
    )

    def for_each_token(*shape):
        return np.where(real.reshape(*real.shape, *[1] * len(shape)), normal(rng, *real.shape, *shape), np.nan)

    return Recur(
        qkv=for_each_token(channels),
        gate=for_each_token(heads, value_size),
        alpha=4 * for_each_token(heads),
        beta=2 * for_each_token(heads),
        real=real,
        recent=normal(rng, len(real), taps - 1, channels),
        state=normal(rng, len(real), heads, key_size, value_size),
        conv=normal(rng, channels, taps),
        decay=-np.geomspace(steepest, 1e-3, heads, dtype=np.float32)[::-1],
        dt_bias=normal(rng, heads),
        norm=normal(rng, value_size),
        epsilon=1e-2,
        options=Options(),
    )


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    # Not by np.linalg.norm, whose threads crawl when the cores are busy.
    return np.sqrt(np.square(actual - expected).sum() / max(np.square(expected).sum(), 1e-60))


def assert_close_with_the_same_nans(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
        assert relative_error(np.nan_to_num(ours), np.nan_to_num(theirs)) < tolerance


def on_kernels(operation, call):
    """Compiled afresh, so that the instruction set now chosen is the one that runs."""
    compiled = jax.jit(lambda call: operation(call)).lower(call).compile()
    assert 'custom_call_target="realizar_' in compiled.as_text()
    return compiled(call)
