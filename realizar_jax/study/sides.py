"""What can stand on a side of a comparison, behind one way of reading a chunk."""

import functools
import importlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.formats.saved_logits import SavedLogits, holds_saved_logits, read_saved_logits
from realizar_jax.loading.api import load
from realizar_jax.loading.opening import has_tokenizer, open_tokenizer
from realizar_jax.loading.source import expand, resolve
from realizar_jax.model import edits
from realizar_jax.model.cache import Cache, init_cache
from realizar_jax.model.forward import forward
from realizar_jax.model.model import Model
from realizar_jax.model.sites import all_sites
from realizar_jax.ops.options import Precision
from realizar_jax.placement.devices import moved
from realizar_jax.study.corpus import Corpus
from realizar_jax.study.setups import Setup, prepared, setup_of
from realizar_jax.text.tokenizer import Tokenizer

type Arrays = Mapping[str, Any]
type Reader = Callable[[range, tuple[str, ...], Arrays], Arrays]
"""Takes a chunk's next positions, the sites wanted, and what any layers read in place of their own input.

Each array is `[tokens, ...]`.
"""


@dataclass(frozen=True, eq=False)
class ModelSide:
    model: Model
    name: str | None = None
    source: Any = None
    cache_dtype: DTypeLike | None = None

    @property
    def vocab_size(self) -> int:
        return self.model.config.vocab_size

    @property
    def shape(self) -> tuple[int, ...]:
        config = self.model.config
        return config.layers, config.width, config.heads

    @property
    def sites(self) -> list[str]:
        return list(all_sites(self.model.config))

    @property
    def setup(self) -> Setup:
        return setup_of(self.model, self.cache_dtype, self.name)

    def reader(self, corpus: Corpus, chunk: int, decode: bool) -> Reader:
        model, row = self.model, corpus.rows[chunk].astype(np.int32)
        cache = init_cache(model, 1, corpus.context, dtype=self.cache_dtype)

        def read(span: range, sites: tuple[str, ...], inputs: Arrays) -> Arrays:
            nonlocal cache
            way = _in_steps if decode and span.stop > corpus.scored.start else _at_once
            here = {site: moved(array, model.device) for site, array in inputs.items()}
            found, cache = way(model, row[span], cache, here, sites)
            return found

        return read


@dataclass(frozen=True, eq=False)
class TransformersSide:
    """It reads a chunk in one piece."""

    model: Any
    source: Any = None

    @property
    def vocab_size(self) -> int:
        return self.model.config.get_text_config().vocab_size

    @property
    def shape(self) -> tuple[int, ...]:
        config = self.model.config.get_text_config()
        return config.num_hidden_layers, config.hidden_size, config.num_attention_heads

    @property
    def sites(self) -> list[str]:
        from realizar_jax.study import from_transformers  # It imports torch.

        return from_transformers.site_names(self.model)

    @property
    def setup(self) -> Setup:
        model = self.model
        dtype = str(model.dtype).removeprefix("torch.")
        return Setup(f"transformers' {type(model).__name__}", dtype, None, str(model.device), {})

    def reader(self, corpus: Corpus, chunk: int, decode: bool) -> Reader:
        from realizar_jax.study import from_transformers

        def read(_: range, sites: tuple[str, ...], inputs: Arrays) -> Arrays:
            fed = {name: np.asarray(value)[None] for name, value in inputs.items()}
            steps = max(1, corpus.scored.start) if decode else None
            found = from_transformers.run(self.model, corpus.rows[chunk, None], sites, inputs=fed, stepwise_from=steps)
            return {name: value[0] for name, value in found.items()}

        return read


@dataclass(frozen=True, eq=False)
class SavedSide:
    saved: SavedLogits
    sites: list[str] = field(default_factory=lambda: ["logits"])
    shape: tuple[int, ...] = ()
    source: Any = None

    @property
    def vocab_size(self) -> int:
        return self.saved.vocab_size

    @property
    def setup(self) -> Setup:
        return Setup(f"{self.saved.path.name} (logits saved in 16 bits)", "llama.cpp's", None, None, {})

    def reader(self, corpus: Corpus, chunk: int, decode: bool) -> Reader:
        return lambda span, sites, _: {name: self.saved.logprobs(chunk, span) for name in sites}


Side = ModelSide | TransformersSide | SavedSide


def as_side(given: Any, precision: Precision | None = None, cache_dtype: DTypeLike | None = None) -> Side:
    """`precision` and `cache_dtype` apply to our own models."""
    if isinstance(given, Side):
        side = given
    elif isinstance(given, Model):
        side = ModelSide(given)
    elif isinstance(given, str | os.PathLike):
        side = open_side(given)
    elif hasattr(given, "get_output_embeddings"):
        side = TransformersSide(given)
    else:
        raise InputError(
            "a side is a Model, a source that `load` takes, a transformers model or the path of llama.cpp's saved "
            f"logits, not {type(given).__name__}"
        )
    if isinstance(side, ModelSide):
        return replace(side, model=side.model.with_options(precision=precision), cache_dtype=cache_dtype)
    if cache_dtype is not None:
        raise InputError(f"cache_dtype is for our own models, and not for {side.setup.model}")
    return side


def open_side(source: str | os.PathLike[str], **options: Any) -> ModelSide | SavedSide:
    """Saved logits, or a model that is loaded with these options."""
    if os.path.isfile(path := expand(os.fspath(source))) and holds_saved_logits(path):  # noqa: PTH113  (never raises)
        return SavedSide(read_saved_logits(path))
    return ModelSide(load(source, **options), Path(source).name, source)


def open_transformers(source: str) -> TransformersSide:
    """A folder or a hub id in float32. No code of the checkpoint's runs, and no pickle is read."""
    if (found := resolve(source)).format != "safetensors":
        raise InputError(f"transformers needs a folder or a hub id with SafeTensors weights, and {source} is neither")
    folder = found.contents().paths[0].parent
    found.fetch_present(["config.json"])
    try:
        model, loading = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(
            folder, dtype="float32", trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except ImportError as error:
        raise UnsupportedError(f"this needs transformers: pip install torch transformers ({error})") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise FileError(f"transformers cannot load {source}: {error}") from error
    if missing := sorted(loading["missing_keys"]):  # It would make them up.
        raise FileError(f"{source} lacks {missing[0]}, which transformers needs")
    return TransformersSide(model, source)


def own_tokenizer(sides: list[Side]) -> Tokenizer | None:
    """That of the first side that came from a source with one."""
    sources = (resolve(side.source) for side in sides if side.source is not None)
    return next((open_tokenizer(source) for source in sources if has_tokenizer(source)), None)


def ready_for(side: Side, corpus: Corpus) -> Side:
    return replace(side, model=prepared(side.model, corpus)) if isinstance(side, ModelSide) else side


def _pass(
    model: Model, tokens: jax.Array, cache: Cache, inputs: Arrays, sites: tuple[str, ...]
) -> tuple[Arrays, Cache]:
    if inputs:  # Ahead of the model's own edits, or it would hide those of a layer's input.
        feed = edits.replace(tuple(inputs), {name: value[None] for name, value in inputs.items()})
        model = replace(model, edits=(feed, *model.edits))
    inner = [name for name in sites if name != "logits"]
    output = forward(model, tokens[None], cache, logits="all" if "logits" in sites else "none", capture=inner)
    found = {**output.captured, "logits": output.logits}
    return {name: found[name][0] for name in sites}, output.cache


_compiled = functools.partial(jax.jit, static_argnames="sites", donate_argnames="cache")
_at_once = _compiled(_pass)


@_compiled
def _in_steps(
    model: Model, tokens: jax.Array, cache: Cache, inputs: Arrays, sites: tuple[str, ...]
) -> tuple[Arrays, Cache]:
    def step(cache: Cache, one: tuple[jax.Array, Arrays]) -> tuple[Cache, Arrays]:
        found, cache = _pass(model, one[0], cache, one[1], sites)
        return cache, {name: value[0] for name, value in found.items()}

    cache, found = jax.lax.scan(step, cache, jax.tree.map(lambda array: jnp.expand_dims(array, 1), (tokens, inputs)))
    return found, cache
