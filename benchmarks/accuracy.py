"""How far a packed model's predictions lie from float32's, by the convention of llama-perplexity.

The text is cut into chunks that each start from an empty cache, and only the second half of a chunk is scored.
"""

import atexit
import functools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import torch
import transformers

import realizar_jax as rj
from benchmarks import llamacpp
from benchmarks.model_files import SMOLLM2, hub_folder, real_gguf

RECIPES = ("Q8_0", "Q4_K_M")
CHUNKS, CHUNK_TOKENS = 8, 512
_ATTEMPTS = 100  # With a tiny model on a busy machine, most runs lose their result.
SCORED = slice(CHUNK_TOKENS // 2, -1)


def chunks(text: Path, repository: str = SMOLLM2) -> np.ndarray:
    """Ids `[CHUNKS, CHUNK_TOKENS]` from the start of a text file."""
    ids = rj.load_tokenizer(hub_folder(repository)).encode(text.read_text(encoding="utf-8"), parse_special=False)
    if len(ids) < CHUNKS * CHUNK_TOKENS:
        raise rj.InputError(f"{text} has {len(ids)} tokens, and {CHUNKS * CHUNK_TOKENS} are needed")
    return np.reshape(ids[: CHUNKS * CHUNK_TOKENS], (CHUNKS, CHUNK_TOKENS))


@functools.lru_cache(maxsize=1)
@torch.inference_mode()
def float32_logits(text: Path, repository: str) -> np.ndarray:
    """transformers' logits at the scored positions."""
    tokens = chunks(text, repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(hub_folder(repository), dtype=torch.float32)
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


def compare(text: Path, repository: str = SMOLLM2, recipes: Sequence[str] = RECIPES) -> dict[str, dict[str, float]]:
    """Our mean KL and llama.cpp's for each recipe. llama.cpp's is from its own float32 run."""
    tokens = chunks(text, repository)
    reference = float32_logits(text, repository)
    results = {}
    paths = [real_gguf(repository, recipe) for recipe in recipes]
    for recipe, path, theirs in zip(
        recipes, paths, llamacpp_kl(text, real_gguf(repository, "F32"), paths), strict=True
    ):
        model = rj.load(path, device="cpu")
        results[recipe] = {
            "prefill": mean_kl(reference, by_prefill(model, tokens)[:, SCORED]),
            "decode": mean_kl(reference, by_decode(model, tokens)[:, SCORED]),
            "llama.cpp": theirs,
        }
    return results


def llamacpp_kl(text: Path, base: Path, paths: Sequence[Path], context: int = CHUNK_TOKENS) -> list[float]:
    """The mean KL of each file from `base`, with llama.cpp running them all."""
    return [_printed_kl(text, context, saved_logits(text, context, base), path) for path in paths]


@functools.cache
def saved_logits(text: Path, context: int, model: Path) -> Path:
    """llama-perplexity's file of logits. It takes long to make, so it is kept until this process ends."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    _perplexity(text, context, path := Path(folder.name) / "logits", model)
    return path


def _perplexity(text: Path, context: int, logits: Path, model: Path, *options: str) -> str:
    command = [llamacpp.tool("llama-perplexity"), "--file", text, "--ctx-size", context, "--chunks", CHUNKS]
    return llamacpp.run(*command, "--kl-divergence-base", logits, "--model", model, *options)


def _printed_kl(text: Path, context: int, logits: Path, model: Path) -> float:
    """llama-perplexity sometimes exits before its logging thread has printed the result."""
    for _ in range(_ATTEMPTS):
        if found := re.search(r"Mean +KLD: +(\S+)", _perplexity(text, context, logits, model, "--kl-divergence")):
            return float(found[1])
    raise RuntimeError(f"llama-perplexity printed no mean KL in {_ATTEMPTS} runs")
