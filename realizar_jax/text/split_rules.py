"""How byte-level BPE cuts text into words before merging. A GGUF file holds only the rule's name.

The patterns are spelled as the models' tokenizer.json files spell them, which is how such a file's rule is recognised.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SplitRule:
    patterns: tuple[str, ...]
    """Each in turn cuts its matches out of the words that the one before left."""
    whole_words: bool = False
    """A word found in the vocabulary skips merging."""
    add_bos: bool = False
    """What holds when the file does not say."""
    nfc: bool = False
    """Whether accents are composed first, when the file does not say."""


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_NEWLINE = r"[\r\n]"
_THREE_DIGITS = "[0-9][0-9][0-9]"
DIGIT = r"\p{N}"
GPT2_WORDS = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"

# DeepSeek names its characters by range: most letters that have a case, ASCII and wide punctuation, and Asian scripts.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_word(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"(?i:{_CONTRACTION})|{_LEAD}{letter}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_LLAMA3 = (_by_word(DIGIT + "{1,3}"),)
_QWEN2 = (_by_word(DIGIT),)
_GPT4O = (_by_case(DIGIT + "{1,3}", suffix=f"(?i:{_CONTRACTION})?"),)

# Of the names that split alike, the first is the one that gets written.
_RULES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat mellum a.x-4.0": SplitRule((GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": SplitRule((DIGIT, GPT2_WORDS)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": SplitRule(_LLAMA3, whole_words=True, add_bos=True),
    "glm4 glm5": SplitRule(_LLAMA3, whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": SplitRule(_LLAMA3),
    "qwen2 deepseek-r1-qwen": SplitRule(_QWEN2, nfc=True),
    "stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge": SplitRule(_QWEN2),
    "qwen35": SplitRule((_by_word(DIGIT, marks=r"\p{M}"),), nfc=True),
    "tekken pixtral": SplitRule((_by_case(DIGIT),), whole_words=True, add_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": SplitRule(_GPT4O),
    "inkling2": SplitRule(_GPT4O, whole_words=True),
    "falcon": SplitRule((r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, _THREE_DIGITS)),
    "deepseek-coder": SplitRule((_NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, DIGIT)),
    "deepseek-llm": SplitRule((_NEWLINE, rf"\s?[{_CASED}]+", rf"\s?[{_PUNCTUATION}]+", r"\s+$", _ASIAN, DIGIT + "+")),
    "default": SplitRule((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, DIGIT + "+", _THREE_DIGITS)),
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
