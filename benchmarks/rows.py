"""Every row of the benchmark."""

import functools
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from benchmarks import prompts
from benchmarks.engines import COMMAND, LLAMACPP, OURS, TRANSFORMERS
from benchmarks.model_files import random_gguf, smollm2_folder, smollm2_gguf
from benchmarks.row import Effort, Measure, Model, Row, Side, Table, Target
from benchmarks.shapes import FAMILIES
from realizar_jax.formats.ggml_types import GGML_IDS
from realizar_jax.weights.formats import FORMATS

USUAL_GROUPS = ("prefill", "decode", "depth", "batch", "lookup", "loops", "exact", "start", "unseen")
OTHER_GROUPS = ("memory", "prompts", "empty-cache", "families", "studies", "training", "streaming")
TYPES = [name for name in FORMATS if name in GGML_IDS]


def shape(preset: str, weights: str = "Q4_K_M", layers: int | None = None) -> Model:
    """With random weights."""
    name = f"{preset}, {layers} layer{'s' * (layers > 1)}" if layers else preset
    one_layer = None if layers == 1 else shape(preset, layers=1)
    return Model(name, weights, functools.partial(random_gguf, preset, weights, layers), one_layer)


def smollm2(weights: str) -> Model:
    return Model("SmolLM2", weights, functools.partial(smollm2_gguf, weights))


def untried(model: Model) -> Model:
    """For a row on which llama.cpp runs both settings."""
    return replace(model, one_layer=None)


LARGE, LARGE_Q8, SHORTER = shape("qwen2.5-1.5b"), shape("qwen2.5-1.5b", "Q8_0"), shape("qwen2.5-1.5b", layers=6)
SMALL, SMALL_Q8, CHECKPOINT = smollm2("Q4_K_M"), smollm2("Q8_0"), Model("SmolLM2", "SafeTensors", smollm2_folder)

ONCE = Effort(1)
USUAL, SHORT, BRIEF, STEADY, CLOSE = Effort(3), Effort(3, 3), Effort(2, 2), Effort(7), Effort(21)
NO_TARGET, WITHIN_5_PERCENT = Target(), Target(0.95)
FLOAT_PREFILL, FLOAT_DECODE = Target(1.1), Target(share=0.85)
OTHER_PREFILL, OTHER_DECODE = Target(1.5), Target(1.0)


def ours(model: Model, work: str, name: str = "realizar-jax", **arguments: Any) -> Side:
    return Side(name, OURS, model, work, arguments)


def llamacpp(model: Model, work: str, **arguments: Any) -> Side:
    trial = model.one_layer and llamacpp(model.one_layer, work, **arguments)
    return Side("llama.cpp", LLAMACPP, model, work, arguments, ("flash on", "flash off"), trial)


def transformers(work: str, trial: Side | None = None, **arguments: Any) -> Side:
    return Side("transformers", TRANSFORMERS, CHECKPOINT, work, arguments, ("float32", "bfloat16"), trial)


def in_float32(side: Side) -> Side:
    return replace(side, settings=("float32",))


def beside_llamacpp(
    group: str, title: str, model: Model, work: str, target: Target, effort: Effort, **arguments: Any
) -> Row:
    return Row(group, title, ours(model, work, **arguments), [llamacpp(model, work, **arguments)], target, effort)


def prefill(model: Model, tokens: int, target: Target, effort: Effort) -> Row:
    return beside_llamacpp("prefill", f"Prefill of {tokens:,}", model, "prefill", target, effort, tokens=tokens)


def decode(model: Model, tokens: int, target: Target, effort: Effort) -> Row:
    return beside_llamacpp("decode", "Decode", model, "decode", target, effort, tokens=tokens)


def decode_after(depth: int, effort: Effort) -> Row:
    title, target = f"Decode after {depth:,}", Target(1.4, share=0.9)
    return beside_llamacpp("depth", title, SHORTER, "decode", target, effort, tokens=128, depth=depth)


def batches(model: Model, effort: Effort) -> Iterator[Row]:
    for count in (4, 8, 32):
        title = f"Total decode of {count} sequences"
        yield beside_llamacpp("batch", title, model, "decode", Target(2), effort, tokens=16, sequences=count)


def lookups(tasks: Mapping[str, list[prompts.Prompt]]) -> Iterator[Row]:
    for task, texts in tasks.items():
        tokens, target, rounds = (128, WITHIN_5_PERCENT, 15) if task == "free prose" else (90, Target(2.5), 7)
        plain = ours(SMALL_Q8, "continuation", "no draft", texts=texts, tokens=tokens)
        drafted = ours(SMALL_Q8, "continuation", **plain.arguments, draft="lookup")
        yield Row("lookup", f'`draft="lookup"`, {task}', drafted, [plain], target, Effort(rounds))


def targets() -> Iterator[Row]:
    yield from (prefill(model, 512, Target(2), USUAL) for model in (LARGE, LARGE_Q8, SMALL, SMALL_Q8))
    yield from (prefill(LARGE, tokens, Target(2), Effort(2)) for tokens in (300, 700))
    yield prefill(SHORTER, 4096, Target(2), Effort(2))
    yield prefill(LARGE, 19, Target(1.5), SHORT)
    yield decode(untried(LARGE), 64, Target(1.25, share=0.9), STEADY)
    yield decode(SMALL, 128, Target(1.6), Effort(3, 2))
    yield decode_after(2048, BRIEF)
    yield decode_after(8192, Effort(1, 5))
    yield from batches(LARGE, Effort(2))
    yield from lookups(prompts.USUAL_TASKS)

    for model in map(smollm2, ("BF16", "F16")):
        row, peer = prefill(model, 512, FLOAT_PREFILL, USUAL), transformers("prefill", tokens=512)
        yield replace(row, peers=[*row.peers, replace(peer, trial=transformers("prefill", tokens=64))])
        yield decode(model, 64, FLOAT_DECODE, STEADY)
    experts, hybrid = shape("qwen3-30b-a3b", layers=4), untried(shape("qwen3.5-4b", layers=4))
    for model, tokens in ((experts, 512), (hybrid, 256), (shape("llama-2-7b", layers=4), 256)):
        yield prefill(model, tokens, OTHER_PREFILL, Effort(2))
        yield decode(model, 32, OTHER_DECODE, BRIEF)

    sampler = {"top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
    for title, side in {
        "`stream`": ours(SMALL, "stream", tokens=128),
        "Sampling with top-p and penalties": ours(SMALL, "generate", tokens=128, sampler=sampler),
    }.items():
        yield Row(
            "loops", title, side, [ours(SMALL, "generate", "greedy `generate`", tokens=128)], WITHIN_5_PERCENT, CLOSE
        )

    for model, tokens in ((SMALL, 128), (LARGE, 32)):
        side, greedy = ours(model, "own_step", tokens=tokens), ours(model, "decode", "greedy `generate`", tokens=tokens)
        yield Row("loops", "A user's jitted step", side, [greedy], WITHIN_5_PERCENT, CLOSE)

    for model in (SMALL, SMALL_Q8):
        exact, peer = ours(model, "decode", tokens=32, precision="exact"), in_float32(transformers("decode", tokens=32))
        yield Row("exact", 'Decode with `precision="exact"`', exact, [peer], Target(2), USUAL)

    least = Side("`import jax` and one operation", COMMAND, SMALL, "import_jax", {})
    for title, empty, ratio, rounds in (
        ("Command start to first token", False, 2.5, 5),
        ("With empty caches", True, 8, 3),
    ):
        command = Side("realizar-jax", COMMAND, SMALL, "run", {"empty_caches": empty})
        yield Row("start", title, command, [least], Target(ratio), Effort(rounds), Measure.START)


def types() -> Iterator[Row]:
    for name in TYPES:
        # The narrowest types get more layers, so that no cache holds their weights.
        model = shape("llama-3.2-1b", name, 4 if 8 * FORMATS[name].block_bytes >= 3 * FORMATS[name].block else 6)
        is_half = name in ("F16", "BF16")
        yield prefill(model, 128, FLOAT_PREFILL if is_half else OTHER_PREFILL, USUAL)
        yield decode(model, 32, FLOAT_DECODE if is_half else OTHER_DECODE, STEADY if is_half else USUAL)


def unseen(seed: int) -> Iterator[Row]:
    rng = random.Random(seed)
    for model in (shape("phi-3-mini", layers=4), shape("gemma-2-2b", layers=4)):
        yield prefill(model, rng.randint(260, 760), Target(2), Effort(2))
        yield prefill(model, rng.randint(12, 31), Target(1.5), BRIEF)
        yield decode(model, 32, Target(1.25, share=0.9), STEADY)
        yield from batches(model, USUAL)
    yield from lookups(prompts.fresh_tasks(rng))


def others() -> Iterator[Row]:
    def row(
        group: str, title: str, side: Side, *peers: Side, effort: Effort = USUAL, measure: Measure = Measure.RATE
    ) -> Row:
        return Row(group, title, side, list(peers), NO_TARGET, effort, measure)

    for title, work, arguments, measure in (
        ("Peak memory for 128 tokens after 512", "answer", {"prompt": 512, "tokens": 128}, Measure.PEAK),
        ("Process start to the token after 512", "prefill", {"tokens": 512}, Measure.START),
    ):
        for model in (LARGE, SMALL, SMALL_Q8, smollm2("BF16")):
            side, peer = ours(model, work, **arguments), llamacpp(untried(model), work, **arguments)
            yield row("memory", title, side, peer, effort=Effort(2), measure=measure)
        side, peer = ours(CHECKPOINT, work, **arguments), transformers(work, **arguments)
        yield row("memory", title, side, peer, effort=Effort(2), measure=measure)
    long, short = ours(LARGE, "prefill", tokens=8192), ours(LARGE, "prefill", "a prefill of 512", tokens=512)
    yield row("memory", "Peak memory for a prefill of 8,192", long, short, effort=ONCE, measure=Measure.PEAK)

    many, trial = {"count": 256, "longest": 256}, transformers("decode", tokens=4, sequences=32)
    peers = [
        replace(transformers("many_prompts", trial, **many, batch=size), name=f"transformers, batches of {size}")
        for size in (32, 64)
    ]
    yield row(
        "prompts", "256 prompts", ours(SMALL_Q8, "many_prompts", **many), *peers, effort=ONCE, measure=Measure.COLD_RATE
    )

    for model in (LARGE, SMALL_Q8):
        roomy = functools.partial(ours, model, "decode_with_room", tokens=64, depth=100)
        title = "Decode after 100 in a cache of 32,768"
        yield row("empty-cache", title, roomy(room=32_768), roomy("a cache of 256", room=256), effort=Effort(7))

    for preset, layers in FAMILIES.values():
        model = untried(shape(preset, layers=layers))
        for each in (prefill(model, 128, NO_TARGET, Effort(1, 3)), decode(model, 32, NO_TARGET, Effort(1, 3))):
            yield replace(each, group="families")

    for model, effort in ((SMALL_Q8, Effort(15)), (LARGE, Effort(5))):
        for call, work, tokens in (("forward", "forward", 512), ("generate", "study", 32)):
            side, plain = ours(model, work, tokens=tokens, capture=True), ours(model, work, "no capture", tokens=tokens)
            yield row("studies", f"`{call}` of {tokens} with every layer's output", side, plain, effort=effort)
    side = ours(SMALL_Q8, "study", tokens=32, capture=True)
    yield row("studies", "Generating with every layer's output", side, transformers("study", tokens=32))
    sweep = {"tokens": 32, "strengths": 64}
    for how, mapped in (("by `vmap`", True), ("one for each row", False)):
        side, peer = ours(SMALL_Q8, "sweep", **sweep, mapped=mapped), transformers("sweep", trial, **sweep)
        yield row("studies", f"64 steering strengths, {how}", side, peer, effort=Effort(2))
    text = {"context": 512, "chunks": 8}
    for model in (SMALL_Q8, SMALL):
        side, peer = ours(model, "perplexity", **text), llamacpp(model, "perplexity", **text)
        yield row("studies", "`perplexity` of 8 chunks of 512", side, peer, effort=ONCE)
        peer = llamacpp(model, "perplexity", **text, with_start_up=True)
        yield row("studies", "As a whole command", replace(side, engine=COMMAND), peer, effort=ONCE)
    narrow = shape("smollm2-135m", "Q8_0", layers=2)  # Whatever grows with the tokens is then much of the peak.
    long, short = ours(narrow, "compare", tokens=100_000), ours(narrow, "compare", "10,000 tokens", tokens=10_000)
    yield row("studies", "Peak memory of `compare` on 100,000 tokens", long, short, effort=ONCE, measure=Measure.PEAK)

    for batch, tokens in ((4, 128), (2, 512)):
        title, size = f"LoRA step on {batch} rows of {tokens}", {"batch": batch, "tokens": tokens}
        peft = replace(in_float32(transformers("lora", **size)), name="PEFT")
        yield from (row("training", title, ours(model, "lora", **size), peft) for model in (SMALL_Q8, SMALL))
        side = ours(SMALL_Q8, "lora", **size)
        yield row("training", f"Peak memory of a {title}", side, peft, effort=Effort(1, 3), measure=Measure.PEAK)


def streaming() -> Iterator[Row]:
    model = shape("llama-2-7b")
    for title, work, arguments, effort, measure in (
        ("Prefill of 512", "prefill", {"tokens": 512}, USUAL, Measure.RATE),
        ("Decode", "decode", {"tokens": 16}, Effort(5), Measure.RATE),
        ("Prefill of 512 from the disk", "prefill_from_disk", {"tokens": 512}, Effort(2), Measure.RATE),
        ("One token from the disk", "prefill_from_disk", {"tokens": 1}, Effort(5), Measure.RATE),
        (
            "Peak memory for 128 tokens after 512",
            "answer",
            {"prompt": 512, "tokens": 128},
            ONCE,
            Measure.PEAK,
        ),
    ):
        side, resident = ours(model, work, **arguments, memory_budget=1.5e9), ours(model, work, "resident", **arguments)
        yield Row("streaming", f"{title}, within 1.5 GB", side, [resident], NO_TARGET, effort, measure)


def all_rows(seed: int) -> list[Row]:
    return [
        *targets(),
        *(replace(row, table=Table.TYPES) for row in types()),
        *(replace(row, table=Table.UNSEEN, group="unseen") for row in unseen(seed)),
        *(replace(row, table=Table.OTHER) for row in (*others(), *streaming())),
    ]
