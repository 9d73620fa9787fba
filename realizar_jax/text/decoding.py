"""Token ids to text. Every token stands for some bytes, so decoding is joining them and reading UTF-8."""

import codecs
import json
import operator
import re

import tokenizers

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.text.backends import SPACE_MARK

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a visible Latin-1 byte as itself, and the others in order from U+0100.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}
_KNOWN_STEPS = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}


class Vocabulary:
    """What each id is called and which bytes it stands for. An id below `size` with no token stands for none."""

    def __init__(self, backend: tokenizers.Tokenizer, size: int) -> None:
        decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {"type": "none"}
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        if unknown := sorted(steps.keys() - _KNOWN_STEPS):
            raise UnsupportedError(f"the tokenizer's decoder {unknown[0]!r} is neither byte-level nor SentencePiece")
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        # SentencePiece puts a space before the text, which decoding takes off again.
        self.has_space_prefix = (
            steps.get("Strip", {}).get("start", 0) > 0
            or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        )
        self.size = max(size, backend.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)

    def piece(self, token: int) -> str:
        try:
            token = operator.index(token)
        except TypeError:
            raise InputError(f"a token id must be an integer, not {type(token).__name__}") from None
        if not 0 <= token < self.size:
            raise InputError(f"token id {token} is outside the vocabulary of {self.size}")
        return self._backend.id_to_token(token) or ""

    def bytes_of(self, token: int, skip_special: bool) -> bytes:
        piece = self.piece(token)
        added = self._added.get(operator.index(token))
        if added and added.special and skip_special:
            return b""
        if self._byte_level:
            if added or not all(letter in _BYTE_OF_LETTER for letter in piece):
                return piece.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if self._byte_fallback and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE_MARK, " ").encode()


class StreamDecoder:
    """Turns ids into text one at a time, holding back only the bytes of an unfinished character."""

    def __init__(self, vocabulary: Vocabulary, skip_special: bool) -> None:
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._prefix = b" " if vocabulary.has_space_prefix else b""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        data = self._vocabulary.bytes_of(token, self._skip_special)
        if data:
            data, self._prefix = data.removeprefix(self._prefix), b""
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the tokens ended inside a character, and otherwise nothing."""
        return self._utf8.decode(b"", final=True)
