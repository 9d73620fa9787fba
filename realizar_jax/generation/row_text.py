"""From a row's tokens to its text."""

from typing import Any

from realizar_jax.generation.choosing import Choices
from realizar_jax.generation.results import Completion, Finish, Stats
from realizar_jax.generation.stops import StopFilter
from realizar_jax.text.tokenizer import Tokenizer


class RowText:
    """One row's tokens, and the text that they have made certain."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: tuple[str, ...]) -> None:
        self._decoder, self._filter = tokenizer.stream_decoder(prompt), StopFilter(stops)
        self._pieces: list[str] = []
        self._logprobs: list[float] = []
        self._alternatives: list[dict[int, float]] = []
        self.tokens: list[int] = []
        self.finish = Finish.RUNNING

    def extend(self, choices: Choices, finish: Finish) -> str:
        """The text that these tokens add. `finish` is how the row stands after the last of them."""
        before, steps = len(self._pieces), list(zip(*(part.tolist() for part in choices[:4]), strict=True))
        for count, (token, logprob, top_tokens, top_logprobs) in enumerate(steps, 1):
            if self.finish == Finish.RUNNING:
                self._push(token, finish if count == len(steps) else Finish.RUNNING)
                self._logprobs.append(logprob)
                self._alternatives += [dict(zip(top_tokens, top_logprobs, strict=True))] if top_tokens else []
        return "".join(self._pieces[before:])

    def completion(self, stats: Stats, seed: int | None, state: Any) -> Completion:
        text = "".join(self._pieces)
        return Completion(text, self.tokens, self._logprobs, self._alternatives, self.finish, stats, seed, state)

    def _push(self, token: int, finish: Finish) -> None:
        last = finish != Finish.RUNNING
        text = "" if finish == Finish.END_TOKEN else self._decoder.push(token)
        self.tokens.append(token)
        self._pieces.append(self._filter.push(text + self._decoder.flush() if last else text, last=last))
        self.finish = Finish.STOP_STRING if self._filter.stopped else finish
