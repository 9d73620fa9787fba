"""The log-likelihoods of many continuations of many contexts, in a few compiled programs."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from realizar_jax.generation.programs import Programs
from realizar_jax.generation.prompts import as_ragged, pad
from realizar_jax.generation.request import new_cache
from realizar_jax.generation.steps import for_prompts
from realizar_jax.model.cache import Cache, reach_for
from realizar_jax.model.forward import through_head, through_layers
from realizar_jax.model.inputs import check_finite
from realizar_jax.model.model import Model
from realizar_jax.model.positions import Tokens
from realizar_jax.placement.pace import cache_length, pace_of

_ROWS = 8
_CACHED_TOKENS = 8192  # Over all rows of a cache, unless one row needs more.
_SCORED_AT_ONCE = 64

type Hidden = tuple[jax.Array, Tokens]


def likelihoods(
    model: Model, contexts: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]]
) -> Iterator[tuple[int, float, bool]]:
    """Each pair's index, its log-likelihood, and whether greedy decoding would write it. The longest come first.

    A context is read once, however many continuations it has. An edit's negative positions count from its end.
    """
    config, scorer = model.config, _Scorer(model, contexts, continuations)
    sharing = defaultdict(list)  # LongRoPE reads a context otherwise before a long continuation.
    for index in np.argsort(-scorer.needed, stable=True).tolist():
        sharing[scorer.contexts[index].tobytes(), reach_for(config, scorer.needed[index])].append(index)
    groups, start = list(sharing.values()), 0
    while start < len(groups):
        length = cache_length(int(scorer.needed[groups[start][0]]), _ROWS, config.context_length)
        rows = max(1, min(_ROWS, _CACHED_TOKENS // length))
        scorer.score(batch := groups[start : start + rows], rows, length)
        yield from ((i, float(scorer.sums[i]), bool(scorer.greedy[i])) for group in batch for i in group)
        start += rows


class _Scorer:
    def __init__(self, model: Model, contexts: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]]) -> None:
        self._model, self._programs = model, Programs(model.device)
        self.contexts = as_ragged(contexts, None, model.config.vocab_size, "context")
        self._endings = as_ragged(continuations, None, model.config.vocab_size, "continuation")
        self.needed = np.array([len(a) + len(b) - 1 for a, b in zip(contexts, continuations, strict=True)], np.int32)
        self._ends = np.array(list(map(len, contexts)), np.int32)
        self.sums, self.greedy = np.zeros(len(contexts)), np.ones(len(contexts), bool)

    def score(self, groups: list[list[int]], rows: int, length: int) -> None:
        """The end of a context predicts each first token. The others are read in copies of its cache."""
        leaders, members = [group[0] for group in groups], [(row, i) for row, each in enumerate(groups) for i in each]
        needed = np.resize(self.needed[leaders], rows)
        cache = self._programs.run(new_cache, self._model, needed, length=length, dtype=self._model.cache_dtype)
        questions = [(row, len(self.contexts[index]) - 1, self._endings[index][0], index) for row, index in members]
        cache = self._read({index: self.contexts[index] for index in leaders}, cache, questions)

        longer = [(row, index) for row, index in members if len(self._endings[index]) > 1]
        longer.sort(key=lambda member: len(self._endings[member[1]]))
        for group in itertools.batched(longer, rows):
            sources, indices = zip(*group, strict=True)
            questions = [
                (row, column, target, index)
                for row, index in enumerate(indices)
                for column, target in enumerate(self._endings[index][1:])
            ]
            self._read({i: self._endings[i][:-1] for i in indices}, cache.select(np.resize(sources, rows)), questions)

    def _read(self, owned: dict[int, np.ndarray], cache: Cache, questions: list[tuple[int, int, int, int]]) -> Cache:
        """Takes over the cache. A question is a row, a column, the token that should follow, and whose it is."""
        rows, longest, asked = len(cache.position), max(map(len, owned.values())), np.array(questions, np.int32)
        texts = [*owned.values(), *[np.zeros(0, np.int32)] * (rows - len(owned))]
        model = for_prompts(self._model, np.resize(list(owned), rows), self._ends)
        width = pace_of(self._model.platform).chunk(rows, longest)
        for start in range(0, longest, width):
            piece = pad([text[start : start + width] for text in texts], width)
            hidden, cache = self._programs.run(_read_piece, model, *piece, cache)
            due = asked[asked[:, 1] // width == start // width] - np.array([0, start, 0, 0], np.int32)
            for first in range(0, len(due), _SCORED_AT_ONCE):
                self._answer(model, hidden, due[first : first + _SCORED_AT_ONCE])
        return cache

    def _answer(self, model: Model, hidden: Hidden, asked: np.ndarray) -> None:
        padded = np.pad(asked[:, :3], ((0, _SCORED_AT_ONCE - len(asked)), (0, 0)), constant_values=-1)
        logprobs, greedy = self._programs.run(_score_tokens, model, hidden, *padded.T)
        check_finite(logprobs)
        np.add.at(self.sums, asked[:, 3], np.asarray(logprobs)[: len(asked)])
        np.logical_and.at(self.greedy, asked[:, 3], np.asarray(greedy)[: len(asked)])


def _read_piece(model: Model, tokens: jax.Array, mask: jax.Array, cache: Cache) -> tuple[Hidden, Cache]:
    passed = through_layers(model, tokens, cache, mask)
    return (passed.x, passed.tokens), passed.cache


def _score_tokens(
    model: Model, hidden: Hidden, rows: jax.Array, columns: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A row of -1 is padding, which the head skips."""
    x, tokens = jax.tree.map(lambda array: array[rows, columns][None], hidden)
    logits = through_head(model, x, jax.tree.map(lambda array: jnp.where(rows >= 0, array, -1), tokens))[0][0]
    return jax.nn.log_softmax(logits)[jnp.arange(len(targets)), targets], logits.argmax(-1) == targets
