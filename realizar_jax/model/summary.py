"""How a model shows in a notebook."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from realizar_jax import display
from realizar_jax.model.config import Config
from realizar_jax.ops.options import Options
from realizar_jax.weights.packed import Weight, format_of


def weight_rows(weights: Mapping[str, Weight]) -> list[dict[str, Any]]:
    return [
        {
            "weight": name,
            "type": format_of(weight).name,
            "shape": tuple(weight.shape),
            "parameters": math.prod(weight.shape),
            "bytes": weight.nbytes,
        }
        for name, weight in weights.items()
    ]


def model_html(config: Config, options: Options, weights: Mapping[str, Weight], edits: Iterable[object]) -> str:
    rows, groups = weight_rows(weights), defaultdict(list)
    for row in rows:
        groups[re.sub(r"\.\d+\.", ".*.", row["weight"])].append(row)
    total, heads = _sizes(rows), f"{config.heads} of {config.head_size}, sharing {config.kv_heads}"
    fields = {"layers": config.layers, "width": config.width, "heads": heads, "vocabulary": config.vocab_size}
    shown = fields | total | dataclasses.asdict(options) | {f"edit {n}": edit for n, edit in enumerate(edits, 1)}
    kinds = [
        {"weight": name, "types": _types(group), "shape": list(group[0]["shape"]), **_sizes(group)}
        for name, group in groups.items()
    ]
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return (
        display.fields_table(shown, f"Model: {config.family}")
        + display.folded("Weights", display.table(kinds))
        + display.folded("Config", display.fields_table(settings))
    )


def _sizes(rows: list[dict[str, Any]]) -> dict[str, object]:
    parameters, nbytes = (sum(row[column] for row in rows) for column in ("parameters", "bytes"))
    return {"parameters": parameters, "MB": round(nbytes / 1e6, 2), "bits a parameter": 8 * nbytes / parameters}


def _types(rows: list[dict[str, Any]]) -> str:
    counts = Counter(row["type"] for row in rows)
    return ", ".join(kind if len(counts) == 1 else f"{count} x {kind}" for kind, count in counts.items())
