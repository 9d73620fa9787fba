"""Text in, text out."""

import contextlib
import numbers
import secrets
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.generation.driver import Driver
from realizar_jax.generation.request import make_request
from realizar_jax.generation.results import Completion, Finish
from realizar_jax.generation.sampler import Sampler
from realizar_jax.generation.stops import StopFilter, as_stops
from realizar_jax.model.model import Model
from realizar_jax.text.tokenizer import Messages, Tokenizer

Prompt = str | Messages

_SEEDS = 2**63
_SEED_STRIDE = 0x9E3779B9  # Between rows. Large, so that batches with nearby seeds share no draws.


def complete(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int = 256,
    stop: str | Iterable[str] = (),
    seed: int | None = None,
    sampler: Sampler | None = None,
    eos: Any = None,
    chat_options: Mapping[str, Any] | None = None,
) -> Any:
    """The `Completion` of a string or of chat messages. A list of those runs as one batch and gives a list.

    The text ends before the first `stop` string. No `sampler` is greedy; with one and no `seed`, a seed is drawn.
    `chat_options`, such as `{"enable_thinking": False}`, go to the chat template.
    """
    pieces = Stream(
        model, tokenizer, prompt, max_new_tokens, stop, seed, sampler, eos, chat_options or {}, streaming=False
    )
    for _ in pieces:
        pass
    return pieces.result


def stream(
    model: Model,
    tokenizer: Tokenizer,
    prompt: Prompt | Sequence[Prompt],
    *,
    max_new_tokens: int = 256,
    stop: str | Iterable[str] = (),
    seed: int | None = None,
    sampler: Sampler | None = None,
    eos: Any = None,
    chat_options: Mapping[str, Any] | None = None,
) -> "Stream":
    """`complete`, as an iterator of pieces of text. For a list of prompts it gives `(index, piece)` pairs."""
    return Stream(
        model, tokenizer, prompt, max_new_tokens, stop, seed, sampler, eos, chat_options or {}, streaming=True
    )


class Stream:
    """Pieces of text as they are generated. Once it is spent, `result` is what `complete` would have given."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        prompt: Any,
        max_new_tokens: int,
        stop: str | Iterable[str],
        seed: int | None,
        sampler: Sampler | None,
        eos: Any,
        chat_options: Mapping[str, Any],
        *,
        streaming: bool,
    ) -> None:
        self._single = isinstance(prompt, str) or _is_chat(prompt) or not isinstance(prompt, Sequence) or not prompt
        prompts = [_encode(tokenizer, one, chat_options) for one in ([prompt] if self._single else prompt)]
        seeds, stops = _row_seeds(seed, len(prompts)), as_stops(stop)
        key = None if sampler is None else _keys(seeds)
        request = make_request(model, prompts, max_new_tokens=max_new_tokens, sampler=sampler, key=key, eos=eos)
        texts = [_RowText(tokenizer, ids, stops) for ids in prompts]
        self._completions: list[Completion] = []
        reported = [None if sampler is None else seed for seed in seeds]
        self._pieces = _write(Driver(request), texts, reported, streaming, self._completions)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        row, piece = next(self._pieces)
        return piece if self._single else (row, piece)

    def close(self) -> None:
        """Give up early, and free the cache."""
        self._pieces.close()

    @property
    def result(self) -> Any:
        """None until the last piece has been read."""
        if not self._completions:
            return None
        return self._completions[0] if self._single else self._completions


class _RowText:
    """One row's tokens, and the text that they have made certain."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: tuple[str, ...]) -> None:
        self._decoder, self._filter = tokenizer.stream_decoder(prompt), StopFilter(stops)
        self.tokens: list[int] = []
        self.pieces: list[str] = []
        self.finish = Finish.RUNNING

    def extend(self, tokens: list[int], finish: Finish) -> str:
        """The text that these tokens add. `finish` is how the row stands after the last of them."""
        before = len(self.pieces)
        for count, token in enumerate(tokens, 1):
            if self.finish == Finish.RUNNING:
                self._push(token, finish if count == len(tokens) else Finish.RUNNING)
        return "".join(self.pieces[before:])

    def _push(self, token: int, finish: Finish) -> None:
        last = finish != Finish.RUNNING
        text = "" if finish == Finish.END_TOKEN else self._decoder.push(token)
        self.tokens.append(token)
        self.pieces.append(self._filter.push(text + self._decoder.flush() if last else text, last=last))
        self.finish = Finish.STOP_STRING if self._filter.stopped else finish


def _write(
    driver: Driver, texts: list[_RowText], seeds: list[int | None], streaming: bool, completions: list[Completion]
) -> Generator[tuple[int, str], None, None]:
    """Gives each piece of text with its row, and fills `completions` at the end."""
    with contextlib.closing(driver.pieces(streaming=streaming)) as pieces:
        for piece in pieces:
            for row, (text, tokens) in enumerate(zip(texts, piece.tokens, strict=True)):
                if text.finish != Finish.RUNNING:
                    continue
                if added := text.extend(tokens[tokens >= 0].tolist(), Finish(piece.finish[row])):
                    yield row, added
                if text.finish == Finish.STOP_STRING:
                    driver.stop(row)
            if all(text.finish != Finish.RUNNING for text in texts):
                break
    stats = driver.stats(sum(len(text.tokens) for text in texts))
    for text, seed in zip(texts, seeds, strict=True):
        completions.append(Completion("".join(text.pieces), text.tokens, text.finish, stats, seed))


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and all(isinstance(part, Mapping) for part in prompt)


def _encode(tokenizer: Tokenizer, prompt: Any, chat_options: Mapping[str, Any]) -> list[int]:
    if _is_chat(prompt):
        return tokenizer.encode_chat(prompt, **chat_options)
    if not isinstance(prompt, str):
        raise InputError("a prompt must be a string or a list of chat messages; `generate` takes token ids")
    if not prompt:
        raise InputError("the prompt is empty")
    return tokenizer.encode(prompt)


def _row_seeds(seed: Any, rows: int) -> list[int]:
    first = secrets.randbits(32) if seed is None else seed
    if not isinstance(first, numbers.Integral) or not 0 <= int(first) < _SEEDS:
        raise InputError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}")
    return [(int(first) + row * _SEED_STRIDE) % _SEEDS for row in range(rows)]


def _keys(seeds: list[int]) -> jax.Array:
    """What `jax.random.key` gives, but with all 64 bits whatever JAX's settings, and with nothing to compile."""
    words = jax.device_put(np.array([divmod(seed, 2**32) for seed in seeds], np.uint32))
    return jax.random.wrap_key_data(words, impl="threefry2x32")
