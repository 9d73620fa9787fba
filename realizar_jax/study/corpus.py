"""Text or ids, cut into the chunks that llama.cpp's perplexity tool reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.formats.saved_logits import scored_positions
from realizar_jax.model.values import as_count, is_traced, under_jit
from realizar_jax.text.tokenizer import Tokenizer

USUAL_CONTEXT = 512
SHORTEST_CONTEXT = 3  # Any shorter has no token to score.


@dataclass(frozen=True, eq=False)
class Corpus:
    rows: np.ndarray
    """Ids `[chunks, context]`. Each row is read from an empty cache."""
    scored: range
    """The positions in a row whose predictions count."""
    bos: int | None = None
    """What has taken the place of each row's first token."""

    @property
    def context(self) -> int:
        return self.rows.shape[1]

    def spans(self, longest: int) -> list[range]:
        """A row's positions in pieces, none of which crosses the start of the scored ones."""
        parts = range(self.scored.start), range(self.scored.start, self.context)
        return [part[start : start + longest] for part in parts for start in range(0, len(part), longest)]

    def to_dict(self) -> dict[str, Any]:
        chunks = len(self.rows)
        return {"chunks": chunks, "context": self.context, "scored_tokens": chunks * len(self.scored), "bos": self.bos}

    def __str__(self) -> str:
        size = f"{len(self.rows):,} x {self.context:,} tokens"
        if not self.scored.start:
            return f"{size}, all scored"
        start = "no BOS put in" if self.bos is None else f"each begun with BOS ({self.bos})"
        return f"{size}, second halves scored, {start}"


def as_ids(tokens: Any, tokenizer: Tokenizer | None) -> np.ndarray:
    """The ids of a text, in which a special token's spelling is ordinary text, or those given."""
    if under_jit() or is_traced(tokens):
        raise InputError("perplexity and compare need the host: under jit, use forward or score")
    if not isinstance(tokenizer, Tokenizer | None):
        raise InputError(f"tokenizer must be what load_tokenizer gives, not {type(tokenizer).__name__}")
    if isinstance(tokens, str):
        if tokenizer is None:
            raise InputError("a text needs a tokenizer: pass tokenizer=, or ids in place of the text")
        tokens = tokenizer.encode(tokens, parse_special=False)
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise InputError("the rows of tokens differ in length") from None
    if not ids.size:
        raise InputError("there are no tokens")
    if not ids.ndim or not np.issubdtype(ids.dtype, np.integer):
        raise InputError(f"tokens must be a text or integer ids, not {type(tokens).__name__} of {ids.dtype}")
    return ids


def in_chunks(ids: np.ndarray, context: int, chunks: int | None, tokenizer: Tokenizer | None) -> Corpus:
    """As many whole chunks as there are, up to `chunks`."""
    context = as_count("context", context, least=SHORTEST_CONTEXT)
    if ids.shape[:-1] not in ((), (1,)):
        raise InputError(f"chunks are cut from one list of ids, not from an array of shape {ids.shape}")
    if ids.size < context:
        raise InputError(f"{ids.size:,} tokens do not fill one chunk of {context:,}: give more, or a shorter context")
    count = ids.size // context if chunks is None else min(ids.size // context, as_count("chunks", chunks))
    rows, bos = ids.ravel()[: count * context].reshape(count, context).astype(np.int64), _bos(tokenizer)
    if bos is not None:
        rows[:, 0] = bos
    return Corpus(rows, scored_positions(context), bos)


def spelling(ids: Any, tokenizer: Tokenizer | None) -> str | None:
    """None with no tokenizer, or with one that lacks an id."""
    return tokenizer.decode(ids) if tokenizer and max(ids) < tokenizer.vocab_size else None


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    """The mean and its standard error. As in llama.cpp, that takes the values to be independent."""
    values = values.astype(np.float64).ravel()
    with np.errstate(invalid="ignore"):
        error = values.std(ddof=1) / values.size**0.5 if values.size > 1 else np.nan
        return float(values.mean()) if values.size else np.nan, float(error)


def exp_of_mean(values: np.ndarray) -> tuple[float, float]:
    """A perplexity from losses, or a ratio of two from their differences, and its standard error."""
    mean, error = mean_and_error(values)
    with np.errstate(over="ignore"):
        return (value := float(np.exp(mean))), value * error


def _bos(tokenizer: Tokenizer | None) -> int | None:
    """The token that the tokenizer puts before a text, if any."""
    if tokenizer is None:
        return None
    first = tokenizer.encode("a")[:1]
    return None if first == tokenizer.encode("a", add_special=False)[:1] else first[0]
