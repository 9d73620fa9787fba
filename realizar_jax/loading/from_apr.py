"""A checkpoint from an APR v2 file. It keeps the conventions of the GGUF or SafeTensors file that it was made from."""

from collections.abc import Mapping
from typing import Any

from realizar_jax.errors import FileError, InputError, UnsupportedError
from realizar_jax.formats.tensor import Contents, Tensor
from realizar_jax.loading import families
from realizar_jax.loading.checkpoint import Checkpoint, match_tensors, name_in
from realizar_jax.loading.families.family import Family, Settings
from realizar_jax.loading.fields import Fields
from realizar_jax.loading.from_gguf import read_divisors
from realizar_jax.loading.gguf_settings import DIVISOR_TENSORS, divisor_scaling, read_switches
from realizar_jax.loading.layout import Layout
from realizar_jax.loading.own_settings import OWN_KEY, read_own
from realizar_jax.loading.settings import MAX_LAYERS, Overrides, checked_overrides, family_of, read_config
from realizar_jax.text.apr import apr_end_tokens

# By the field of `Config`. The first spelling is the one that is written.
APR_KEYS = {
    "width": ("hidden_size", "hidden_dim", "d_model", "n_embd"),
    "layers": ("num_layers", "num_hidden_layers", "n_layers", "n_layer"),
    "heads": ("num_heads", "num_attention_heads", "n_heads", "n_head"),
    "kv_heads": ("num_kv_heads", "num_key_value_heads", "n_kv_heads"),
    "ffn_width": ("intermediate_size", "intermediate_dim", "ffn_dim", "n_inner"),
    "vocab_size": ("vocab_size", "n_vocab"),
    "context_length": ("max_position_embeddings", "context_length", "max_seq_len", "n_ctx"),
    "norm_epsilon": ("rms_norm_eps", "layer_norm_eps", "norm_eps"),
    "head_size": ("head_dim",),
    "experts": ("num_experts",),
    "active_experts": ("num_experts_per_tok",),
    "expert_width": ("moe_intermediate_size",),
}
_SOURCE_FORMAT = "original_format"
_SCALED_CONTEXT = 131_072


def apr_checkpoint(contents: Contents, overrides: Overrides) -> Checkpoint:
    origin, changes = str(contents.paths[0]), dict(checked_overrides(overrides))
    tensors = dict(contents.tensors)
    if OWN_KEY in contents.metadata:
        own = read_own(contents.metadata[OWN_KEY], origin)
        settings, notes = own["settings"], own["notes"]
        layout = family_of(settings, origin, changes).gguf
        if settings.get("tie_word_embeddings"):
            _drop_copied_head(tensors, layout)
    else:
        fields, notes = Fields(contents.metadata, origin), {}
        from_gguf = _came_from_gguf(fields, tensors, changes.pop(_SOURCE_FORMAT, None))
        family = _family(fields, tensors, changes)
        layout = family.gguf if from_gguf else family.safetensors
        tensors = _renamed(tensors, family.safetensors if from_gguf else family.gguf, layout, origin)
        _drop_copied_head(tensors, layout)
        settings = _settings(fields, family, layout, tensors)
        _refuse_lost(origin, family, settings, changes)
    config = read_config(settings, origin, changes)
    used = {name: tensor for name, tensor in tensors.items() if name not in DIVISOR_TENSORS}
    return Checkpoint(config, contents, used, match_tensors(contents.paths[0], config, layout, used), (), notes)


def _came_from_gguf(fields: Fields, tensors: Mapping[str, Tensor], told: Any) -> bool:
    """This settles the order of Q and K rows. The file's own `rope_type` is often untrue."""
    if told not in (None, "gguf", "safetensors"):
        raise InputError(f"the override {_SOURCE_FORMAT} must be 'gguf' or 'safetensors', not {told!r}")
    says_so = str(fields.get(_SOURCE_FORMAT)).lower() == "gguf" or fields.get("model_type") == "transformer_lm_q4k"
    return told == "gguf" if told else says_so or any(name.startswith("blk.") for name in tensors)


def _family(fields: Fields, tensors: Mapping[str, Tensor], overrides: Mapping[str, Any]) -> Family:
    if fields.get("architecture") is None and "model_type" not in overrides:
        label = f" (its model_type is {fields.get('model_type')!r})" if fields.get("model_type") else ""
        raise UnsupportedError(f"{fields.origin} holds no transformer: its metadata names no architecture{label}")
    known = {family.architecture: family for family in reversed(families.registered())}
    known |= {name: family for family in families.registered() for name in (family.model_type, family.wrapper) if name}
    if "model_type" in overrides:
        family = family_of({}, fields.origin, overrides)
    else:
        spelt = {key: str(fields.get(key)).lower() for key in ("hf_model_type", "architecture")}
        family = known.get(spelt["hf_model_type"]) or Fields(spelt, fields.origin).choice("architecture", known)
    # The Rust tools leave these in either orientation, and nothing in the file says which.
    if family.model_type == "gpt2":
        raise UnsupportedError(
            f"{fields.origin}: GPT-2 from the Rust tools is not supported; convert its source instead"
        )
    if fields.get("format") == "entrenar-checkpoint":
        raise fields.unsupported("format")
    if stacked := [name for name, tensor in tensors.items() if len(tensor.shape) > 2]:
        raise UnsupportedError(
            f"{fields.origin}: {stacked[0]!r} has over two axes, whose order the Rust tools leave open"
        )
    return family


def _renamed(tensors: dict[str, Tensor], other: Layout, own: Layout, origin: str) -> dict[str, Tensor]:
    """A file may use the names of either format, and both at once."""
    own_names = {stored.weights: stored.name for stored in reversed(own) if "{expert}" not in stored.name}
    patterns = {stored.name: own_names[stored.weights] for stored in reversed(other) if stored.weights in own_names}
    layers = range(min(len(tensors), MAX_LAYERS))
    names = {old.format(layer=i, expert=0): new.format(layer=i) for old, new in patterns.items() for i in layers}
    found: dict[str, str] = {}
    for name in tensors:
        if (first := found.setdefault(names.get(name, name), name)) != name:
            raise FileError(f"{origin} holds one weight twice, as {first!r} and {name!r}")
    return {new: tensors[old] for new, old in found.items()}


def _drop_copied_head(tensors: dict[str, Tensor], layout: Layout) -> None:
    embedding, head = name_in(layout, "embedding"), name_in(layout, "head")
    if head in tensors and embedding in tensors and tensors[embedding].same_as(tensors[head]):
        del tensors[head]


def _settings(fields: Fields, family: Family, layout: Layout, tensors: Mapping[str, Tensor]) -> Settings:
    embedding = tensors.get(name_in(layout, "embedding"))
    if embedding is None or len(embedding.shape) != 2:
        raise UnsupportedError(f"{fields.origin} holds no transformer: it has no matrix of token embeddings")
    values: dict[str, Any] = {"vocab_size": embedding.shape[0]}
    for name, spellings in APR_KEYS.items():
        read = fields.number if name == "norm_epsilon" else fields.size
        if len(given := {read(key) for key in spellings if fields.get(key)}) > 1:
            raise FileError(f"{fields.origin}: the keys {', '.join(spellings)} name one setting, and disagree")
        if given:
            values[name] = given.pop()
        elif name in ("width", "layers", "heads"):
            raise fields.malformed(spellings[0], "a size")
    values = {"kv_heads": values["heads"], "expert_width": values.get("ffn_width"), **values}
    for stored in layout:
        queries = tensors.get(stored.name.format(layer=0, expert=0))
        if queries and queries.shape and stored.weights == ("attention.q",):
            values.setdefault("head_size", queries.shape[0] // values["heads"])
    values = {"head_size": values["width"] // values["heads"], **values, **read_switches(layout, tensors)}

    settings = {key: values[name] for name, key in family.keys.items() if name in values}
    settings = {"model_type": family.model_type, "sliding_window": None, **family.gguf_assumes(settings), **settings}
    settings["rope_theta"] = fields.number("rope_theta", 1e6 if family.model_type.startswith("qwen") else 10_000.0)
    if divisors := read_divisors(fields.origin, tensors):
        settings["rope_scaling"] = divisor_scaling(fields.origin, divisors)
    return settings | {"eos_token_id": apr_end_tokens(fields.values)}


def _refuse_lost(origin: str, family: Family, settings: Settings, overrides: Mapping[str, Any]) -> None:
    """The Rust tools store no window, rotary share or scaling. Where a model surely had one, no guess will do."""
    stretched = settings.get("max_position_embeddings", 0) >= _SCALED_CONTEXT and "rope_scaling" not in settings
    lost = {
        "sliding_window": family.model_type == "gemma3_text",
        "partial_rotary_factor": family.model_type == "phi",
        "rope_scaling": family.model_type in ("llama", "phi3", "gemma3_text") and stretched,
    }
    if needed := [key for key, is_lost in lost.items() if is_lost and key not in overrides]:
        raise FileError(
            f"{origin} does not store {' or '.join(needed)}, which this {family.model_type} model needs: "
            "pass the value from its config.json in overrides (None if it has none)"
        )
