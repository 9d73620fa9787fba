"""Time one Python engine. It has this process to itself, and nothing of the other is imported.

The work is llama-bench's: a prompt of random ids, and single-token steps from an empty cache. Each is one call
of the engine's public `generate`, on the wall clock.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Loaded(NamedTuple):
    generate: Callable[[list[int], int], list[int]]
    """That many greedy tokens after a prompt."""
    vocab_size: int
    weight_bytes: int
    kernels: dict[str, str]


def load_ours(path: str, precision: str) -> Loaded:
    import realizar_jax as rj

    model = rj.load(path, precision=precision, device="cpu")

    def generate(prompt: list[int], count: int) -> list[int]:
        result = rj.generate(model, [prompt], max_new_tokens=count, eos=())
        return result.tokens.tolist()[0][: result.lengths.item()]

    return Loaded(generate, model.config.vocab_size, model.nbytes, model.kernels())


def load_transformers(path: str, dtype: str) -> Loaded:
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompt: list[int], count: int) -> list[int]:
        ids = torch.tensor([prompt])
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
        return tokens[0, len(prompt) :].tolist()

    return Loaded(generate, model.config.vocab_size, sum(weight.nbytes for weight in model.parameters()), {})


def _main(engine: str, path: str, setting: str, *counts: str) -> None:
    prompt_tokens, new_tokens, repeats = map(int, counts)
    loaded = {"realizar-jax": load_ours, "transformers": load_transformers}[engine](path, setting)
    rng = random.Random(0)

    def seconds(prompt_length: int, count: int) -> float:
        prompt = rng.choices(range(loaded.vocab_size), k=prompt_length)
        start = time.perf_counter()
        tokens = loaded.generate(prompt, count)
        elapsed = time.perf_counter() - start
        if len(tokens) != count:
            raise RuntimeError(f"{engine} gave {len(tokens)} of {count} tokens")
        return elapsed

    seconds(prompt_tokens, 1)
    print("first token", flush=True)
    prefill = [seconds(prompt_tokens, 1) for _ in range(repeats)]
    seconds(1, new_tokens)
    decode = [seconds(1, new_tokens) for _ in range(repeats)]
    times = {"prefill_seconds": prefill, "decode_seconds": decode}
    print(json.dumps(times | {"weight_bytes": loaded.weight_bytes, "kernels": loaded.kernels}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
