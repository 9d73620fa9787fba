"""The file that `llama-perplexity --kl-divergence-base` writes.

After a header come all the tokens, and then a record for each scored position: a step and a lowest log-probability in
float32, and for each id how many steps above that it lies, in 16 bits.
"""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from realizar_jax.errors import FileError
from realizar_jax.formats.files import map_file, wrong_kind

FLOOR = -16.0
"""Log-probabilities up to this may have been clipped."""

_MAGIC = b"_logits_"
_HEADER = struct.Struct("<8s3i")


def scored_positions(context: int) -> range:
    """llama.cpp scores the second half of a chunk, less the last position, which has no next token."""
    return range(context // 2, context - 1)


@dataclass(frozen=True, eq=False)
class SavedLogits:
    path: Path
    vocab_size: int
    tokens: np.ndarray
    """`[chunks, context]`, from before any BOS took the place of each chunk's first."""

    def logprobs(self, chunk: int, positions: range) -> np.ndarray:
        """Float32 `[positions, vocab]`, and zero where a position is not scored. Only those records are read."""
        scored, record = scored_positions(self.tokens.shape[1]), _record(self.vocab_size)
        held = range(max(positions.start, scored.start), min(positions.stop, scored.stop))
        found = np.zeros((len(positions), self.vocab_size), np.float32)
        if held:
            before = chunk * len(scored) + held.start - scored.start
            offset = _HEADER.size + self.tokens.nbytes + before * record.itemsize
            records = np.fromfile(self.path, record, len(held), offset=offset)
            if len(records) < len(held):
                raise FileError(f"{self.path} was cut short while it was being read")
            rows = found[held.start - positions.start :][: len(held)]
            np.multiply(records["steps"][:, : self.vocab_size], records["step"][:, None], out=rows)
            rows += records["lowest"][:, None]
            # A NaN passes, since that is a result to report.
            if (np.abs(np.log(np.exp(rows.clip(-30, 1)).sum(-1))) > 0.1).any():
                raise FileError(f"{self.path} is damaged: in chunk {chunk}, probabilities do not sum to one")
        return found


def holds_saved_logits(path: Path) -> bool:
    with map_file(path) as data:
        return data[: len(_MAGIC)] == _MAGIC


def read_saved_logits(path: Path) -> SavedLogits:
    with map_file(path) as data:
        if data[: len(_MAGIC)] != _MAGIC:
            raise wrong_kind(path, data, "a file of llama.cpp's saved logits")
        if len(data) < _HEADER.size:
            raise FileError(f"{path} holds no logits: llama-perplexity stopped early, as it does on too short a text")
        _, context, vocab_size, chunks = _HEADER.unpack(data[: _HEADER.size])
        described = f"{chunks:,} chunks of {context:,} tokens and a vocabulary of {vocab_size:,}"
        if not (context > 2 and chunks > 0 and 0 < vocab_size < 2**28):
            raise FileError(f"{path} is damaged: its header speaks of {described}")
        start = _HEADER.size + 4 * chunks * context
        if len(data) != (size := start + chunks * len(scored_positions(context)) * _record(vocab_size).itemsize):
            fault = "cut short" if len(data) < size else "too long"
            raise FileError(f"{path} is {fault}: {described} take {size:,} bytes, and it has {len(data):,}")
        tokens = np.frombuffer(data[_HEADER.size : start], "<i4").reshape(chunks, context)
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise FileError(f"{path} is damaged: it holds tokens outside its vocabulary of {vocab_size:,}")
    return SavedLogits(path, vocab_size, tokens)


def _record(vocab_size: int) -> np.dtype:
    return np.dtype([("step", "<f4"), ("lowest", "<f4"), ("steps", "<u2", (vocab_size + vocab_size % 2,))])
