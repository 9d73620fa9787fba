"""Holding output to a JSON schema, a regular expression or a grammar, through llguidance."""

import functools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from realizar_jax.errors import InputError, UnsupportedError
from realizar_jax.text.tokenizer import Tokenizer

# With free whitespace, a small model may write it for ever.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_HINTS = {
    "json_schema": "pass the schema itself, as a mapping or as JSON, and not a path",
    "regex": "the syntax is that of Rust's regex crate",
    "grammar": "Lark needs a rule `start`, and GBNF one called `root`",
}
_KEYWORDS = {
    "type",
    "properties",
    "items",
    "prefixItems",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
    "pattern",
}


class Constraint:
    """What each row of one call may write next."""

    def __init__(self, kind: str, source: Any, tokenizer: Tokenizer, vocab_size: int, eos: np.ndarray) -> None:
        """`eos` has each row's end tokens, padded with -1."""
        try:
            import llguidance
        except ImportError:
            raise UnsupportedError(f"{kind}= needs llguidance: install the `grammar` extra of realizar-jax") from None
        if (eos != eos[0]).any() or (eos < 0).all():
            raise InputError(f"{kind}= needs an end token, and the same ones for every row")
        if not isinstance(source, str | Mapping if kind == "json_schema" else str):
            raise InputError(f"{kind} must be text{' or a mapping' * (kind == 'json_schema')}, not {source!r}")
        try:
            if kind == "json_schema":
                grammar = llguidance.LLMatcher.grammar_from_json_schema(_schema_text(source), _JSON_STYLE)
            else:
                grammar = llguidance.grammar_from(
                    "regex" if kind == "regex" else "grammar", source.removeprefix("\ufeff")
                )
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the {kind} is not valid: {error} ({_HINTS[kind]})") from None
        vocabulary = _vocabulary(tokenizer, max(vocab_size, tokenizer.vocab_size), tuple(eos[0][eos[0] >= 0].tolist()))
        start = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        self._kind = kind
        self._check(start)
        self._matchers: dict[int, Any] = defaultdict(start.deep_copy)
        self._words = -(-vocab_size // 32)
        self._ended: set[int] = set()

    def allowed(self, rows: np.ndarray) -> np.ndarray:
        """A bit for each token, `uint32[rows, words]`."""
        bits = np.full((len(rows), self._words), 2**32 - 1, np.uint32)
        for words, row in zip(bits, rows.tolist(), strict=True):
            if row not in self._ended:
                words[:] = np.frombuffer(self._matchers[row].compute_bitmask(), np.uint32)[: self._words]
                self._check(self._matchers[row])
        return bits

    def take(self, row: int, tokens: Sequence[int], *, last: bool) -> None:
        if last:
            self._ended.add(row)
            self._matchers.pop(row, None)
        elif row not in self._ended:
            self._matchers[row].consume_tokens(tokens)

    def _check(self, matcher: Any) -> None:
        if matcher.is_error():
            raise InputError(f"the {self._kind} cannot be followed: {matcher.get_error()}")


def _schema_text(source: Any) -> str:
    schema = json.loads(source.removeprefix("\ufeff")) if isinstance(source, str) else dict(source)
    if isinstance(schema, dict) and schema and _KEYWORDS.isdisjoint(schema):
        raise ValueError(f"it has {sorted(schema)} and no `type`, so it would allow any JSON")
    return json.dumps(schema, default=np.generic.item)


@functools.lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, size: int, eos: tuple[int, ...]) -> Any:
    import llguidance

    return llguidance.LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=list(eos))
