from dataclasses import replace

import jax
import numpy as np
import pytest

from realizar_jax.ops import recur
from realizar_jax.ops.delta import recur_in_chunks
from tests.ops.calls import recurrence, relative_error


def plain_loop(call):
    """The rule as it is written down, in float64."""
    call = jax.tree.map(np.float64, call)
    _, heads, key_size, _ = call.state.shape
    outputs, recent, state = np.zeros_like(call.gate), call.recent.copy(), call.state.copy()

    def silu(x):
        return x / (1 + np.exp(-x))

    for row, token in np.argwhere(call.real):
        history = np.vstack([recent[row], call.qkv[row, token]])
        recent[row] = history[1:]
        keys, values = np.split(silu((history.T * call.conv).sum(1)), [2 * call.key_heads * key_size])
        keys = keys.reshape(2, call.key_heads, key_size)
        keys /= np.sqrt((keys**2).sum(-1, keepdims=True) + 1e-6)
        for head, v in enumerate(values.reshape(heads, -1)):
            (q, k), memory, at = keys[:, head * call.key_heads // heads], state[row, head], (row, token, head)
            memory *= np.exp(call.decay[head] * np.logaddexp(0, call.alpha[at] + call.dt_bias[head]))
            memory += np.outer(k, (v - k @ memory) / (1 + np.exp(-call.beta[at])))
            output = q @ memory / np.sqrt(key_size)
            outputs[at] = output / np.sqrt(np.mean(output**2) + call.epsilon) * call.norm * silu(call.gate[at])
    return outputs, recent, state


def assert_follows_the_rule(results, call):
    for actual, expected in zip(results, plain_loop(call), strict=True):
        assert relative_error(actual, expected) < 2e-6
    assert not np.asarray(results[0])[~call.real].any()


def paddings(tokens):
    """Rows with no padding, with some on the left, on the right and in holes, and with nothing else."""
    index = np.arange(tokens)
    return np.stack([index >= 0, index >= tokens // 3, index < 2, index % 3 != 1, index < 0])


@pytest.mark.parametrize("tokens", [1, 2, 63, 64, 65, 130])
def test_the_definition_follows_the_rule(tokens):
    for steepest in (1, 300):
        call = recurrence(paddings(tokens), 2, 4, 8, 6, steepest=steepest)
        assert_follows_the_rule(jax.jit(recur_in_chunks)(call), call)


def test_gradients_are_those_of_the_rule_with_huge_decays_and_nan_on_padding():
    call, rng = recurrence(paddings(66), 1, 3, 4, 4, steepest=300), np.random.default_rng(1)
    fields = {name: x for name, x in vars(call).items() if getattr(x, "dtype", None) == np.float32}
    weights = [rng.standard_normal(x.shape) for x in (call.gate, call.recent, call.state)]

    def loss(rule, fields):
        return sum(
            (result * weight).sum() for result, weight in zip(rule(replace(call, **fields)), weights, strict=True)
        )

    for name, gradient in jax.jit(jax.grad(lambda fields: loss(recur, fields)))(fields).items():
        step = 1e-7 * rng.standard_normal(gradient.shape)
        rise = loss(plain_loop, {name: fields[name] + step}) - loss(plain_loop, {name: fields[name] - step})
        assert (np.float64(gradient) * step).sum() == pytest.approx(rise / 2, rel=1e-3), name
