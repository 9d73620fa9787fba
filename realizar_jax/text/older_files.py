"""The vocabulary files that came before tokenizer.json: vocab.json with merges.txt, and SentencePiece's model."""

from collections.abc import Mapping
from pathlib import Path

import tokenizers

from realizar_jax.errors import FileError, UnsupportedError
from realizar_jax.formats.files import map_file
from realizar_jax.formats.json_file import MAX_JSON_BYTES, read_json
from realizar_jax.text import backends
from realizar_jax.text.gguf_keys import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from realizar_jax.text.split_rules import SplitRule


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise FileError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not UTF-8 text") from error


def read_vocab_and_merges(folder: Path, rule: SplitRule, added: Mapping[int, str]) -> tokenizers.Tokenizer:
    """`added` gives tokens by id, which join the vocabulary or replace its own."""
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line.strip(" \t") for line in lines if line.strip(" \t") and not line.startswith("#version")]
    vocab = read_json(folder / "vocab.json")
    for token, index in vocab.items():
        if type(index) is not int:
            raise FileError(f"{folder / 'vocab.json'}: the id of {token[:80]!r} is not an integer")
    # A list of lines can end anywhere, so only the vocabulary shows that some are missing.
    last = max((vocab.get(merge.replace(" ", ""), -1) for merge in merges), default=-1)
    if unmade := backends.cuts(vocab, (token for token, index in vocab.items() if index > last and index not in added)):
        raise FileError(f"{folder / 'merges.txt'} is truncated: no merge makes the token {''.join(unmade[0])[:80]!r}")
    with backends.refusing(f"vocab.json and merges.txt in {folder} do not fit together"):
        return backends.byte_level(_with_added(vocab, added), merges, rule, nfc=rule.nfc)


def read_sentencepiece(path: Path, scheme: str | None, added: Mapping[int, str]) -> tokenizers.Tokenizer:
    """`scheme` places the leading space, if the model has one. `added` is as in `read_vocab_and_merges`."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    with backends.refusing(f"{path} is not a SentencePiece model"), map_file(path) as data:
        if len(data) > MAX_JSON_BYTES:
            raise FileError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes")
        model = ModelProto.FromString(data[:])
        if not model.HasField("normalizer_spec"):
            raise FileError(f"{path} is truncated: the settings after its pieces are missing")
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        for feature, used in {
            f"the {trainer.ModelType.Name(trainer.model_type)} algorithm": trainer.model_type != trainer.BPE,
            "no byte fallback": not trainer.byte_fallback,
            "spaces as suffixes": trainer.treat_whitespace_as_suffix,
            "unmarked spaces": not normalizer.escape_whitespaces,
            "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
            f"the normalizer {normalizer.name!r}": normalizer.precompiled_charsmap,
        }.items():
            if used:
                raise UnsupportedError(f"{path} is a SentencePiece model with {feature}, which is not supported")

        vocab = _with_added({piece.piece: index for index, piece in enumerate(model.pieces)}, added)
        pieces = [piece for piece in model.pieces if piece.piece in vocab]
        scores = {piece.piece: piece.score for piece in pieces if piece.type in (NORMAL, USER_DEFINED)}
        unknown = next((piece.piece for piece in pieces if piece.type == UNKNOWN), None)
        backend = backends.sentencepiece(vocab, scores, unknown, scheme if normalizer.add_dummy_prefix else "never")
        backend.add_tokens(
            [
                tokenizers.AddedToken(piece.piece, special=piece.type != USER_DEFINED, normalized=False)
                for piece in pieces
                if piece.type in (UNKNOWN, CONTROL, USER_DEFINED)
            ]
        )
        return backend


def _with_added(vocab: backends.Vocab, added: Mapping[int, str]) -> backends.Vocab:
    kept = {token: index for token, index in vocab.items() if index not in added}
    return kept | {token: index for index, token in added.items()}
