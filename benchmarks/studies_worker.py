"""The timed parts of `benchmarks.studies`. Each runs in a new process, and prints its figures as JSON."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import realizar_jax as rj
from benchmarks.shapes import shortened

OUTPUTS, PROMPT_TOKENS = "layers.*.output", 16


def _seconds(runs: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The median of each. They take turns, after a turn that compiles."""

    def timed(run: Callable[[], Any]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    turns = [{name: timed(run) for name, run in runs.items()} for _ in range(1 + repeats)]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in runs}


def _ids(vocabulary: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, vocabulary, shape, np.int32)


def _steering(width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).standard_normal(width, np.float32), np.linspace(-4, 4, count, dtype=np.float32)


def _generate(model: rj.Model, prompts: Any, count: int, **options: Any) -> Any:
    out = rj.generate(model, prompts, max_new_tokens=count, eos=(), **options)
    return out.tokens, out.captured


def capture(path: str, prefill: int, new_tokens: int, repeats: int) -> dict[str, float]:
    model = rj.load(path, device="cpu")
    tokens, prompt = (_ids(model.config.vocab_size, 1, count) for count in (prefill, PROMPT_TOKENS))

    def forward(sites: Any) -> Any:
        # The logits of every token would make the pass longer, and so flatter the capture.
        return jax.block_until_ready(rj.forward(model, tokens, logits="last", capture=sites))

    def generate(sites: Any) -> Any:
        return jax.block_until_ready(_generate(model, prompt, new_tokens, capture=sites))

    runs = {"forward": lambda: forward(()), "forward, captured": lambda: forward(OUTPUTS)}
    runs |= {"generate": lambda: generate(()), "generate, captured": lambda: generate(OUTPUTS)}
    return _seconds(runs, repeats)


def hooks(path: str, new_tokens: int, strengths: int, repeats: int) -> dict[str, float]:
    model = rj.load(path, device="cpu")
    prompt, site = _ids(model.config.vocab_size, 1, PROMPT_TOKENS), f"layers.{model.config.layers // 2}.output"
    direction, scales = _steering(model.config.width, strengths)

    def steered(model: Any, prompts: Any, strength: Any) -> Any:
        return _generate(model, prompts, new_tokens, edits=rj.edits.add(site, direction, strength=strength))

    mapped = jax.jit(jax.vmap(steered, (None, None, 0)))
    runs = {
        "capture": lambda: jax.block_until_ready(_generate(model, prompt, new_tokens, capture=OUTPUTS)),
        "sweep": lambda: jax.block_until_ready(steered(model, prompt.repeat(strengths, 0), scales)),
        "mapped sweep": lambda: jax.block_until_ready(mapped(model, prompt, scales)),
    }
    return _seconds(runs, repeats)


def hooks_in_transformers(folder: str, dtype: str, new_tokens: int, strengths: int, repeats: int) -> dict[str, float]:
    """The hooks do the least that they can: keep a reference, or add a ready vector to each row."""
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.generation_config.eos_token_id, layers = None, model.model.layers
    prompt = torch.tensor(_ids(model.config.vocab_size, 1, PROMPT_TOKENS)).long()
    direction, scales = _steering(model.config.hidden_size, strengths)
    shifts = torch.tensor(scales[:, None, None] * direction).to(model.dtype)

    @torch.inference_mode()
    def generate(rows: int, hooked: Any, hook: Callable[..., Any]) -> None:
        ids, handles = prompt.repeat(rows, 1), [layer.register_forward_hook(hook) for layer in hooked]
        model.generate(ids, attention_mask=ids >= 0, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)
        for handle in handles:
            handle.remove()

    def captured() -> None:
        kept = []
        generate(1, layers, lambda _, __, output: kept.append(output))

    def swept() -> None:
        generate(strengths, [layers[len(layers) // 2]], lambda _, __, output: output + shifts)

    return _seconds({"capture": captured, "sweep": swept}, repeats)


def perplexity(path: str, text: str, context: int, chunks: int) -> float:
    model, ids = rj.load(path, device="cpu"), rj.load_tokenizer(path).encode(Path(text).read_text(encoding="utf-8"))
    return _seconds({"call": lambda: rj.perplexity(model, ids, context=context, chunks=chunks)}, 1)["call"]


def compare(layers: int, vocabulary: int, tokens: int) -> None:
    reference = rj.random_model(shortened("smollm2-135m", layers, vocabulary), weights="Q8_0", device="cpu")
    rj.compare(reference, rj.quantize(reference, "Q4_0"), _ids(vocabulary, tokens))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
