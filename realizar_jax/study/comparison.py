"""`compare`: how far apart two ways of running a model are, and where they part."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from jax.typing import DTypeLike

from realizar_jax.errors import InputError
from realizar_jax.formats.saved_logits import FLOOR, SavedLogits
from realizar_jax.loading.progress import progress
from realizar_jax.model.sites import all_sites
from realizar_jax.ops.options import Precision
from realizar_jax.placement.heap import release_freed_memory
from realizar_jax.study import divergence
from realizar_jax.study.corpus import USUAL_CONTEXT, Corpus, as_ids, in_chunks
from realizar_jax.study.perplexities import TOKENS_AT_ONCE
from realizar_jax.study.report import Comparison
from realizar_jax.study.sides import (
    Arrays,
    ModelSide,
    SavedSide,
    Side,
    TransformersSide,
    as_side,
    own_tokenizer,
    ready_for,
)
from realizar_jax.study.tallies import Scores, SiteTally, beside, scores
from realizar_jax.text.tokenizer import Tokenizer

__all__ = ["Comparison", "compare"]

ReadingPath = Literal["prefill", "decode"]

_PIECE_BYTES = 256 << 20  # The most that one side's activations take at a time.


def compare(
    reference: Any,
    candidate: Any,
    tokens: Any = None,
    *,
    context: int | None = None,
    chunks: int | None = None,
    tokenizer: Tokenizer | None = None,
    path: ReadingPath = "prefill",
    logits_only: bool = False,
    tolerance: float | None = None,
    reference_precision: Precision = "exact",
    cache_dtype: DTypeLike | None = None,
) -> Any:
    """A `Comparison` of a candidate with a reference, or for a list of candidates, a list of them.

    A side is a `Model`, a source that `load` takes, a transformers model, or the path of llama.cpp's saved logits.

    Args:
        tokens: Ids or a text. Up to 512, or rows `[batch, tokens]`, are scored whole, and more as by `perplexity`.
            Saved logits bring their own.
        context, chunks, tokenizer: As in `perplexity`. A side that is a source brings its own tokenizer.
        path: With "decode", the candidate reads the scored tokens one at a time.
        logits_only: Skip the sites, and the candidate's second pass that they need.
        tolerance: The error past which a site diverges. By default, what rounding explains there.
        reference_precision: Takes the place of the reference's own, if it is one of our models.
        cache_dtype: The candidate's.
    """
    if path not in get_args(ReadingPath):
        raise InputError(f"path must be 'prefill' or 'decode', not {path!r}")
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise InputError(f"tolerance must be a relative error of 0 or more, not {tolerance!r}")
    several = isinstance(candidate, list | tuple)
    sides = [as_side(reference, reference_precision)]
    sides += [as_side(each, cache_dtype=cache_dtype) for each in (candidate if several else [candidate])]
    for side in sides[1:]:
        if side.vocab_size != sides[0].vocab_size:
            sizes = f"{sides[0].vocab_size:,} ids and the candidate has {side.vocab_size:,}"
            raise InputError(f"the vocabularies differ: the reference has {sizes}")
        if path == "decode" and isinstance(side, SavedSide):
            raise InputError("saved logits have no decode path to score: make them the reference")
    tokenizer = tokenizer or own_tokenizer(sides)
    corpus = _corpus(sides, tokens, context, chunks, tokenizer)
    first, *others = (ready_for(side, corpus) for side in sides)
    pairs = [_Pair(first, other, corpus, path, logits_only) for other in others]
    _run(first, pairs, corpus)
    results = [pair.result(tolerance, tokenizer) for pair in pairs]
    return results if several else results[0]


def _corpus(
    sides: Sequence[Side], tokens: Any, context: int | None, chunks: int | None, tokenizer: Tokenizer | None
) -> Corpus:
    ids = None if tokens is None else as_ids(tokens, tokenizer)
    if files := [side.saved for side in sides if isinstance(side, SavedSide)]:
        return _saved_corpus(files, ids, context, chunks, tokenizer)
    if ids is None:
        raise InputError("there is no text or tokens to compare on, and only llama.cpp's saved logits bring their own")
    if context is None and chunks is None and (ids.ndim == 2 or (ids.ndim == 1 and len(ids) <= USUAL_CONTEXT)):
        return Corpus(np.atleast_2d(ids), range(ids.shape[-1]))
    return in_chunks(ids, USUAL_CONTEXT if context is None else context, chunks, tokenizer)


def _saved_corpus(
    files: Sequence[SavedLogits], ids: Any, context: int | None, chunks: int | None, tokenizer: Tokenizer | None
) -> Corpus:
    """The chunks that the files hold. Whatever else is given must agree with them."""
    context = files[0].tokens.shape[1] if context is None else context
    ids = (files[0].tokens if ids is None else ids).ravel()[: min(file.tokens.size for file in files)]
    for file in files:
        if file.tokens.shape[1] != context:
            raise InputError(f"{file.path} was saved with a context of {file.tokens.shape[1]}, not {context}")
        if (differ := np.flatnonzero(file.tokens.ravel()[: len(ids)] != ids)).size:
            raise InputError(f"{file.path} has other tokens from number {differ[0]:,} on: give none, to use its own")
    return in_chunks(ids, context, chunks, tokenizer)


class _Pair:
    """One candidate beside the reference."""

    def __init__(self, reference: Side, candidate: Side, corpus: Corpus, path: ReadingPath, logits_only: bool) -> None:
        self.reference, self.candidate, self.corpus, self.path = reference, candidate, corpus, path
        self.floors = tuple(FLOOR if isinstance(side, SavedSide) else None for side in (reference, candidate))
        self.sites, self.notes = ([], []) if logits_only or any(self.floors) else shared_sites(reference, candidate)
        if any(self.floors):
            self.notes.append("Saved logits have no sites, and are clipped near -16, which lowers their perplexity.")
        stream = [name for name in self.sites if name == "embedding" or name.endswith(".output")]
        self.feeds = {f"layers.{layer}.input": name for layer, name in enumerate(stream[:-1])}
        self.accumulated, self.alone = SiteTally(self.sites), SiteTally(self.sites)
        kinds = np.float32, bool, np.float32, np.float32
        self.scores = Scores(*(np.empty(corpus.rows.shape, kind) for kind in kinds))

    def begin_chunk(self, chunk: int) -> None:
        self.chunk, self.targets = chunk, np.roll(self.corpus.rows[chunk], -1).astype(np.int32)
        passes = 2 if self.sites else 1
        self.readers = [self.candidate.reader(self.corpus, chunk, self.path == "decode") for _ in range(passes)]

    def read(self, span: range, expected: Arrays) -> None:
        scored = span.stop > self.corpus.scored.start
        actual = self.readers[0](span, tuple(self.sites) or ("logits",) * scored, {})
        if scored:
            logits = expected["logits"], beside(actual["logits"], expected["logits"])
            for kept, found in zip(self.scores, scores(*logits, self.targets[span], self.floors), strict=True):
                kept[self.chunk, span] = found
        if self.sites:
            self.accumulated.add(expected, actual)
            del actual
            release_freed_memory()
            inputs = {name: expected[source] for name, source in self.feeds.items()}
            self.alone.add(expected, self.readers[1](span, tuple(self.sites), inputs))

    def end_chunk(self) -> None:
        self.readers.clear()
        for tally in (self.accumulated, self.alone) if self.sites else ():
            tally.end_chunk(self.chunk)

    def result(self, tolerance: float | None, tokenizer: Tokenizer | None) -> Comparison:
        sites, first = [], None
        if self.sites:
            rounding = divergence.rounding(self.reference, self.candidate, self.sites, self.corpus.context)
            sites = divergence.judged(self.accumulated, self.alone, rounding, self.corpus, tolerance)
            first = divergence.first(sites, self.alone, self.corpus, tokenizer)
        if any(self.floors) and tokenizer is None:
            self.notes.append("With no tokenizer, chunks lack any BOS that llama.cpp began them with: pass tokenizer=.")
        scored, predicted = self.corpus.scored, range(self.corpus.scored.start, self.corpus.context - 1)
        kl, same_top, *losses = self.scores
        return Comparison(
            reference=self.reference.setup,
            candidate=self.candidate.setup,
            corpus=self.corpus,
            path=self.path,
            scores=Scores(kl[:, scored], same_top[:, scored], *(loss[:, predicted] for loss in losses)),
            sites={site.site: site for site in sites},
            divergence=first,
            settings=divergence.differing_settings(self.reference, self.candidate),
            notes=tuple(self.notes),
            tokenizer=tokenizer,
        )


def shared_sites(reference: Side, candidate: Side) -> tuple[list[str], list[str]]:
    """The sites that both sides show, and a note of any that only one does."""
    # Attention weights grow with the square of the context, and any fault in them shows in `heads`.
    ours, theirs = ([name for name in side.sites if not name.endswith(".weights")] for side in (reference, candidate))
    if len(ours) == 1 or len(theirs) == 1:
        return [], ["One side shows no sites, so only logits are compared."]
    if reference.shape != candidate.shape:
        return [], ["The sides differ in layers, width or heads, so only logits are compared."]
    lone = sorted({divergence.part_of(name) for name in {*ours} ^ {*theirs}})
    return [name for name in ours if name in theirs], [f"Only one side has {', '.join(lone)}."] * bool(lone)


def _run(reference: Side, pairs: Sequence[_Pair], corpus: Corpus) -> None:
    sites = tuple(dict.fromkeys(name for pair in pairs for name in pair.sites))
    spans = _spans([reference, *(pair.candidate for pair in pairs)], sites, corpus)
    with progress("Comparing", corpus.rows.size) as advance:
        for chunk in range(len(corpus.rows) if pairs else 0):
            read = reference.reader(corpus, chunk, False)
            for pair in pairs:
                pair.begin_chunk(chunk)
            for span in spans:
                expected = read(span, sites or ("logits",) * (span.stop > corpus.scored.start), {})
                for pair in pairs:
                    pair.read(span, expected)
                del expected
                release_freed_memory()
                advance(len(span))
            for pair in pairs:
                pair.end_chunk()


def _spans(sides: Sequence[Side], sites: Sequence[str], corpus: Corpus) -> list[range]:
    if any(isinstance(side, TransformersSide) for side in sides):
        return [range(corpus.context)]
    floats = sides[0].vocab_size
    if sites and isinstance(sides[0], ModelSide):
        known = all_sites(sides[0].model.config)
        floats = sum(math.prod(filter(None, known[name].shape)) for name in sites)
    fitting = max(1, _PIECE_BYTES // (4 * floats))
    return corpus.spans(min(TOKENS_AT_ONCE, 1 << (fitting.bit_length() - 1)))
