"""`plan`: the memory that a model would take."""

from typing import Annotated

import typer

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.output import write, write_json


def plan(
    source: options.SourceOrShape,
    batch: Annotated[int, typer.Option(min=1, help="How many rows run at once.")] = 1,
    context: Annotated[int | None, typer.Option(min=1, help="The tokens in a row. By default, up to 2,048.")] = None,
    weights: options.RandomWeights = None,
    precision: options.Precision = "fast",
    cache_dtype: options.CacheDtype = None,
    device: options.Device = None,
    mesh: options.Mesh = None,
    memory_budget: options.MemoryBudget = None,
    override: options.Override = None,
    as_json: options.AsJson = False,
) -> None:
    """Say how much memory a model needs and what fits, from its headers."""
    found = rj.plan(
        source,
        batch=batch,
        context=context,
        weights=options.random_weights(source, weights, override),
        precision=precision,
        cache_dtype=cache_dtype,
        overrides=options.parse_overrides(override),
        **options.parse_placement(device, mesh, memory_budget),
    )
    if as_json:
        write_json({"source": source} | found.to_dict())
    else:
        write(f"{found}\n")
