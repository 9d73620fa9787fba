"""`convert`: a model in another format, or with other weights."""

from typing import Annotated

import typer

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.info import summary
from realizar_jax.cli.output import write_fields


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
    override: options.Override = None,
) -> None:
    """Write a model and its tokenizer as GGUF, APR or SafeTensors, a tensor at a time."""
    rules: dict[str, str] = {}
    for glob, kind in options.pairs("--rule", rule):
        rules.setdefault(glob, kind)
    recipe = [rules] if weights is None else [rules, weights]
    written = rj.convert(source, destination, weights=recipe, overrides=options.parse_overrides(override))
    write_fields(summary(rj.describe(written)))
