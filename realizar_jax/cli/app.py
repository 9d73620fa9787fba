"""The commands under one name, and how they end."""

import importlib.metadata
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from realizar_jax.cli.answers import chat, run
from realizar_jax.cli.bench import bench
from realizar_jax.cli.compare import compare
from realizar_jax.cli.convert import convert
from realizar_jax.cli.info import info
from realizar_jax.cli.output import note
from realizar_jax.cli.perplexity import perplexity
from realizar_jax.cli.plan import plan
from realizar_jax.cli.trace import trace
from realizar_jax.errors import RealizarError

NAME = "realizar-jax"

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (run, chat, info, plan, convert, bench, perplexity, trace, compare):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(NAME, importlib.metadata.version(NAME))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run GGUF, SafeTensors and APR language models on JAX."""


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit. Typer ends quietly on Ctrl-C and on a closed pipe."""
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    try:
        app(args, prog_name=NAME)
    except RealizarError as error:
        note(f"error: {error}")
        sys.exit(1)
