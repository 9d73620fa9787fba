"""Which device along a mesh's `model` axis has which heads, hidden units, experts and words.

It follows from the config alone, so that weights of any type, caches and sites agree.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple, Self

from realizar_jax.model.config import Config
from realizar_jax.weights.split import Split
from realizar_jax.weights.split_array import INPUTS, OUTPUTS

_BLOCKS = (256, 32)
_MOST_PADDING = 1.2


class Heads(NamedTuple):
    """Those that a cache holds, and among how many devices."""

    parts: int
    kv_heads: int
    delta_key_heads: int
    delta_value_heads: int
    delta_key_size: int
    delta_value_size: int

    @classmethod
    def of(cls, config: Config, parts: int) -> Self:
        return cls(parts, *(getattr(config, name) for name in cls._fields[1:]))

    @property
    def keys(self) -> Split:
        return _grouped(self.kv_heads, self.kv_heads, self.parts)[1]

    @property
    def states(self) -> Split:
        return _grouped(self.delta_value_heads, self.delta_key_heads, self.parts)[0]

    @property
    def channels(self) -> Split:
        values, keys = _grouped(self.delta_value_heads, self.delta_key_heads, self.parts)
        keys = keys.times(self.delta_key_size)
        return keys.then(keys).then(values.times(self.delta_value_size))


@functools.lru_cache(maxsize=64)
def _grouped(heads: int, keys: int, parts: int) -> tuple[Split, Split]:
    """Of heads and of the keys that they share. With too few keys, several devices hold each and divide its heads."""
    group = heads // keys
    if keys >= parts:
        return Split.evenly(keys, parts).times(group), Split.evenly(keys, parts)
    copies = parts // keys
    room = -(-group // copies)
    owned = [range(heads)[part // copies * group :][:group][part % copies * room :][:room] for part in range(parts)]
    shared = tuple((range(keys)[part // copies :][:1],) for part in range(parts))
    return Split(heads, tuple((own,) for own in owned), (room,)), Split(keys, shared, (1,))


def _in_blocks(width: int, parts: int) -> Split:
    """In the largest blocks that waste little. Where a weight's own are larger, neighbours share one."""
    splits = (Split.evenly(width, parts, block) for block in _BLOCKS if width % block == 0)
    return next((each for each in splits if each.items.size <= _MOST_PADDING * width), Split.evenly(width, parts))


@functools.lru_cache(maxsize=16)
def site_splits(config: Config, parts: int) -> Mapping[str, Mapping[str, Split]]:
    """For each kind of half, the sites whose first axis after the tokens is split."""
    queries, keys = _grouped(config.heads, config.kv_heads, parts)
    attention = dict.fromkeys(("q", "q_norm", "q_rope", "weights", "heads"), queries)
    attention |= dict.fromkeys(("k", "k_norm", "k_rope", "v"), keys)
    heads, hidden = Heads.of(config, parts), _in_blocks(config.ffn_width, parts)
    return {
        "attention": {f"attention.{name}": split for name, split in attention.items()},
        "delta": {"attention.qkv": heads.channels, "attention.heads": heads.states} if config.delta_key_heads else {},
        "mlp": dict.fromkeys(("mlp.gate", "mlp.up", "mlp.hidden"), hidden),
        "experts": {"mlp.shared_hidden": _in_blocks(config.shared_expert_width, parts)},
    }


@functools.lru_cache(maxsize=16)
def weight_splits(config: Config, parts: int) -> Mapping[str, tuple[int, Split]]:
    """The axis and split of the weights, by their names within a layer. Every device has the whole of the others."""
    if parts == 1:
        return {}
    sites, found = site_splits(config, parts), {}

    def pair(owner: str, split: Split, *inward: str, outward: str | None = None) -> None:
        found.update({f"{owner}{name}{bias}": (OUTPUTS, split) for name in inward for bias in ("", "_bias")})
        found.update({f"{owner}{outward}": (INPUTS, split)} if outward else {})

    pair("", Split.evenly(config.vocab_size, parts), "embedding", "head")
    pair("attention.", sites["attention"]["attention.q"].times(config.head_size), "q", "gate", outward="out")
    pair("attention.", sites["attention"]["attention.k"].times(config.head_size), "k", "v")
    pair("mlp.", sites["mlp"]["mlp.hidden"], "gate", "up", outward="down")
    pair("experts.", Split.evenly(config.experts, parts), "gate", "up", "down")
    pair("experts.shared_", sites["experts"]["mlp.shared_hidden"], "gate", "up", outward="down")
    if delta := sites["delta"]:
        pair("delta.", delta["attention.qkv"], "qkv", "conv")
        pair("delta.", delta["attention.heads"], "alpha", "beta", "decay", "dt_bias")
        pair("delta.", delta["attention.heads"].times(config.delta_value_size), "gate", outward="out")
    return found
