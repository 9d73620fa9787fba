"""transformers and PEFT. The setting is the type of the weights."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from benchmarks import engines
from benchmarks.engines import STUDY_PROMPT, Call, Meter, on_the_clock, random_ids


def _load_afresh(path: str, dtype: str) -> Any:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
    model.generation_config.eos_token_id = None
    return model


_load = functools.cache(_load_afresh)


@torch.inference_mode()
def _generate(model: Any, prompts: Sequence[list[int]], tokens: int) -> int:
    ids = torch.tensor([[0] * (max(map(len, prompts)) - len(prompt)) + prompt for prompt in prompts])
    out = model.generate(ids, attention_mask=ids > 0, max_new_tokens=tokens, do_sample=False, pad_token_id=0)
    return out.numel() - ids.numel()


def answer(call: Call, prompt: int, tokens: int) -> Meter:
    model = _load(call.path, call.setting)
    return on_the_clock(functools.partial(_generate, model, random_ids(model.config.vocab_size, 1, prompt), tokens))


def prefill(call: Call, tokens: int) -> Meter:
    return on_the_clock(answer(call, tokens, 1), tokens)


def decode(call: Call, tokens: int, sequences: int = 1) -> Meter:
    model = _load(call.path, call.setting)
    return on_the_clock(functools.partial(_generate, model, random_ids(model.config.vocab_size, sequences, 1), tokens))


def many_prompts(call: Call, count: int, longest: int, batch: int) -> Meter:
    """In batches of prompts with like limits."""
    model = _load(call.path, call.setting)
    prompts, limits = engines.requests(model.config.vocab_size, count, longest)
    order = sorted(range(count), key=limits.__getitem__)

    def run() -> None:
        for first in range(0, count, batch):
            rows = order[first : first + batch]
            _generate(model, [prompts[row] for row in rows], limits[rows[-1]])

    return on_the_clock(run, sum(limits))


def _hooked(model: Any, layers: Sequence[Any], hook: Callable[..., Any], rows: int, tokens: int) -> int:
    handles = [layer.register_forward_hook(hook) for layer in layers]
    made = _generate(model, random_ids(model.config.vocab_size, 1, STUDY_PROMPT) * rows, tokens)
    for handle in handles:
        handle.remove()
    return made


def study(call: Call, tokens: int) -> Meter:
    """The hooks do the least that they can: they keep a reference."""
    model = _load(call.path, call.setting)

    def run() -> int:
        kept = []
        return _hooked(model, model.model.layers, lambda _, __, output: kept.append(output), 1, tokens)

    return on_the_clock(run)


def sweep(call: Call, tokens: int, strengths: int) -> Meter:
    model = _load(call.path, call.setting)
    direction, scales = map(torch.tensor, engines.steering(model.config.hidden_size, strengths))
    shifts, layers = (scales[:, None, None] * direction).to(model.dtype), model.model.layers
    middle = [layers[len(layers) // 2]]
    return on_the_clock(lambda: _hooked(model, middle, lambda _, __, output: output + shifts, strengths, tokens))


def trainer(path: str, batch: int, tokens: int) -> Callable[[], float]:
    """One step of AdamW on an adapter for every matrix of the layers, which gives its loss."""
    from peft import LoraConfig, get_peft_model

    base = _load_afresh(path, "float32")
    adapter = LoraConfig(r=engines.RANK, lora_alpha=engines.ALPHA, target_modules="all-linear")
    model, ids = get_peft_model(base, adapter).train(), torch.tensor(random_ids(base.config.vocab_size, batch, tokens))
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, engines.LEARNING_RATE, fused=True)

    def step() -> float:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def lora(call: Call, batch: int, tokens: int) -> Meter:
    return on_the_clock(trainer(call.path, batch, tokens), batch * tokens)
