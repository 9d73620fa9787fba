"""How far a packed SmolLM2's predictions lie from float32's, by the convention of llama-perplexity.

The text is cut into chunks that each start from an empty cache, and only the second half of a chunk is scored.
"""

import functools
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

import realizar_jax as rj
from benchmarks import llamacpp
from benchmarks.model_files import smollm2_folder, smollm2_gguf

RECIPES = ("Q8_0", "Q4_K_M")
CHUNKS, CHUNK_TOKENS = 8, 512
SCORED = slice(CHUNK_TOKENS // 2, -1)


def chunks(text: Path) -> np.ndarray:
    """Ids `[CHUNKS, CHUNK_TOKENS]` from the start of a text file."""
    ids = rj.load_tokenizer(smollm2_folder()).encode(text.read_text(encoding="utf-8"), parse_special=False)
    if len(ids) < CHUNKS * CHUNK_TOKENS:
        raise rj.InputError(f"{text} has {len(ids)} tokens, and {CHUNKS * CHUNK_TOKENS} are needed")
    return np.reshape(ids[: CHUNKS * CHUNK_TOKENS], (CHUNKS, CHUNK_TOKENS))


@torch.inference_mode()
def float32_logits(tokens: np.ndarray) -> np.ndarray:
    """transformers' logits at the scored positions."""
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2_folder(), dtype=torch.float32)
    return np.stack([model(row[None]).logits[0, SCORED].numpy() for row in torch.from_numpy(tokens)])


def by_prefill(model: rj.Model, tokens: np.ndarray) -> np.ndarray:
    """Our logits at every position, from one pass over each row."""
    return np.concatenate([rj.forward(model, row[None]).logits for row in tokens])


def by_decode(model: rj.Model, tokens: np.ndarray) -> np.ndarray:
    """Our logits at every position, from feeding the tokens one at a time."""
    cache, logits = rj.init_cache(model, *tokens.shape), []
    for column in tokens.T:
        output = _step(model, column[:, None], cache)
        cache = output.cache
        logits.append(output.logits)
    return np.concatenate(logits, axis=1)


_step = jax.jit(rj.forward, donate_argnames="cache")


def mean_kl(reference: np.ndarray, logits: np.ndarray) -> float:
    """KL(reference || ours) in nats, averaged over the positions of `[rows, positions, vocab]` logits."""
    log_softmax = functools.partial(torch.log_softmax, dim=-1, dtype=torch.float64)
    means = []
    for rows in zip(reference, logits, strict=True):
        expected, actual = (log_softmax(torch.tensor(row)) for row in rows)
        means.append((expected.exp() * (expected - actual)).sum(-1).mean().item())
    return float(np.mean(means))


def compare(text: Path) -> dict[str, dict[str, float]]:
    """Our mean KL and llama.cpp's for each recipe. llama.cpp's is from its own float32 run."""
    tokens = chunks(text)
    reference = float32_logits(tokens)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        perplexity = [llamacpp.tool("llama-perplexity"), "--file", text, "--ctx-size", CHUNK_TOKENS, "--chunks", CHUNKS]
        perplexity += ["--kl-divergence-base", Path(folder) / "logits"]
        llamacpp.run(*perplexity, "--model", smollm2_gguf("F32"))
        for recipe in RECIPES:
            path = smollm2_gguf(recipe)
            model = rj.load(path, device="cpu")
            printed = llamacpp.run(*perplexity, "--model", path, "--kl-divergence")
            results[recipe] = {
                "prefill": mean_kl(reference, by_prefill(model, tokens)[:, SCORED]),
                "decode": mean_kl(reference, by_decode(model, tokens)[:, SCORED]),
                "llama.cpp": float(re.search(r"Mean +KLD: +(\S+)", printed)[1]),
            }
    return results
