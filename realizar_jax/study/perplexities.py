"""Perplexity, by the convention of llama.cpp's `llama-perplexity`."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from realizar_jax import display
from realizar_jax.loading.progress import progress
from realizar_jax.model import inputs
from realizar_jax.model.cache import Cache, init_cache
from realizar_jax.model.forward import forward
from realizar_jax.model.model import Model, check_model
from realizar_jax.ops.mesh import count_groups, laid_out
from realizar_jax.study.corpus import USUAL_CONTEXT, Corpus, as_ids, exp_of_mean, in_chunks
from realizar_jax.study.setups import Setup, prepared, setup_of
from realizar_jax.text.tokenizer import Tokenizer

TOKENS_AT_ONCE = 256


@dataclass(frozen=True, eq=False, repr=False)
class Perplexity:
    losses: np.ndarray
    """The negative log-probability of each scored token, `[chunks, scored]`."""
    corpus: Corpus
    setup: Setup

    @property
    def value(self) -> float:
        return exp_of_mean(self.losses)[0]

    @property
    def standard_error(self) -> float:
        return exp_of_mean(self.losses)[1]

    @property
    def by_chunk(self) -> list[float]:
        return [exp_of_mean(losses)[0] for losses in self.losses]

    def __float__(self) -> float:
        return self.value

    def to_dict(self) -> dict[str, Any]:
        return {
            "perplexity": self.value,
            "standard_error": self.standard_error,
            "by_chunk": self.by_chunk,
            **self.corpus.to_dict(),
            **self.setup._asdict(),
        }

    def to_frame(self) -> Any:
        """A DataFrame with each chunk's perplexity, and the running one that llama.cpp prints."""
        means = self.losses.mean(1, dtype=np.float64)
        running = np.exp(means.cumsum() / np.arange(1, len(means) + 1))
        return display.data_frame(
            {"chunk": range(len(means)), "perplexity": self.by_chunk, "running": running}, "chunk"
        )

    def _fields(self) -> dict[str, object]:
        return {
            "perplexity": f"{self.value:.4f} ± {self.standard_error:.4f}",
            "text": self.corpus,
            "model": self.setup,
            "kernels": display.format_kernels(self.setup.kernels),
        }

    def __repr__(self) -> str:
        return display.fields_text(self._fields())

    def _repr_html_(self) -> str:
        return display.fields_table(self._fields())


def perplexity(
    model: Model,
    tokens: Any,
    *,
    context: int = USUAL_CONTEXT,
    chunks: int | None = None,
    tokenizer: Tokenizer | None = None,
    cache_dtype: DTypeLike | None = None,
) -> Perplexity:
    """Cut `tokens` into chunks, read each from an empty cache, and score its second half.

    Args:
        tokens: A list of ids, or a text.
        context: The tokens in a chunk. What does not fill the last one is left out.
        chunks: The most chunks to read. By default, all.
        tokenizer: Encodes a text. If it begins texts with BOS, that replaces each chunk's first token.
        cache_dtype: Of keys and values. The default follows the precision.
    """
    check_model(model)
    corpus = in_chunks(as_ids(tokens, tokenizer), context, chunks, tokenizer)
    model = prepared(model, corpus)
    losses, count = np.empty((len(corpus.rows), len(corpus.scored)), np.float32), count_groups(model.mesh)
    with progress("Scoring", len(losses)) as advance:
        for first in range(0, len(losses), count):
            rows, kept = np.resize(corpus.rows[first : first + count], (count, context)), losses[first : first + count]
            rows = rows.astype(np.int32)
            cache, targets, found = init_cache(model, count, context, dtype=cache_dtype), np.roll(rows, -1, 1), []
            for span in corpus.spans(TOKENS_AT_ONCE):
                is_scored = span.start >= corpus.scored.start
                piece, cache = _read(model, rows[:, span], targets[:, span] if is_scored else None, cache)
                found += [] if piece is None else [piece]
            kept[:] = np.hstack(found)[: len(kept), : kept.shape[1]]
            inputs.check_finite(jnp.asarray(kept))
            advance(len(kept))
    return Perplexity(losses, corpus, setup_of(model, cache_dtype))


@functools.partial(jax.jit, donate_argnames="cache")
def _read(model: Model, tokens: jax.Array, targets: jax.Array | None, cache: Cache) -> tuple[jax.Array | None, Cache]:
    """With no targets XLA drops the head, and all of the last layer that does not reach the cache."""
    output = forward(model, tokens, cache, logits="none" if targets is None else "all")
    if targets is None:
        return None, output.cache
    chosen = jnp.take_along_axis(output.logits, targets[..., None], -1)[..., 0]
    return laid_out(jax.nn.logsumexp(output.logits, -1) - chosen, model.mesh), output.cache
