"""The two kinds of tokenizer, byte-level BPE and SentencePiece, put together from the parts of `tokenizers`."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from realizar_jax.errors import FileError, RealizarError
from realizar_jax.text.split_rules import SplitRule

type Vocab = dict[str, int]
type Merge = tuple[str, str]

SPACE_MARK = "▁"
PREPEND_SCHEMES = ("always", "first", "never")


@contextlib.contextmanager
def refusing(fault: str) -> Iterator[None]:
    """Turn what goes wrong on a damaged tokenizer into a FileError that starts with `fault`."""
    try:
        yield
    except (RealizarError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # `tokenizers` raises a bare Exception, or panics, which is not even that.
        raise FileError(f"{fault}: {repr(error)[:200]}") from error


def byte_level(vocab: Vocab, merges: Iterable[str], rule: SplitRule, *, nfc: bool) -> tokenizers.Tokenizer:
    """Each of `merges` is two tokens with a space between them."""
    backend = tokenizers.Tokenizer(BPE(vocab, merge_pairs(vocab, merges), ignore_merges=rule.whole_words))
    if nfc:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def merge_pairs(vocab: Vocab, merges: Iterable[str]) -> list[Merge]:
    pairs = []
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not right or left + right not in vocab:
            raise FileError(f"the tokenizer's merges hold {merge[:80]!r}, which does not join two tokens into a third")
        pairs.append((left, right))
    return pairs


def sentencepiece(
    vocab: Vocab, scores: Mapping[str, float], unknown: str | None, scheme: str | None
) -> tokenizers.Tokenizer:
    """Merging makes only the tokens that have `scores`. `scheme` is as in `mark_spaces`."""
    # Joining the leftmost pair with the best score is BPE whose merges are all the ways to cut each token, best token
    # first. Among equals, a long left part comes of a merge further left.
    merges = sorted(cuts(vocab, scores), key=lambda merge: (-scores[merge[0] + merge[1]], -len(merge[0])))
    backend = tokenizers.Tokenizer(BPE(vocab, merges, byte_fallback=True, unk_token=unknown))
    mark_spaces(backend, scheme)
    return backend


def cuts(vocab: Vocab, tokens: Iterable[str]) -> list[Merge]:
    """Every way to cut each of `tokens` into two of the vocabulary."""
    lengths = sorted(set(map(len, vocab)))
    return [
        (token[:cut], token[cut:])
        for token in tokens
        for cut in lengths[: bisect.bisect_left(lengths, len(token))]
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def scores_from_merges(tokens: Iterable[str], merges: Sequence[Sequence[str]]) -> list[float]:
    """The scores under which SentencePiece merges in this order. Tokens whose merges are interleaved tie."""
    made = ["".join(merge) for merge in merges]
    last_rank = {token: rank for rank, token in enumerate(made)}
    scores: dict[str, float] = {}
    tie_start, tie_end = 0, -1
    for rank, token in enumerate(made):
        if rank > tie_end:
            tie_start = rank
        tie_end = max(tie_end, last_rank[token])
        scores[token] = -tie_start
    return [float(scores.get(token, -len(made))) for token in tokens]


def mark_spaces(backend: tokenizers.Tokenizer, scheme: str | None) -> None:
    """Spell spaces as SentencePiece does, and choose where one is put in front.

    With no `scheme`, that is before every stretch of text between special tokens. transformers' "always" skips a
    stretch that has a space already, and its "first" also skips all but the start of the text.
    """
    backend.normalizer = backend.pre_tokenizer = None
    if scheme is None:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend(SPACE_MARK), normalizers.Replace(" ", SPACE_MARK)]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, scheme, split=False)
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(scheme != "never"))])


def frame(backend: tokenizers.Tokenizer, added: Mapping[str, str]) -> None:
    """Put the "bos" of `added` before each text and its "eos" after it, as far as it has them."""
    backend.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part == "$A" or part in added],
        special_tokens=[
            {"id": role, "ids": [backend.token_to_id(token)], "tokens": [token]} for role, token in added.items()
        ],
    )
