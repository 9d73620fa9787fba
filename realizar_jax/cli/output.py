"""Results to standard output and remarks to standard error, with no control character left for a terminal to obey."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from realizar_jax.display import ESCAPES, fields_text

_ESCAPES_BUT_LAYOUT = {code: escape for code, escape in ESCAPES.items() if chr(code) not in "\n\t"}


def write(text: str) -> None:
    print(text.translate(_ESCAPES_BUT_LAYOUT), end="", flush=True)


def note(line: str) -> None:
    print(line.translate(ESCAPES), file=sys.stderr, flush=True)


def write_json(report: Mapping[str, Any]) -> None:
    write(as_json(report))


def as_json(report: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become the strings "NaN", "Infinity" and "-Infinity"."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=str), indent=2) + "\n"


def write_fields(fields: Mapping[str, object]) -> None:
    write(fields_text(fields) + "\n")
