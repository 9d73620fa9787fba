"""Text in, text out."""

import contextlib
import functools
import inspect
import numbers
import secrets
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from realizar_jax.errors import InputError
from realizar_jax.generation.drafts import VOCABULARY_PADDING
from realizar_jax.generation.driver import Driver
from realizar_jax.generation.grammar import Constraint
from realizar_jax.generation.prefix import PrefixCache
from realizar_jax.generation.prompts import as_ragged
from realizar_jax.generation.request import make_request
from realizar_jax.generation.results import Completion, Finish
from realizar_jax.generation.row_text import RowText
from realizar_jax.generation.sampler import Sampler
from realizar_jax.generation.stops import as_stops
from realizar_jax.model.cache import Cache, check_cache
from realizar_jax.model.editing import Edits
from realizar_jax.model.model import Model, check_model
from realizar_jax.model.placement import Where
from realizar_jax.model.values import as_count, is_traced, select_rows, under_jit
from realizar_jax.placement.devices import from_every_host
from realizar_jax.text.tokenizer import Messages, Tokenizer

type Prompt = str | Messages

_SEEDS = 2**63
_SEED_STRIDE = 0x9E3779B9  # Between rows. Large, so that batches with nearby seeds share no draws.


def stream(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int | Sequence[int] = 256,
    stop: str | Iterable[str] = (),
    seed: int | Sequence[int] | None = None,
    sampler: Sampler | None = None,
    eos: Any = None,
    chat_options: Mapping[str, Any] | None = None,
    json_schema: str | Mapping[str, Any] | None = None,
    regex: str | None = None,
    grammar: str | None = None,
    cache: Cache | PrefixCache | None = None,
    draft: str | Model | None = None,
    edits: Edits = (),
    samples: int | None = None,
    top_logprobs: int = 0,
    slots: int | None = None,
    cache_dtype: DTypeLike | None = None,
) -> "Stream":
    """The text after a string or chat messages, piece by piece. For a list, or samples, it gives `(row, piece)`.

    Args:
        stop: The text ends before the first of these.
        seed: For a `sampler` that draws: one, or one for each row. By default, one is chosen and reported.
        chat_options: For the chat template, such as `{"enable_thinking": False}`.
        json_schema, regex, grammar: What the text must match. A grammar is in Lark's syntax or GBNF.
        cache: A `PrefixCache`, which reuses what this prompt shares with the last, or a `Cache` as in `generate`.

    The other arguments are those of `generate`.
    """
    check_model(model)
    model = model.with_edits(edits)
    if under_jit() or is_traced(model, sampler, cache, draft):
        raise InputError(
            "complete and stream need the host, for text, stop strings and grammars: under jit use generate"
        )
    if not isinstance(tokenizer, Tokenizer):
        raise InputError(f"a Tokenizer is needed, as `load_tokenizer` gives, not {type(tokenizer).__name__}")
    if tokenizer.vocab_size > model.config.vocab_size + VOCABULARY_PADDING:
        raise InputError(
            f"a tokenizer of {tokenizer.vocab_size} ids is not that of a model with {model.config.vocab_size}"
        )
    prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    one_prompt = isinstance(prompt, str) or _is_chat(prompt) or not isinstance(prompt, list | tuple)
    given_prompts, earlier = [prompt] if one_prompt else prompt, None if isinstance(cache, PrefixCache) else cache
    if earlier is not None:
        check_cache(model, earlier, len(given_prompts))
    held = [0] * len(given_prompts) if earlier is None else earlier.position.tolist()
    texts = [_encode(tokenizer, one, chat_options or {}, count) for one, count in zip(given_prompts, held, strict=True)]
    prompts, stops = as_ragged(texts, None, model.config.vocab_size), as_stops(stop)
    each = 1 if samples is None else as_count("samples", samples)
    seeds = _row_seeds(seed, len(prompts) * each, model.device)
    request_for = functools.partial(
        make_request,
        model,
        max_new_tokens=max_new_tokens,
        sampler=sampler,
        key=None if sampler is None and seed is None else _keys(seeds),
        eos=eos,
        draft=draft,
        samples=each,
        top_logprobs=top_logprobs,
        slots=slots,
        refills=True,
    )
    prefixes, checkpoint = cache if isinstance(cache, PrefixCache) else None, None
    request = request_for(np.array(list(map(len, prompts)), int), cache=earlier, dtype=cache_dtype)
    if prefixes:
        if request.rows != 1:
            raise InputError(f"a PrefixCache serves one row at a time, not {request.rows}")
        if resumed := prefixes.resume(request, prompts[0]):
            prompts = [prompts[0][resumed.position.item() :]]
            request = request_for(np.array([len(prompts[0])]), cache=resumed)
        checkpoint = prefixes.checkpoint(model, len(prompts[0]))

    shapes = {"json_schema": json_schema, "regex": regex, "grammar": grammar}
    given = [(kind, source) for kind, source in shapes.items() if source is not None]
    if given and (len(given) > 1 or draft is not None):
        raise InputError("only one of json_schema, regex, grammar and draft can be given")
    constraint = (
        Constraint(*given[0], tokenizer, model.config.vocab_size, request.rules.eos) if given and prompts else None
    )
    driver = Driver(request, prompts, None if constraint is None else constraint.allowed, checkpoint)
    rows = [RowText(tokenizer, ids, stops) for ids in texts for _ in range(each)]

    def conclude() -> Any:
        if prefixes:
            prefixes.keep(model, driver.cache, driver.slots.checkpoint)
        stats = driver.stats(sum(len(row.tokens) for row in rows))
        states, reported = (
            jax.device_get(driver.processor_states),
            [None if sampler is None else seed for seed in seeds],
        )
        results = [row.completion(stats, reported[index], select_rows(states, index)) for index, row in enumerate(rows)]
        return results[0] if one_prompt and samples is None else results

    return Stream(functools.partial(_write, driver, rows, constraint, conclude), one_prompt and samples is None)


def complete(model: Model, tokenizer: Tokenizer, prompt: Prompt | Sequence[Prompt], **options: Any) -> Any:
    """The `Completion` of a string or of chat messages. A list, or samples, give a list. `stream` has the options."""
    if unknown := sorted(options.keys() - inspect.signature(stream).parameters.keys()):
        name = unknown[0]
        hint = "; it takes seed=" * (name == "key") + f"; pass sampler=Sampler({name}=...)" * (
            name in inspect.signature(Sampler).parameters
        )
        raise TypeError(f"complete() has no argument {name!r}{hint}")
    return stream(model, tokenizer, prompt, **options).wait()


vars(complete)["__signature__"] = inspect.signature(stream).replace(return_annotation=Completion | list[Completion])


class Stream:
    """Pieces of text as they are generated."""

    def __init__(self, write: Callable[[bool], Generator[tuple[int, str], None, Any]], single: bool) -> None:
        self._write: Any = write
        self._pieces: Any = None
        self._single = single
        self.result: Any = None
        """What `complete` would have given, once the last piece has been read."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        row, piece = self._next(streaming=True)
        return piece if self._single else (row, piece)

    def wait(self) -> Any:
        """Skip the pieces that are left, and give the result."""
        with contextlib.suppress(StopIteration):
            while True:
                self._next(streaming=False)
        if self.result is None:
            raise InputError("this stream has no result: it was closed or interrupted, or it failed")
        return self.result

    def close(self) -> None:
        """Give up early, and free the cache."""
        if self._pieces is not None:
            self._pieces.close()
        self._write = self._pieces = None

    def _next(self, *, streaming: bool) -> tuple[int, str]:
        if self._write is not None:
            self._write, self._pieces = None, self._write(streaming)
        if self._pieces is None:
            raise StopIteration
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result, self._pieces = end.value, None
            raise


def _write(
    driver: Driver, rows: list[RowText], constraint: Constraint | None, conclude: Callable[[], Any], streaming: bool
) -> Generator[tuple[int, str], None, Any]:
    with contextlib.closing(driver.pieces(streaming=streaming)) as pieces:
        for piece in pieces:
            row = rows[piece.row]
            added = row.extend(piece.choices, piece.finish)
            if row.finish == Finish.STOP_STRING:
                driver.stop(piece.row)
            if constraint is not None:
                constraint.take(piece.row, piece.choices.tokens.tolist(), last=row.finish != Finish.RUNNING)
            if added:
                yield piece.row, added
    return conclude()


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and all(isinstance(part, Mapping) for part in prompt)


def _encode(tokenizer: Tokenizer, prompt: Any, chat_options: Mapping[str, Any], held: int) -> list[int]:
    """After the tokens that a cache has `held`, a text gets no second BOS."""
    if _is_chat(prompt):
        if held:
            raise InputError("a chat is a whole prompt, so it cannot follow what a Cache holds: pass a PrefixCache")
        return tokenizer.encode_chat(prompt, **chat_options)
    if not isinstance(prompt, str):
        raise InputError("a prompt must be a string or a list of chat messages; `generate` takes token ids")
    if not prompt:
        raise InputError("the prompt is empty")
    return tokenizer.encode(prompt, add_special=not held)


def _row_seeds(seed: Any, rows: int, where: Where) -> list[int]:
    if isinstance(seed, list | tuple | np.ndarray) and np.ndim(seed):
        if len(seed) != rows:
            raise InputError(f"seed has {len(seed)} values for {rows} rows")
        return [_row_seeds(each, 1, where)[0] for each in seed]
    first = from_every_host(np.uint32(secrets.randbits(32)), where)[0] if seed is None else seed
    if not isinstance(first, numbers.Integral) or not 0 <= int(first) < _SEEDS:
        raise InputError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
    return [(int(first) + row * _SEED_STRIDE) % _SEEDS for row in range(rows)]


def _keys(seeds: list[int]) -> jax.Array:
    """What `jax.random.key` gives, but with all 64 bits whatever JAX's settings, and with nothing to compile."""
    words = jax.device_put(np.array([divmod(seed, 2**32) for seed in seeds], np.uint32).reshape(-1, 2))
    return jax.random.wrap_key_data(words, impl="threefry2x32")
