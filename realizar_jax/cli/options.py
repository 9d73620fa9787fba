"""The arguments that several commands take."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from typer import Argument, Option

from realizar_jax.errors import FileError, InputError
from realizar_jax.loading.presets import PRESETS, is_preset
from realizar_jax.loading.source import expand
from realizar_jax.ops import options

Source = Annotated[
    str, Argument(metavar="MODEL", help="A hub id (owner/name or owner/name:Q4_K_M), a folder or a model file.")
]
Precision = Annotated[options.Precision, Option(help="fast may round activations; exact keeps them in float32.")]
Kernels = Annotated[
    options.Kernels, Option(help="auto is the best; xla generates no kernels; reference is plain jax.numpy.")
]
Device = Annotated[str | None, Option(help="cpu, gpu or gpu:N. By default, a GPU if JAX finds one.")]
Mesh = Annotated[
    str | None, Option(metavar="data=N,model=N", help="Share the rows, the weights or both among devices.")
]
MemoryBudget = Annotated[
    str | None, Option(metavar="SIZE", help="For each device, such as 8GB or 24GiB. By default, 90% of what is free.")
]
SourceOrShape = Annotated[
    str, Argument(metavar="MODEL", help=f"A model, or a shape with random weights: {', '.join(PRESETS)}.")
]
RandomWeights = Annotated[str | None, Option(help="The type of random weights. By default, Q4_K_M.")]
Override = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="Set a key of config.json, for any format, to JSON or text. May be repeated."),
]
CacheDtype = Annotated[
    Literal["float32", "float16", "bfloat16", "int8"] | None, Option(help="By default, it follows the precision.")
]
Chunks = Annotated[int | None, Option(help="The most chunks to read. By default, all.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def pairs(option: str, texts: list[str] | None) -> Iterator[tuple[str, str]]:
    for text in texts or ():
        left, equals, right = text.partition("=")
        if not (left.strip() and equals):
            raise InputError(f"{option} takes a name, = and a value, not {text!r}")
        yield left.strip(), right.strip()


def parse_overrides(texts: list[str] | None) -> dict[str, Any] | None:
    return {key: _json_or_text(value) for key, value in pairs("--override", texts)} or None


def parse_placement(device: str | None, mesh: str | None, memory_budget: str | None) -> dict[str, Any]:
    """The arguments of `load` that say where."""
    sizes = {axis: _json_or_text(size) for axis, size in pairs("--mesh", mesh.split(","))} if mesh else None
    if mesh and len(sizes or ()) <= mesh.count(","):
        raise InputError(f"--mesh names an axis twice: {mesh!r}")
    return {"device": device, "mesh": sizes, "memory_budget": memory_budget}


def random_weights(source: str, weights: str | None, override: list[str] | None) -> str | None:
    """Their type, if the source names a shape and no file."""
    if not is_preset(source):
        if weights is not None:
            raise InputError(f"--weights is only for the random models: {', '.join(PRESETS)}")
        return None
    if override:
        raise InputError(f"--override is for a model's files, and {source} has random weights")
    return weights or "Q4_K_M"


def read_corpus(file: str) -> str:
    """A text as llama.cpp reads it, with its line ends as they are and less its last newline."""
    try:
        text = (sys.stdin.buffer.read() if file == "-" else expand(file).read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise FileError(f"{file} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{file} is not UTF-8 text, at byte {error.start}: save it as UTF-8") from error
    if "\0" in text:
        raise FileError(f"{file} is not UTF-8 text, for it holds zero bytes: save it as UTF-8")
    return text.removesuffix("\n")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
