"""`bench`: the speed of `generate` on this machine."""

import math
import statistics
from typing import Annotated

import numpy as np
import typer

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.output import note, write_fields, write_json
from realizar_jax.display import format_kernels
from realizar_jax.weights.packed import format_of


def bench(
    source: options.SourceOrShape,
    weights: options.RandomWeights = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the prompt.")] = 512,
    new_tokens: Annotated[int, typer.Option(min=2, help="The length of the answer.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="How many runs are timed, after one that is not.")] = 3,
    precision: options.Precision = "fast",
    kernels: options.Kernels = "auto",
    device: options.Device = None,
    mesh: options.Mesh = None,
    memory_budget: options.MemoryBudget = None,
    override: options.Override = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure prefill and decode speed."""
    how = options.parse_placement(device, mesh, memory_budget)
    how |= {"precision": precision, "kernels": kernels}
    if weights := options.random_weights(source, weights, override):
        model = rj.random_model(source, weights=weights, **how)
    else:
        model = rj.load(source, overrides=options.parse_overrides(override), **how)
    runs = _measure(model, prompt_tokens, new_tokens, repeats)

    prefill_rate = statistics.median(run.prefill_rate for run in runs)
    decode_rate = statistics.median(run.decode_rate for run in runs)
    bandwidth = decode_rate * _bytes_per_token(model) / 1e9
    setting = {"model": source, "device": runs[0].device, "precision": precision}
    if as_json:
        write_json(
            setting
            | {"kernels": runs[0].kernels, "random_weights": weights, "bytes_per_token": _bytes_per_token(model)}
            | {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
            | {"prefill_rate": prefill_rate, "decode_rate": decode_rate, "decode_gb_per_second": bandwidth}
            | {"runs": [{"prefill_rate": run.prefill_rate, "decode_rate": run.decode_rate} for run in runs]}
        )
    else:
        write_fields(
            setting
            | {"kernels": format_kernels(runs[0].kernels)}
            | {"prefill": f"{prefill_rate:.1f} tokens/s over {prompt_tokens} tokens"}
            | {"decode": f"{decode_rate:.1f} tokens/s over {new_tokens} tokens, {bandwidth:.2f} GB/s of weights"}
        )


def _measure(model: rj.Model, prompt_tokens: int, new_tokens: int, repeats: int) -> list[rj.Stats]:
    config = model.config
    if prompt_tokens + new_tokens > config.context_length:
        raise rj.InputError(
            f"{prompt_tokens} + {new_tokens} tokens do not fit in the model's context of {config.context_length}"
        )
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=(1, prompt_tokens))
    runs = []
    for index in range(repeats + 1):
        note(f"Run {index} of {repeats}" if index else "Warming up")
        stats = rj.generate(model, prompt, max_new_tokens=new_tokens, eos=()).stats
        assert stats is not None  # Only under jit are there none.
        runs.append(stats)
    return runs[1:]


def _bytes_per_token(model: rj.Model) -> int:
    """The file's bytes for the weights that a decode step reads: no table of embeddings, and only some experts."""
    total = 0
    for name, weight in model.weights_with_head.items():
        shape = (model.config.active_experts, *weight.shape[1:]) if len(weight.shape) == 3 else weight.shape
        if not name.endswith("embedding"):
            total += math.prod(shape) // format_of(weight).block * format_of(weight).block_bytes
    return total
