"""Logits in the file format of `llama-perplexity --kl-divergence-base`."""

import struct

import numpy as np
import scipy.special

from tests.tiny_models import reference_logits


def save_logits(path, reference, rows):
    context = rows.shape[1]
    logprobs = scipy.special.log_softmax(reference_logits(reference, rows)[:, context // 2 : -1], -1)
    vocab_size = logprobs.shape[-1]
    parts = [b"_logits_", struct.pack("<3i", context, vocab_size, len(rows)), rows.astype("<i4").tobytes()]
    for values in logprobs.reshape(-1, vocab_size):
        lowest = max(values.min(), values.max() - 16)
        step = (values.max() - lowest) / 65535
        steps = np.pad(np.rint((values - lowest).clip(0) / step), (0, vocab_size % 2))
        parts += [struct.pack("<2f", step, lowest), steps.astype("<u2").tobytes()]
    path.write_bytes(b"".join(parts))
    return path
