"""realizar-jax, through its public calls and with their defaults."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import realizar_jax as rj
from benchmarks import engines, machine, prompts
from benchmarks.engines import STUDY_PROMPT, Call, Meter, on_the_clock, random_ids

_OUTPUTS, _OPENING = "layers.*.output", "Once"

_load = functools.cache(functools.partial(rj.load, device="cpu"))
_load_tokenizer = functools.cache(rj.load_tokenizer)


def _ids(model: rj.Model, rows: int, length: int) -> list[list[int]]:
    return random_ids(model.config.vocab_size, rows, length)


def _generate(model: rj.Model, ids: Any, tokens: Any, eos: Any = (), **options: Any) -> int:
    out = jax.block_until_ready(rj.generate(model, ids, max_new_tokens=tokens, eos=eos, **options))
    return int(np.sum(jax.device_get(out.lengths)))


def _cache_of(model: rj.Model, ids: list[int], room: int) -> rj.Cache:
    return rj.prefill(model, [ids], rj.init_cache(model, 1, room))[1]


def prefill(call: Call, tokens: int, **loading: Any) -> Meter:
    model = _load(call.path, **loading)
    ids = _ids(model, 1, tokens)
    return on_the_clock(lambda: _generate(model, ids, 1), tokens)


def prefill_from_disk(call: Call, tokens: int, **loading: Any) -> Meter:
    meter = prefill(call, tokens, **loading)
    return lambda: machine.drop_streamed_pages() or meter()


def decode(
    call: Call, tokens: int, sequences: int = 1, depth: int = 0, precision: str | None = None, **loading: Any
) -> Meter:
    """From prompts of one token, so each new token is one pass. The copy that `generate` makes of a cache counts."""
    model = _load(call.path, **loading).with_options(precision=precision)
    cache = _cache_of(model, _ids(model, 1, depth)[0], depth + tokens + 1) if depth else None
    return on_the_clock(functools.partial(_generate, model, _ids(model, sequences, 1), tokens, cache=cache))


def answer(call: Call, prompt: int, tokens: int, **loading: Any) -> Meter:
    model = _load(call.path, **loading)
    return on_the_clock(functools.partial(_generate, model, _ids(model, 1, prompt), tokens))


def continuation(call: Call, texts: list[prompts.Prompt], tokens: int, draft: str | None = None) -> Meter:
    """The prompts are read beforehand, so only decoding counts. An end token ends each."""
    model, tokenizer, starts = _load(call.path), _load_tokenizer(call.path), []
    for text in texts:
        ids = tokenizer.encode(text) if isinstance(text, str) else tokenizer.encode_chat(text)
        starts.append(([ids[-1:]], _cache_of(model, ids[:-1], 512)))
    return on_the_clock(
        lambda: sum(_generate(model, last, tokens, eos=None, cache=cache, draft=draft) for last, cache in starts)
    )


def generate(call: Call, tokens: int, sampler: dict[str, float] | None = None) -> Meter:
    options = {"sampler": rj.Sampler(**sampler), "key": jax.random.key(0)} if sampler else {}
    ids = [_load_tokenizer(call.path).encode(_OPENING)]
    return on_the_clock(functools.partial(_generate, _load(call.path), ids, tokens, **options))


def stream(call: Call, tokens: int) -> Meter:
    model, tokenizer = _load(call.path), _load_tokenizer(call.path)

    def run() -> int:
        pieces = rj.stream(model, tokenizer, _OPENING, max_new_tokens=tokens, eos=())
        for _ in pieces:
            pass
        return len(pieces.result.tokens)

    return on_the_clock(run)


def own_step(call: Call, tokens: int) -> Meter:
    model = _load(call.path)
    first = np.array(_ids(model, 1, 1), np.int32)

    @functools.partial(jax.jit, donate_argnames="cache")
    def step(model: rj.Model, tokens: jax.Array, cache: rj.Cache) -> tuple[jax.Array, rj.Cache]:
        out = rj.forward(model, tokens, cache, logits="last")
        return out.logits.argmax(-1), out.cache

    def run() -> int:
        last, cache = jax.device_put(first, model.device), rj.init_cache(model, 1, tokens)
        chosen = []
        for _ in range(tokens):
            last, cache = step(model, last, cache)
            chosen.append(last)
        return len(jax.device_get(chosen))

    return on_the_clock(run)


def many_prompts(call: Call, count: int, longest: int) -> Meter:
    model = _load(call.path)
    return on_the_clock(functools.partial(_generate, model, *engines.requests(model.config.vocab_size, count, longest)))


def decode_with_room(call: Call, tokens: int, depth: int, room: int) -> Meter:
    """By `.stats`, which counts the copy of the cache as prefill."""
    model = _load(call.path)
    cache = _cache_of(model, _ids(model, 1, depth)[0], room)
    return lambda: rj.generate(model, [[5]], max_new_tokens=tokens, cache=cache, eos=()).stats.decode_rate


def forward(call: Call, tokens: int, capture: bool = False) -> Meter:
    model = _load(call.path)
    ids = np.array(_ids(model, 1, tokens))
    # The logits of every token would make the pass longer, and so flatter the capture.
    options = {"logits": "last", "capture": _OUTPUTS if capture else ()}
    return on_the_clock(lambda: jax.block_until_ready(rj.forward(model, ids, **options)), tokens)


def study(call: Call, tokens: int, capture: bool = False) -> Meter:
    model = _load(call.path)
    ids = _ids(model, 1, STUDY_PROMPT)
    return on_the_clock(functools.partial(_generate, model, ids, tokens, capture=_OUTPUTS if capture else ()))


def sweep(call: Call, tokens: int, strengths: int, mapped: bool = False) -> Meter:
    model = _load(call.path)
    ids, site = np.array(_ids(model, 1, STUDY_PROMPT)), f"layers.{model.config.layers // 2}.output"
    direction, scales = map(np.float32, engines.steering(model.config.width, strengths))

    def steered(model: rj.Model, ids: Any, strength: Any) -> Any:
        edit = rj.edits.add(site, direction, strength=strength)
        out = rj.generate(model, ids, max_new_tokens=tokens, eos=(), edits=edit)
        return out.tokens, out.lengths

    run, ids = (jax.jit(jax.vmap(steered, (None, None, 0))), ids) if mapped else (steered, ids.repeat(strengths, 0))
    return on_the_clock(lambda: int(jax.device_get(run(model, ids, scales))[1].sum()))


def perplexity(call: Call, context: int, chunks: int) -> Meter:
    model, ids = _load(call.path), _load_tokenizer(call.path).encode(prompts.prose(context * chunks))
    return on_the_clock(lambda: rj.perplexity(model, ids, context=context, chunks=chunks), context * chunks)


def compare(call: Call, tokens: int) -> Meter:
    model = _load(call.path)
    ids = np.array(_ids(model, 1, tokens)[0])
    return on_the_clock(lambda: rj.compare(model, rj.quantize(model, "Q4_0"), ids), tokens)


def trainer(path: str, batch: int, tokens: int) -> Callable[[], float]:
    """One step of AdamW on an adapter for every matrix of the layers, which gives its loss."""
    import optax

    model, optimizer = _load(path), optax.adamw(engines.LEARNING_RATE)
    adapter = rj.lora.init(model, jax.random.key(0), rank=engines.RANK, alpha=engines.ALPHA)
    ids, state = np.array(_ids(model, batch, tokens)), jax.device_put(optimizer.init(adapter), model.device)

    def loss(adapter: Any, model: rj.Model, ids: jax.Array) -> jax.Array:
        return -rj.score(rj.lora.attach(model, adapter), ids).mean()

    @jax.jit(donate_argnums=(0, 1))
    def update(adapter: Any, state: Any, model: rj.Model, ids: jax.Array) -> Any:
        value, gradient = jax.value_and_grad(loss)(adapter, model, ids)
        changes, state = optimizer.update(gradient, state, adapter)
        return optax.apply_updates(adapter, changes), state, value

    def step() -> float:
        nonlocal adapter, state
        adapter, state, value = jax.block_until_ready(update(adapter, state, model, ids))
        return float(value)

    return step


def lora(call: Call, batch: int, tokens: int) -> Meter:
    return on_the_clock(trainer(call.path, batch, tokens), batch * tokens)
