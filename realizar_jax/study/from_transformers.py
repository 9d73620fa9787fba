"""A transformers model's activations, under the names and in the shapes of our sites."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from realizar_jax.errors import InputError
from realizar_jax.study.transformers_taps import Tap, find_taps

type Keep = Callable[[torch.Tensor], None]
_ONE_AT_A_TIME = threading.Lock()  # Hooks and the attention interface are shared with every other caller.


def site_names(hf_model: Any) -> list[str]:
    """The sites that `run` can read, in order of computation. A model of an unknown family has only `logits`."""
    return [*find_taps(hf_model), "logits"]


def run(
    hf_model: Any,
    tokens: np.ndarray,
    sites: Collection[str],
    *,
    inputs: Mapping[str, np.ndarray] | None = None,
    stepwise_from: int | None = None,
) -> dict[str, np.ndarray]:
    """The named sites for `tokens` `[batch, tokens]`, in evaluation mode. The model is left as it was.

    `inputs` replaces what layers read (`layers.N.input`) and what the head reads (the last layer's `output`).
    `embedding` and every `output` are still read as they were computed. With `stepwise_from`, that many tokens are read
    at once and the rest one at a time through the cache. Attention weights and the experts' hidden values exist
    only in transformers' eager implementations, so asking for one selects that.
    """
    taps, inputs, tokens = find_taps(hf_model), inputs or {}, np.asarray(tokens)
    _check(hf_model, tokens, sites, inputs, taps)
    wanted = {name: tap for name, tap in taps.items() if name in sites}
    found: dict[str, np.ndarray] = {}
    batch, count = tokens.shape
    steps = [0, count] if stepwise_from is None else sorted({0, *range(stepwise_from, count), count})
    span = slice(0, 0)

    def keep(name: str, tap: Tap, value: torch.Tensor) -> None:
        length = span.stop - span.start
        # Keys include those in the cache, which come first.
        value = value.transpose(1, 2)[:, -length:] if tap.heads_first else value
        value = value if tap.columns is None else value[..., tap.columns]
        value = value.to("cpu", torch.float32 if value.is_floating_point() else torch.int32)
        values = value.reshape(batch, length, *tap.shape).numpy()
        if tap.side == "weights":  # A cache with a window has dropped the first keys.
            values = np.pad(values, [(0, 0)] * 3 + [(span.stop - values.shape[-1], count - span.stop)])
        if name not in found:
            found[name] = np.empty((batch, count, *values.shape[2:]), values.dtype)
        found[name][:, span] = values

    def feed(values: np.ndarray, _: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return torch.tensor(np.asarray(values)[:, span]).to(arguments[0]), *arguments[1:]

    with _ONE_AT_A_TIME, torch.no_grad(), ExitStack() as undo:
        undo.enter_context(_evaluating(hf_model))
        for name, values in inputs.items():
            reader = taps["final_norm" if name.endswith("output") else name].module
            undo.enter_context(reader.register_forward_pre_hook(partial(feed, values)))
        _listen(hf_model, {name: (tap, partial(keep, name, tap)) for name, tap in wanted.items()}, undo)

        ids = torch.tensor(tokens.astype(np.int64), device=hf_model.device)
        options = {"use_cache": len(steps) > 2} | ({"logits_to_keep": 1} if taps and "logits" not in sites else {})
        for start, stop in pairwise(steps):
            span = slice(start, stop)
            output = hf_model(input_ids=ids[:, span], return_dict=True, **options)
            if "logits" in sites:
                keep("logits", Tap(hf_model, "output"), output.logits)
            if options["use_cache"]:
                options["cache"] = output.cache
    return {name: found[name] for name in (*wanted, "logits") if name in sites}


def _check(
    hf_model: Any, tokens: np.ndarray, sites: Collection[str], inputs: Mapping[str, Any], taps: Mapping[str, Tap]
) -> None:
    label = type(hf_model).__name__
    if hf_model.get_output_embeddings() is None:
        raise InputError(f"{label} has no output head: load it with AutoModelForCausalLM")
    if getattr(getattr(hf_model, "active_peft_config", None), "is_prompt_learning", False):
        raise InputError(f"{label} puts virtual tokens before the text, so its positions are not those of the tokens")
    vocabulary = hf_model.config.get_text_config().vocab_size
    if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        raise InputError(f"tokens must be integers [batch, tokens], not {tokens.dtype} {list(tokens.shape)}")
    if tokens.min() < 0 or tokens.max() >= vocabulary:
        raise InputError(f"{label} takes ids from 0 to {vocabulary - 1}, not {tokens.min()} to {tokens.max()}")
    if unknown := [name for name in sites if name not in taps and name != "logits"]:
        raise InputError(f"{label} does not show the site {unknown[0]!r}")
    outputs = [name for name in taps if name.endswith(".output")]
    replaceable = [name for name in taps if name.endswith(".input")] + outputs[-1:]
    for name, values in inputs.items():
        if name not in replaceable:
            raise InputError(f"only a layer's input and the last layer's output can be replaced, not {name!r}")
        if np.shape(values) != (shape := (*tokens.shape, hf_model.config.get_text_config().hidden_size)):
            raise InputError(f"{name} must have the shape {list(shape)}, not {list(np.shape(values))}")


@contextmanager
def _evaluating(hf_model: Any) -> Iterator[None]:
    modes = {module: module.training for module in hf_model.modules()}
    try:
        hf_model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _listen(hf_model: Any, listeners: Mapping[str, tuple[Tap, Keep]], undo: ExitStack) -> None:
    config, sides = hf_model.config.get_text_config(), {tap.side for tap, _ in listeners.values()}
    for side, setting in (("weights", "_attn_implementation"), ("expert_hidden", "_experts_implementation")):
        if side in sides:
            undo.callback(setattr, config, setting, getattr(config, setting))
            setattr(config, setting, "eager")
    if rotated := [(tap, keep) for tap, keep in listeners.values() if tap.side == "rotated"]:
        observed = partial(_attention_function, ALL_ATTENTION_FUNCTIONS.get_interface, rotated)
        undo.enter_context(mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", observed))
    for name, (tap, keep) in listeners.items():
        if tap.side == "input":
            # The embedding is read before anything replaces the first layer's input.
            hook = partial(_on_input, tap.item, keep)
            undo.enter_context(tap.module.register_forward_pre_hook(hook, prepend=name == "embedding"))
        elif tap.side == "expert_hidden":
            _listen_to_experts(tap.module, keep, undo)
        elif tap.side != "rotated":
            undo.enter_context(tap.module.register_forward_hook(partial(_on_output, tap.item, keep)))


def _on_input(item: int, keep: Keep, _: Any, arguments: tuple[Any, ...]) -> None:
    keep(arguments[item])


def _on_output(item: int, keep: Keep, _: Any, __: Any, output: Any) -> None:
    keep(output[item] if isinstance(output, tuple) else output)


def _attention_function(choose: Callable[..., Any], listeners: list[tuple[Tap, Keep]], *choice: Any) -> Any:
    """The function that the model would have called, which first shows its queries and keys."""
    attend = choose(*choice)

    def observed(module: Any, *arguments: Any, **options: Any) -> Any:
        for tap, keep in listeners:
            if tap.module is module:
                keep(arguments[tap.item])
        return attend(module, *arguments, **options)

    return observed


def _listen_to_experts(experts: Any, keep: Keep, undo: ExitStack) -> None:
    """The eager experts run one after another, each on its tokens in order of rank, then of position."""
    pieces: list[torch.Tensor] = []

    def on_activation(_: Any, arguments: tuple[Any, ...], activated: torch.Tensor) -> None:
        # No module sees the up product, but the gate is a view of the tensor that holds both.
        pieces.append(activated * arguments[0]._base.chunk(2, -1)[1])

    def on_experts(_: Any, arguments: tuple[Any, ...], __: Any) -> None:
        by_rank = arguments[1].T
        hidden = torch.cat(pieces)[by_rank.flatten().argsort(stable=True).argsort()]
        keep(hidden.unflatten(0, by_rank.shape).transpose(0, 1))
        pieces.clear()

    undo.enter_context(experts.act_fn.register_forward_hook(on_activation))
    undo.enter_context(experts.register_forward_hook(on_experts))
