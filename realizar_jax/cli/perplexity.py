"""`perplexity`: how well a model predicts a text."""

from typing import Annotated

import typer

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.output import write, write_json


def perplexity(
    source: options.Source,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A text in UTF-8, or - for standard input.")],
    context: Annotated[int, typer.Option(help="The tokens in a chunk, whose second half is scored.")] = 512,
    chunks: options.Chunks = None,
    precision: options.Precision = "fast",
    kernels: options.Kernels = "auto",
    device: options.Device = None,
    mesh: options.Mesh = None,
    memory_budget: options.MemoryBudget = None,
    cache_dtype: options.CacheDtype = None,
    override: options.Override = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure perplexity as llama-perplexity does."""
    text, tokenizer = options.read_corpus(file), rj.load_tokenizer(source)
    overrides = options.parse_overrides(override)
    where = options.parse_placement(device, mesh, memory_budget)
    model = rj.load(source, precision=precision, kernels=kernels, overrides=overrides, **where)
    result = rj.perplexity(model, text, context=context, chunks=chunks, tokenizer=tokenizer, cache_dtype=cache_dtype)
    if as_json:
        write_json({"source": source} | result.to_dict())
    else:
        write(f"{result}\n")
