"""The timed parts of `benchmarks.generation`. Each runs in a new process, and prints its figures as JSON."""

import json
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import realizar_jax as rj

PASSAGE = (
    "The harbour town wakes early. By five the first boats are back, and their crews stack crates of herring on the "
    "quay while gulls argue overhead. The market opens at six, when the bakers bring their bread down the hill, and "
    "by eight the narrow streets are full of children on their way to school. In the afternoon the wind usually "
    "turns, the fog comes in from the sea, and the lighthouse keeper climbs his ninety steps to light the lamp."
)
TASKS = {
    "quoting": f"Text: {PASSAGE}\n\nThe same text again: The harbour",
    "editing": f"Text: {PASSAGE}\n\nThe same text, with sardines in place of herring: The harbour",
    "free prose": [{"role": "user", "content": "Tell me about the history of the bicycle."}],
}


def batches(path: str, counts: list[int], prompt_tokens: int, new_tokens: int) -> list[float]:
    model, rng, rates = rj.load(path, device="cpu"), random.Random(0), []
    for count in counts:
        prompts = [rng.choices(range(model.config.vocab_size), k=prompt_tokens) for _ in range(count)]
        rj.warmup(model, batch=count, prompt_length=prompt_tokens, max_new_tokens=new_tokens + 1)
        rates.append(rj.generate(model, prompts, max_new_tokens=new_tokens + 1, eos=()).stats.decode_rate)
    return rates


def _requests(count: int) -> tuple[list[list[int]], list[int]]:
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 49_000), k=rng.randint(8, 64)) for _ in range(count)]
    return prompts, [rng.randint(16, 256) for _ in prompts]


def many_prompts(path: str, count: int) -> float:
    """On the wall clock, with compilation."""
    model, (prompts, limits) = rj.load(path, device="cpu"), _requests(count)
    start = time.perf_counter()
    lengths = rj.generate(model, prompts, max_new_tokens=limits, eos=()).lengths.tolist()
    return sum(lengths) / (time.perf_counter() - start)


def _transformers(folder: str, dtype: str) -> Callable[[list[list[int]], int], None]:
    import torch
    import transformers

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.generation_config.eos_token_id = None

    @torch.inference_mode()
    def generate(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor([[0] * (max(map(len, prompts)) - len(prompt)) + prompt for prompt in prompts])
        model.generate(ids, attention_mask=ids > 0, max_new_tokens=count, do_sample=False, pad_token_id=0)

    return generate


def faster_dtype(folder: str) -> str:
    def seconds(dtype: str) -> float:
        generate = _transformers(folder, dtype)
        generate([[100]] * 32, 1)
        start = time.perf_counter()
        generate([[100]] * 32, 4)
        return time.perf_counter() - start

    return min(("float32", "bfloat16"), key=seconds)


def many_prompts_in_transformers(folder: str, count: int, dtype: str, size: int) -> float:
    generate, (prompts, limits) = _transformers(folder, dtype), _requests(count)
    order, start = sorted(range(count), key=limits.__getitem__), time.perf_counter()
    for first in range(0, count, size):
        batch = order[first : first + size]
        generate([prompts[index] for index in batch], limits[batch[-1]])
    return sum(limits) / (time.perf_counter() - start)


def _in_turn(runs: list[Callable[[], Any]], repeats: int) -> list[float]:
    rates = [[run().stats.decode_rate for run in runs] for _ in range(repeats)]
    return [statistics.median(column) for column in zip(*rates, strict=True)]


def long_cache(path: str, repeats: int) -> list[float]:
    model = rj.load(path, device="cpu")
    caches = [rj.prefill(model, [range(100)], rj.init_cache(model, 1, length))[1] for length in (32_768, 256)]
    runs = [lambda cache=cache: rj.generate(model, [[5]], max_new_tokens=64, cache=cache, eos=()) for cache in caches]
    return _in_turn(runs, repeats)


def long_prompt(path: str, length: int) -> list[int]:
    """The peak's rise over the loaded model, less the cache; and the whole peak, less the weights and the cache."""

    def resident(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    model = rj.load(path, device="cpu")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    cache = rj.generate(model, [range(length)], max_new_tokens=1).cache
    return [resident("VmHWM") - cache.nbytes - other for other in (before, model.nbytes)]


def drafts(path: str, repeats: int) -> dict[str, list[float]]:
    model, tokenizer = rj.load(path, device="cpu"), rj.load_tokenizer(path)

    def run(prompt: Any, draft: str | None) -> Callable[[], Any]:
        return lambda: rj.complete(
            model, tokenizer, prompt, max_new_tokens=90 if isinstance(prompt, str) else 256, draft=draft
        )

    return {task: _in_turn([run(prompt, "lookup"), run(prompt, None)], repeats) for task, prompt in TASKS.items()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
