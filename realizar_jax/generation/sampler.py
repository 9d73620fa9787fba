"""The settings of a draw, and the keys that it uses."""

import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.generation.rows import for_each_row
from realizar_jax.model.values import as_array, bucket, is_traced
from realizar_jax.weights.packed import static

_LARGEST = float(np.finfo(np.float32).max)
_SHARE = (np.float32, "above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
_FINITE = (np.float32, "a finite number", lambda x: abs(x) <= _LARGEST)
# Each number's type, what it must be, and the test of that.
_NUMBERS: dict[str, tuple[Any, str, Any]] = {
    "temperature": (np.float32, "a finite number, 0 or more", lambda x: (x >= 0) & (x <= _LARGEST)),
    "top_k": (np.int32, "an integer from 0 to 2**31 - 1", lambda x: (x >= 0) & (x <= 2**31 - 1)),
    "top_p": _SHARE,
    "min_p": (np.float32, "from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "repetition_penalty": (np.float32, "from 1e-6 to 1e6", lambda x: (x >= 1e-6) & (x <= 1e6)),
    "frequency_penalty": _FINITE,
    "presence_penalty": _FINITE,
    "typical_p": _SHARE,
}
_FIELDS = (*_NUMBERS, "logit_bias", "processor")
_FEWEST_BIASES = 32


class Step(NamedTuple):
    """Where a row stands, for a `Processor`."""

    token: jax.Array
    """The token before the one being chosen."""
    length: jax.Array
    """How many the row has generated."""
    row: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Processor:
    """A pure `function(logits, state, step) -> (logits, state)` for one row. Every row starts from `state`."""

    function: Callable[[jax.Array, Any, Step], tuple[jax.Array, Any]] = static()
    state: Any = None


class Bias(NamedTuple):
    ids: Any
    """Padded with -1. None if there is a value for every token."""
    values: Any


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Sampler:
    """How to draw a token. Each number may also be one for each row. They are traced, so new ones compile nothing.

    The bias comes first, then the penalties, the processor, the temperature, top-k, top-p, min-p and typical-p.
    """

    temperature: Any = 1.0
    """Divides the logits. 0 takes the most likely token."""
    top_k: Any = 0
    """Keeps this many of the most likely tokens, and any that tie with the last. 0 keeps all."""
    top_p: Any = 1.0
    """Of those, keeps the fewest that hold this share of their probability."""
    min_p: Any = 0.0
    """Of those, keeps the ones at least this many times as likely as the best."""
    repetition_penalty: Any = 1.0
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or generated."""
    frequency_penalty: Any = 0.0
    """Is taken off a logit for each time that its token has been generated."""
    presence_penalty: Any = 0.0
    """Is taken off a logit once if its token has been generated."""
    typical_p: Any = 1.0
    """Keeps the tokens whose surprise is nearest the entropy, up to this share of the probability."""
    logit_bias: Any = None
    """Is added to the logits: a mapping from ids to numbers, or a number for every token. Minus infinity bans one."""
    processor: Processor | None = None

    def __post_init__(self) -> None:
        for name, (dtype, rule, holds) in _NUMBERS.items():
            given = getattr(self, name)
            value = as_array(name, given)
            if value.ndim > 1:
                raise InputError(f"{name} must be a number or one for each row, not of shape {value.shape}")
            kinds = (jnp.integer,) if dtype is np.int32 else (jnp.integer, jnp.floating)
            typed = not value.size or any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
            if not typed or not (is_traced(value) or holds(np.asarray(value)).all()):
                raise InputError(f"{name} must be {rule}, not {given if is_traced(value) else value.tolist()!r}")
            if not is_traced(value):
                value = np.asarray(value, np.int64 if dtype is np.int32 else np.float64)
                value = value if value.ndim else value.item()
            object.__setattr__(self, name, value)
        object.__setattr__(self, "logit_bias", _as_bias(self.logit_bias))
        if self.processor is not None and not (
            isinstance(self.processor, Processor) and callable(self.processor.function)
        ):
            raise InputError("processor must be a Processor(function, state)")

    def for_rows(self, prompts: int, samples: int = 1) -> Self:
        """The same sampler with a leading axis of rows in every field but the processor."""
        columns = []
        for name, (dtype, *_) in _NUMBERS.items():
            column = for_each_row(name, getattr(self, name), prompts, samples)
            if _NUMBERS[name] is _SHARE and not is_traced(column):
                column = column.clip(np.finfo(np.float32).tiny)  # Zero is not a share.
            columns.append(column.astype(dtype))
        bias = jax.tree.map(
            lambda part: for_each_row("logit_bias", part, prompts, samples, item_axes=1),
            self.logit_bias or _as_bias({}),
        )
        return self.tree_unflatten(None, [*columns, bias, self.processor])

    def is_valid(self) -> Any:
        """For each row. Traced values can be wrong, since nothing could check them."""
        return functools.reduce(operator.and_, (holds(getattr(self, name)) for name, (*_, holds) in _NUMBERS.items()))

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [getattr(self, name) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, values: Any) -> Self:
        """Skips the checks, because JAX rebuilds pytrees round axes, shapes and placeholders."""
        sampler = object.__new__(cls)
        vars(sampler).update(zip(_FIELDS, values, strict=True))
        return sampler


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Draw:
    """A sampler and a key for each row."""

    sampler: Sampler
    key_data: Any
    stream: Any
    """Tells apart the rows that share a key."""
    implementation: Any = static()

    def keys(self, counters: jax.Array) -> jax.Array:
        fold = jax.vmap(jax.random.fold_in)
        return fold(fold(jax.random.wrap_key_data(self.key_data, impl=self.implementation), self.stream), counters)


def as_draw(sampler: Sampler | None, key: Any, vocab_size: int, prompts: int, samples: int = 1) -> Draw | None:
    """Check a sampler and its key against the batch. None stands for greedy."""
    if sampler is None:
        return None
    if not isinstance(sampler, Sampler):
        raise InputError(f"sampler must be a Sampler or None, not {type(sampler).__name__}")
    sampler = sampler.for_rows(prompts, samples)
    ids, values = sampler.logit_bias
    if ids is None and values.shape[1] != vocab_size:
        raise InputError(f"logit_bias has {values.shape[1]} numbers for a vocabulary of {vocab_size}")
    if ids is not None and not is_traced(ids) and ids.max(initial=0) >= vocab_size:
        raise InputError(f"logit_bias names the token {ids.max()}, which is outside the vocabulary of {vocab_size}")
    if key is None and (is_traced(sampler.temperature) or sampler.temperature.any()):
        raise InputError(
            "a sampler that draws, or whose temperature is traced, needs a key, such as key=jax.random.key(0)"
        )
    data, implementation = (np.zeros(2, np.uint32), "threefry2x32") if key is None else _key_data(key)
    rows = np.arange(prompts * samples, dtype=np.int32)
    stream = rows if data.ndim == 1 else rows % samples if len(data) == prompts else 0 * rows
    return Draw(sampler, for_each_row("key", data, prompts, samples, item_axes=1), stream, implementation)


def _key_data(key: Any) -> tuple[Any, Any]:
    try:
        key = jnp.stack(key) if isinstance(key, list | tuple) else key
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
    except (AttributeError, TypeError, ValueError):
        raise InputError("key must come from jax.random.key or jax.random.PRNGKey") from None
    return jax.random.key_data(key), jax.random.key_impl(key)


def _as_bias(given: Any) -> Bias | None:
    if given is None or isinstance(given, Bias):
        return given
    if isinstance(given, Mapping):
        return Bias(*(part[0] for part in _listed([given])))
    if isinstance(given, Sequence) and given and all(isinstance(each, Mapping | None) for each in given):
        return _listed([each or {} for each in given])
    return Bias(None, _bias_values(given))


def _listed(mappings: Sequence[Mapping[Any, Any]]) -> Bias:
    width = bucket(max(map(len, mappings)), _FEWEST_BIASES)
    for token in (token for mapping in mappings for token in mapping):
        if not isinstance(token, numbers.Integral) or not 0 <= int(token) < 2**31:
            raise InputError(f"the keys of logit_bias must be token ids, not {token!r}")
    ids = np.array([[*mapping, *[-1] * (width - len(mapping))] for mapping in mappings], np.int32)
    return Bias(ids, _bias_values([[*mapping.values(), *[0.0] * (width - len(mapping))] for mapping in mappings]))


def _bias_values(given: Any) -> Any:
    values = as_array("logit_bias", given)
    is_real = jnp.issubdtype(values.dtype, jnp.floating) or jnp.issubdtype(values.dtype, jnp.integer)
    if not is_real or values.ndim not in (1, 2) or not (is_traced(values) or (np.asarray(values) <= _LARGEST).all()):
        raise InputError("logit_bias must map ids to numbers, or be one for every token, with no NaN or plus infinity")
    return values.astype(np.float32) if is_traced(values) else np.asarray(values, np.float32)
