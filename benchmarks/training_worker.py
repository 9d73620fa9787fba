"""The timed part of `benchmarks.training`: AdamW on every matrix of the layers. It prints its figures as JSON."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

RANK, ALPHA, RATE = 16, 32, 1e-4


def _tokens(vocab_size: int, shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab_size, size=shape)


def ours(path: str, shape: tuple[int, int]) -> Callable[[], float]:
    import jax
    import optax

    import realizar_jax as rj

    model, optimizer = rj.load(path, device="cpu"), optax.adamw(RATE)
    adapter = rj.lora.init(model, jax.random.key(0), rank=RANK, alpha=ALPHA)
    tokens, state = _tokens(model.config.vocab_size, shape), jax.device_put(optimizer.init(adapter), model.device)

    def loss(adapter, model, tokens):
        return -rj.score(rj.lora.attach(model, adapter), tokens).mean()

    @jax.jit(donate_argnums=(0, 1))
    def update(adapter, state, model, tokens):
        value, gradient = jax.value_and_grad(loss)(adapter, model, tokens)
        changes, state = optimizer.update(gradient, state, adapter)
        return optax.apply_updates(adapter, changes), state, value

    def step() -> float:
        nonlocal adapter, state
        adapter, state, value = jax.block_until_ready(update(adapter, state, model, tokens))
        return float(value)

    return step


def peft(folder: str, shape: tuple[int, int]) -> Callable[[], float]:
    import torch
    import transformers
    from peft import LoraConfig, get_peft_model

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE, fused=True)
    tokens = torch.tensor(_tokens(base.config.vocab_size, shape))

    def step() -> float:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def main(engine: str, path: str, batch: int, tokens: int, steps: int) -> dict[str, float]:
    step, losses, seconds = {"ours": ours, "peft": peft}[engine](path, (batch, tokens)), [], []
    for _ in range(1 + steps):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    return {"first": seconds[0], "step": statistics.median(seconds[1:]), "loss": losses[0]}


if __name__ == "__main__":
    print(json.dumps(main(*json.loads(sys.argv[1]))))
