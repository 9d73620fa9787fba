"""Any model that we load, as a model of lm-evaluation-harness. Run as a module, it is the harness's command."""

import dataclasses
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from realizar_jax.display import import_extra
from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.generation.driver import Driver
from realizar_jax.generation.prompts import as_ragged
from realizar_jax.generation.request import make_request
from realizar_jax.generation.results import Finish
from realizar_jax.generation.row_text import RowText
from realizar_jax.generation.sampler import Sampler
from realizar_jax.integrations.likelihoods import likelihoods
from realizar_jax.loading.api import load, load_tokenizer
from realizar_jax.model.model import Model
from realizar_jax.model.values import as_count
from realizar_jax.text.tokenizer import Tokenizer

import_extra("lm_eval", "eval")

import lm_eval.models  # noqa: E402  The harness lists its own models only if none has been registered before.
import lm_eval.utils  # noqa: E402
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text  # noqa: E402
from tqdm import tqdm  # noqa: E402

Source = str | os.PathLike[str]

_DEFAULT_DEVICE = "cuda:0"  # The harness's command passes this on any machine.
_SAMPLING = {field.name for field in dataclasses.fields(Sampler)}
_END_OF_TEXT = "END_OF_THE_LAST_MESSAGE "


@register_model("realizar-jax")
class RealizarLM(TemplateLM):
    """It follows the harness's `HFLM` in how it tokenises, truncates and stops.

    Args:
        pretrained: A `Model`, or any source that `load` takes.
        tokenizer: A `Tokenizer` or its source. By default, that of the model's source.
        max_length: Longer inputs lose their start. By default, the model's context length.
        seed: For tasks that sample.
        chat_options: For the chat template, such as `{"enable_thinking": False}`.
        batch_size, max_batch_size: The harness passes these. They are not used: batches are sized by their length.
        loading: `precision`, `kernels`, `device` and `overrides`, for a source.
    """

    tokenizer: Tokenizer

    def __init__(
        self,
        pretrained: Model | Source,
        tokenizer: Tokenizer | Source | None = None,
        *,
        max_length: int | None = None,
        seed: int = 0,
        chat_options: Mapping[str, Any] | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        if loading.get("device") == _DEFAULT_DEVICE:
            del loading["device"]
        if isinstance(pretrained, Model):
            if loading:
                raise InputError(f"{next(iter(loading))} is for a source, and this model is loaded already")
            if tokenizer is None:
                raise InputError("a Model holds no tokenizer: pass one too")
            self.model = pretrained
        else:
            self.model, tokenizer = load(pretrained, **loading), tokenizer or pretrained
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
        context = self.model.config.context_length
        self.max_length = context if max_length is None else as_count("max_length", max_length, 1, context)
        self._key, self._chat_options = jax.random.key(as_count("seed", seed, 0)), dict(chat_options or {})

    @property
    def eot_token_id(self) -> int:
        ids = self._special("eos_token") or self.model.config.eos_tokens
        if not ids:
            raise UnsupportedError("the harness needs an end token, and neither the tokenizer nor the model names one")
        return ids[0]

    @property
    def prefix_token_id(self) -> int:
        return (self._special("bos_token") or [self.eot_token_id])[0]

    @property
    def tokenizer_name(self) -> str:
        """The harness caches the prompts of chats under this, so it changes with whatever writes them."""
        writers = self.tokenizer.chat_template, dict(self.tokenizer.special_tokens), self._chat_options
        return hashlib.sha256(repr(writers).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """What the harness records beside its scores."""
        return {"model_precision": self.model.options.precision, "model_kernels": self.model.kernels()}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode([self.prefix_token_id]))
        return self.tokenizer.encode(string, add_special=add_special_tokens)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open for the model to continue."""
        if add_generation_prompt:
            return self.tokenizer.render(chat_history, **self._chat_options)
        *earlier, last = chat_history
        marked = [*earlier, last | {"content": last["content"] + _END_OF_TEXT}]
        text = self.tokenizer.render(marked, add_generation_prompt=False, **self._chat_options)
        before, mark, after = text.rpartition(_END_OF_TEXT.strip())
        if not mark:
            raise InputError("the chat template drops the end of the last message, so it cannot be continued")
        return before if after.startswith(" ") else before.rstrip()  # The template trims its messages.

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        contexts, results = [], [(0.0, False)] * len(requests)
        for _, context, continuation in requests:
            if len(continuation) > self.max_length:
                raise InputError(f"a continuation of {len(continuation)} tokens is over max_length, {self.max_length}")
            contexts.append(context[-(self.max_length + 1 - len(continuation)) :])
        found = likelihoods(self.model, contexts, [continuation for *_, continuation in requests])
        for index, likelihood, greedy in tqdm(found, "Scoring", len(requests), disable=disable_tqdm):
            results[index] = likelihood, greedy
            if (texts := requests[index][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, results[index])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        windows, owners, sums = [], [], [0.0] * len(requests)
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in lm_eval.utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                windows.append((None, *lm_eval.utils.make_disjoint_window(window)))
                owners.append(index)
        for owner, (likelihood, _) in zip(owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True):
            sums[owner] += likelihood
        return sums

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike, results = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True, default=repr)].append(index)
        for indices in alike.values():
            texts = self._generate([requests[index].args[0] for index in indices], requests[indices[0]].args[1])
            for index, text in zip(indices, texts, strict=True):
                results[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return results

    def _generate(self, contexts: list[str], settings: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(settings))
        until = handle_stop_sequences(options.pop("until"), self.tokenizer.decode([self.eot_token_id]))
        if (count := options.pop("max_gen_toks")) >= self.max_length:
            raise InputError(f"max_gen_toks is {count}, and leaves no room in a max_length of {self.max_length}")
        ids = [self.tok_encode(context)[count - self.max_length :] for context in contexts]
        prompts, (self._key, key) = as_ragged(ids, None, self.model.config.vocab_size), jax.random.split(self._key)
        request = make_request(
            self.model,
            np.array(list(map(len, prompts))),
            max_new_tokens=count,
            sampler=(sampler := _sampler(options)),
            key=sampler and key,
            refills=True,
        )
        # `complete` takes only text, and a prompt that has lost its start may not be the ids of any.
        driver = Driver(request, prompts)
        rows = [RowText(self.tokenizer, prompt, tuple(filter(None, until))) for prompt in ids]
        for piece in driver.pieces():
            rows[piece.row].extend(piece.choices, piece.finish)
            if rows[piece.row].finish == Finish.STOP_STRING:
                driver.stop(piece.row)
        texts = (self.tokenizer.decode(row.tokens, skip_special=True) for row in rows)
        return [postprocess_generated_text(text, until, None) for text in texts]

    def _special(self, name: str) -> list[int]:
        return self.tokenizer.encode(self.tokenizer.special_tokens.get(name, ""), add_special=False)[-1:]


def _sampler(options: dict[str, Any]) -> Sampler | None:
    draws = options.pop("do_sample")
    if unknown := sorted(options.keys() - _SAMPLING):
        raise UnsupportedError(f"the task asks for {unknown[0]}; generation takes {', '.join(sorted(_SAMPLING))}")
    # Without a draw the harness gives a temperature of 0, or none at all.
    return Sampler(**{"temperature": float(draws), **options}) if draws or options.keys() - {"temperature"} else None


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
