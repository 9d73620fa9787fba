"""The one tokenizer class, whichever file it came from."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import tokenizers

from realizar_jax.errors import FileError, InputError
from realizar_jax.text.backends import refusing
from realizar_jax.text.decoding import StreamDecoder, Vocabulary

type Messages = Sequence[Mapping[str, Any]]


class Tokenizer:
    """Text to token ids and back. It never changes once built, so threads may share it.

    Args:
        backend: does the splitting and merging. The tokenizer takes it over.
        special_tokens: the spellings that templates use, by name (`bos_token`, `eos_token`, ...).
        chat_templates: Jinja sources by name. `default` is used, or `tool_use` for a chat with tools.
        vocab_size: the rows of the model's embedding, where that is padded past the last token.
        gguf_keys: the GGUF metadata that it was built from, which saving then writes unchanged.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        special_tokens: Mapping[str, str] | None = None,
        chat_templates: Mapping[str, str] | None = None,
        vocab_size: int = 0,
        gguf_keys: Mapping[str, Any] | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._literal_backend = _literal_twin(backend)
        self._vocabulary = Vocabulary(backend, vocab_size)
        self._special_tokens = dict(special_tokens or {})
        self._chat_templates = dict(chat_templates or {})
        self._gguf_keys = dict(gguf_keys or {})
        with refusing("a chat template or its name is not text"):
            "".join([*self._chat_templates, *self._chat_templates.values()]).encode()
        if strays := [token for token in self.encode("") if token >= self.vocab_size]:
            raise FileError(f"the tokenizer adds the id {strays[0]} to each text, but has only {self.vocab_size} ids")

    def __repr__(self) -> str:
        return f"Tokenizer({self.vocab_size} ids, {'a' if self.chat_template else 'no'} chat template)"

    @property
    def vocab_size(self) -> int:
        """The number of ids that `decode` accepts."""
        return self._vocabulary.size

    @property
    def chat_template(self) -> str | None:
        """The Jinja source of the chat template, if the model has one."""
        return self._chat_templates.get("default") or None

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The Jinja source of every chat template, by name."""
        return MappingProxyType(self._chat_templates)

    @property
    def special_tokens(self) -> Mapping[str, str]:
        """The spellings of `bos_token`, `eos_token` and the others that the model names."""
        return MappingProxyType(self._special_tokens)

    @property
    def gguf_keys(self) -> Mapping[str, Any]:
        """The metadata of a tokenizer from a GGUF or APR file. For any other it is empty."""
        return MappingProxyType(self._gguf_keys)

    def to_json(self) -> str:
        """The content of a tokenizer.json."""
        return self._backend.to_str()

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """The ids of `text`.

        `add_special` adds what the model expects round a text, usually BOS or nothing, but never a second BOS.
        With `parse_special=False`, spellings such as `<|im_end|>` are ordinary text.
        """
        encoding, start = self._encode(text, add_special, parse_special)
        return encoding.ids[start:]

    def offsets(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[tuple[int, int]]:
        """The (start, end) characters of `text` behind each id that `encode` gives; (0, 0) for an added BOS."""
        encoding, start = self._encode(text, add_special, parse_special)
        return encoding.offsets[start:]

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each id's entry in the vocabulary, such as `Ġworld` or `▁world`."""
        return [self._vocabulary.piece(token) for token in _on_host(ids)]

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """The text of `ids`, with U+FFFD for bytes that are not UTF-8."""
        decoder = self.stream_decoder(skip_special=skip_special)
        return "".join(map(decoder.push, _on_host(ids))) + decoder.flush()

    def stream_decoder(self, context_ids: Iterable[int] = (), *, skip_special: bool = False) -> StreamDecoder:
        """A decoder for the tokens that follow `context_ids`. Its pieces join to the text that those tokens add."""
        decoder = StreamDecoder(self._vocabulary, skip_special)
        for token in _on_host(context_ids):
            decoder.push(token)
        return decoder

    def render(
        self, messages: Messages, *, add_generation_prompt: bool = True, template: str | None = None, **options: Any
    ) -> str:
        """The prompt for a chat, by the usual template or the one named `template`.

        `options`, such as `tools`, `documents` or `enable_thinking`, go to the template.
        """
        from realizar_jax.text.templates import render_chat

        source = self.chat_template
        if template is not None:
            if template not in self._chat_templates:
                raise InputError(f"this model has no chat template {template!r}; it has {list(self._chat_templates)}")
            source = self._chat_templates[template]
        elif options.get("tools") is not None:
            source = self._chat_templates.get("tool_use", source)
        if source is None:
            raise InputError("this model has no chat template: give it plain text instead of messages")
        variables = {**self._special_tokens, **options, "add_generation_prompt": add_generation_prompt}
        return render_chat(source, messages, variables)

    def encode_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The ids of `render(messages, **options)`. They start with BOS only if the template writes it."""
        return self.encode(self.render(messages, **options), add_special=False)

    def _encode(self, text: str, add_special: bool, parse_special: bool) -> tuple[tokenizers.Encoding, int]:
        """The encoding, and how many tokens to drop from its start."""
        if not isinstance(text, str):
            raise InputError(f"the text to encode must be a string, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        backend = self._backend if parse_special else self._literal_backend
        with refusing("the tokenizer is damaged, and cannot encode the text"):
            encoding = backend.encode(text, add_special_tokens=add_special)
        doubled_bos = encoding.special_tokens_mask[:2] == [1, 0] and len(set(encoding.ids[:2])) == 1
        return encoding, int(doubled_bos)


def _literal_twin(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A backend that shares this one's vocabulary but reads special tokens as text.

    That is a switch on the whole backend, and flipping it for each call would race with other threads.
    """
    twin = tokenizers.Tokenizer(backend.model)
    for stage in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(twin, stage, getattr(backend, stage))
    twin.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    twin.encode_special_tokens = True
    return twin


def _on_host(ids: Iterable[int]) -> Iterable[int]:
    """Fetch a device array in one transfer, not one an element."""
    return ids.tolist() if hasattr(ids, "tolist") else ids
