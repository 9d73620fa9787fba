"""How a row takes its next token, and when it ends."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float32, Int32

from realizar_jax.generation.penalties import Logits, Past, held_tokens, penalised, processed
from realizar_jax.generation.results import Finish
from realizar_jax.generation.sampler import Draw, Processor, Step
from realizar_jax.generation.sampling import choose
from realizar_jax.generation.steps import Last, logits_of
from realizar_jax.model.cache import ENDLESS, Cache
from realizar_jax.model.capture import Captures
from realizar_jax.model.config import Config
from realizar_jax.model.model import Model
from realizar_jax.model.values import where_rows
from realizar_jax.ops.mesh import by_rows
from realizar_jax.ops.options import Options
from realizar_jax.ops.vocabulary import weigh
from realizar_jax.weights.packed import static


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Rules:
    """How rows choose and when they end. Every array has a leading axis of rows, but for a processor's."""

    draw: Draw | None
    eos: Any
    """End tokens, padded with -1."""
    max_new_tokens: Any
    row: Any
    """Each one's index in the call."""
    allowed: Any = None
    """A grammar's verdict on the next token: a bit for each, in words of 32."""
    captures: Captures = ()
    top: int = static()
    """How many alternatives are reported."""
    options: Options = static()
    mesh: Mesh | None = static()

    def choose(self, logits: Logits, counters: jax.Array, wanted: jax.Array) -> jax.Array:
        draw = self.draw and replace(self.draw, sampler=replace(self.draw.sampler, processor=None))
        return by_rows(functools.partial(choose, options=self.options), self.mesh, logits, draw, counters, wanted)

    def of_rows(self, rows: Any) -> Self:
        def is_shared(node: Any) -> bool:
            return isinstance(node, Processor)

        return jax.tree.map(lambda node: node if is_shared(node) else node[rows], self, is_leaf=is_shared)


class Reading(NamedTuple):
    """What rows begin from, once their prompts are in a cache. Only captured attention weights have its length."""

    last: Last
    token: Int32[Array, " batch"]
    position: Int32[Array, " batch"]
    context: Int32[Array, " batch"]
    prompted: Bool[Array, "batch vocab"]

    @classmethod
    def of(cls, last: Last, cache: Cache, config: Config) -> Self:
        token = cache.tokens[jnp.arange(len(last.hidden)), (cache.position - 1) % cache.length]
        context = jnp.broadcast_to(
            jnp.minimum(cache.limit, longest_context(config, cache)).astype(jnp.int32), token.shape
        )
        return cls(last, token, cache.position, context, held_tokens(cache.tokens, config.vocab_size))


def longest_context(config: Config, cache: Cache | None) -> int:
    """A ring outlasts the model's context, unless its positions are learned."""
    return config.context_length if cache is None or cache.window is None or config.rope_base is None else ENDLESS


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Rows:
    token: Int32[Array, " batch"]
    """The latest, which the cache does not hold yet."""
    lengths: Int32[Array, " batch"]
    finish: Int32[Array, " batch"]
    context: Int32[Array, " batch"]
    """The most tokens that a row's cache may hold."""
    past: Past | None

    @property
    def running(self) -> Bool[Array, " batch"]:
        return self.finish == Finish.RUNNING


class Choices(NamedTuple):
    """Some tokens of each row, with -1 and 0 after them. They are JAX arrays in the loop, and NumPy's on the host."""

    tokens: Int32[Any, "batch steps"]
    logprobs: Float32[Any, "batch steps"]
    top_tokens: Int32[Any, "batch steps top"]
    top_logprobs: Float32[Any, "batch steps top"]
    captured: dict[str, Any]

    @classmethod
    def blank(cls, rows: int, steps: int, top: int, record: dict[str, Any], xp: Any = jnp) -> Self:
        """`record` is one step's captures."""
        shapes = ((rows, steps), (rows, steps, top))
        parts = [part for shape in shapes for part in (xp.full(shape, -1, "int32"), xp.zeros(shape, "float32"))]
        return cls._make([*parts, jax.tree.map(lambda x: xp.zeros((rows, steps, *x.shape[2:]), x.dtype), record)])

    def with_step(self, step: "Choices", places: Int32[Array, " batch"], active: Bool[Array, " batch"]) -> Self:
        index = jnp.arange(len(places)), jnp.where(active, places, self.tokens.shape[1])
        return jax.tree.map(lambda old, new: old.at[index].set(new[:, 0], mode="drop") if old.size else old, self, step)


def begin(model: Model, reading: Reading, rules: Rules) -> tuple[Rows, Choices]:
    """The first token of each row."""
    logits, captured = logits_of(model, reading.last, reading.position, rules.captures)
    logits = jnp.where((reading.position <= reading.context)[:, None], logits, jnp.nan)
    past = None if rules.draw is None else Past.after_prompt(reading.prompted, rules.draw.sampler)
    zeros = jnp.zeros_like(reading.position)
    rows = Rows(reading.token, zeros, zeros + Finish.RUNNING, reading.context, past)
    return extend(rows, logits, captured, reading.position, rows.running, rules)


def extend(
    rows: Rows, logits: Logits, captured: dict[str, Any], position: jax.Array, active: jax.Array, rules: Rules
) -> tuple[Rows, Choices]:
    """Give each active row its next token. Draws are keyed by position, so they do not depend on how work is cut."""

    def survey(logits: Logits) -> Any:
        none = logits[:, :0], jnp.zeros((len(logits), 0), jnp.int32)
        return weigh(logits, rules.options), jax.lax.top_k(logits, rules.top) if rules.top else none

    (own, (top_logits, top_tokens)), preferred, past = by_rows(survey, rules.mesh, logits), logits, rows.past
    sound = active & (own.best >= 0) & jnp.isfinite(own.least - own.largest)
    if rules.draw is not None and past is not None:
        sampler, step = rules.draw.sampler, Step(rows.token, rows.lengths, rules.row)
        preferred, state = processed(penalised(logits, sampler, past), sampler, past.state, step)
        past = replace(past, state=where_rows(active, state, past.state))
    if rules.allowed is not None:
        bits = rules.allowed[..., None] >> jnp.arange(32, dtype=rules.allowed.dtype) & 1
        preferred = jnp.where(jax.lax.collapse(bits, 1)[:, : logits.shape[1]], preferred, -jnp.inf)
    if preferred is logits:
        token, chosen = jnp.where(sound, own.best, -1), own.largest
    else:
        token = rules.choose(preferred, position, sound)
        chosen = logits[jnp.arange(len(token)), token]

    logprobs = jnp.hstack([chosen[:, None], top_logits]) - own.largest[:, None] - jnp.log(own.total)[:, None]
    choice = (token, jnp.where(token >= 0, logprobs[:, 0], jnp.nan), top_tokens, logprobs[:, 1:])

    lengths, finish = rows.lengths + (token >= 0), rows.finish
    for reason, holds in (
        (Finish.NOT_FINITE, token < 0),
        (Finish.END_TOKEN, (token[:, None] == rules.eos).any(-1)),
        (Finish.LENGTH, lengths >= rules.max_new_tokens),
        (Finish.CONTEXT_FULL, position >= rows.context),
    ):
        finish = jnp.where(active & (finish == Finish.RUNNING) & holds, jnp.int32(reason), finish)
    rows = Rows(
        jnp.where(token >= 0, token, rows.token),
        lengths,
        finish,
        rows.context,
        None if past is None else past.with_tokens(token),
    )
    return rows, Choices._make([*(part[:, None] for part in choice), captured])
