"""How byte-level BPE cuts text into words before merging. A GGUF file holds only the rule's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SplitRule:
    patterns: tuple[str, ...]
    """Each in turn cuts its matches out of the words that the one before left."""
    whole_words: bool = False
    """A word found in the vocabulary skips merging."""
    add_bos: bool = False
    """What holds when the file does not say."""


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"


def _by_word(digits: int, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{symbols}|{_SPACES}"


def _by_case(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_RULES = {
    ("default",): SplitRule((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    ("gpt-2", "phi-2", "mpt", "olmo"): SplitRule((_GPT2,)),
    ("smollm", "starcoder", "refact"): SplitRule((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): SplitRule((_by_word(3),), whole_words=True, add_bos=True),
    ("qwen2", "deepseek-r1-qwen"): SplitRule((_by_word(1),)),
    ("qwen35",): SplitRule((_by_word(1, letters=r"\p{L}\p{M}"),)),
    ("tekken",): SplitRule((_by_case(1),), whole_words=True, add_bos=True),
    ("gpt-4o",): SplitRule((_by_case(3, suffix=f"(?i:{_CONTRACTION})?"),)),
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names}
