"""`trace`: statistics of the activations for one text."""

from typing import Annotated

import typer

import realizar_jax as rj
from realizar_jax.cli import options
from realizar_jax.cli.output import write, write_json


def trace(
    source: options.Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A text, which is read with no chat template.")],
    site: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="The sites to report. May be repeated. By default, all.")
    ] = None,
    precision: options.Precision = "fast",
    kernels: options.Kernels = "auto",
    device: options.Device = None,
    mesh: options.Mesh = None,
    memory_budget: options.MemoryBudget = None,
    override: options.Override = None,
    as_json: options.AsJson = False,
) -> None:
    """Give the range, mean and spread of every activation, and name the first that is not finite."""
    if not prompt:
        raise rj.InputError("the prompt is empty")
    tokens, overrides = rj.load_tokenizer(source).encode(prompt), options.parse_overrides(override)
    where = options.parse_placement(device, mesh, memory_budget)
    model = rj.load(source, precision=precision, kernels=kernels, overrides=overrides, **where)
    found = rj.trace(model, tokens, sites=site or "*")
    if as_json:
        write_json(found.to_dict())
    else:
        write(f"{found}\n")
