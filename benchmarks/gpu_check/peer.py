"""transformers on the same shapes in bfloat16. With a static cache, its `generate` compiles the decode step on a GPU.

Each model lives in a process of its own, so that they all compile at once, and while the parity check runs.
"""

import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from benchmarks.gpu_check.sizes import Run, Sizes
from realizar_jax.loading.presets import PRESETS


def start(platform: str, sizes: Sizes) -> tuple[list[Future[Any]], Iterator[dict[str, Any]]]:
    """Begin to compile. The timings are taken when the rows are read, which must wait for the futures."""
    context, device = multiprocessing.get_context("spawn"), "cpu" if platform == "cpu" else "cuda"
    pools = {run.model: ProcessPoolExecutor(1, context) for run in sizes.compared}
    warm_ups = [pools[run.model].submit(_measure, run, device, sizes) for run in sizes.compared]

    def rows() -> Iterator[dict[str, Any]]:
        with contextlib.ExitStack() as stack:
            for pool in pools.values():
                stack.enter_context(pool)
            for run in sizes.compared:
                yield pools[run.model].submit(_measure, run, device, sizes).result()

    return warm_ups, rows()


@functools.cache
def _model(preset: str, device: str) -> Any:
    import torch
    import transformers

    ours = PRESETS[preset]
    config = transformers.AutoConfig.for_model(
        ours.family,
        vocab_size=ours.vocab_size,
        hidden_size=ours.width,
        intermediate_size=ours.ffn_width,
        num_hidden_layers=ours.layers,
        num_attention_heads=ours.heads,
        num_key_value_heads=ours.kv_heads,
        head_dim=ours.head_size,
        max_position_embeddings=ours.context_length,
        partial_rotary_factor=2 * ours.rope_pairs / ours.head_size,
        tie_word_embeddings=ours.tied_embeddings,
        eos_token_id=None,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _measure(run: Run, device: str, sizes: Sizes) -> dict[str, Any]:
    import torch
    import transformers

    model, batch, prompt = _model(run.model, device), run.batch, run.prompt
    tokens = torch.randint(model.config.vocab_size, (batch, prompt), device=device)

    def clock() -> float:
        getattr(torch, device).synchronize()
        return time.perf_counter()

    def rates() -> tuple[float, float]:
        times = [clock()]

        def note_first_logits(ids: Any, logits: Any) -> Any:
            if len(times) == 1:
                times.append(clock())
            return logits

        result = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=sizes.new_tokens,
            do_sample=False,
            cache_implementation="static",
            logits_processor=[note_first_logits],
        )
        decoded = result[:, prompt + 1 :].numel()
        return tokens.numel() / (times[1] - times[0]), decoded / (clock() - times[1])

    prefill_rates, decode_rates = zip(*(rates() for _ in range(min(sizes.repeats, 3))), strict=True)
    return {
        "model": run.model,
        "batch": batch,
        "prompt": prompt,
        "prefill_rate": statistics.median(prefill_rates),
        "decode_rate": statistics.median(decode_rates),
        "compiled_graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "versions": f"transformers {transformers.__version__}, torch {torch.__version__}",
    }
