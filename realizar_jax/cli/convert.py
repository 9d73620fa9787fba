"""`convert`: a model in another format, or with other weights."""

from typing import Annotated

import typer

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.info import summary
from realizar_jax.cli.output import note, write_fields
from realizar_jax.display import size
from realizar_jax.loading.opening import has_tokenizer
from realizar_jax.loading.recipes import Recipe
from realizar_jax.loading.source import resolve


def convert(
    source: options.Source,
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="A .gguf file, an .apr file, or a folder for SafeTensors.")
    ],
    weights: Annotated[
        str | None, typer.Option(help="A recipe such as Q4_K_M, or a type. By default, weights keep their types.")
    ] = None,
    rule: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB=TYPE", help="A type for some weights. May be repeated; the first match wins."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Take the tokenizer from this source, or `none`.")
    ] = None,
    override: options.Override = None,
) -> None:
    """Write a model and its tokenizer as GGUF, APR or SafeTensors, a tensor at a time."""
    rules: dict[str, str] = {}
    for glob, kind in options.pairs("--rule", rule):
        rules.setdefault(glob, kind)
    recipe: Recipe = [rules] if weights is None else [rules, weights]
    chosen = True if tokenizer is None else tokenizer != "none" and tokenizer
    overrides = options.parse_overrides(override)
    written = rj.convert(source, destination, weights=recipe, tokenizer=chosen, overrides=overrides)
    if not has_tokenizer(resolve(written)):
        note("It has no tokenizer. --tokenizer adds one.")
    description = rj.describe(written)
    write_fields(summary(description) | {"on disk": size(sum(path.stat().st_size for path in description.files))})
