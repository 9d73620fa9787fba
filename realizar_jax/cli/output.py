"""Results to standard output and remarks to standard error, with no control character left for a terminal to obey."""

import json
import sys
from collections.abc import Mapping
from typing import Any

_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0))}
_CONTROLS_BUT_LAYOUT = {code: escape for code, escape in _CONTROLS.items() if chr(code) not in "\n\t"}
_WIDEST_NAME = 64


def write(text: str) -> None:
    print(text.translate(_CONTROLS_BUT_LAYOUT), end="", flush=True)


def note(line: str) -> None:
    print(line.translate(_CONTROLS), file=sys.stderr, flush=True)


def write_json(report: Mapping[str, Any]) -> None:
    write(json.dumps(report, indent=2) + "\n")


def write_fields(fields: Mapping[str, object]) -> None:
    """One line for each name and its value, in two columns."""
    width = min(max(map(len, fields)), _WIDEST_NAME)
    for name, value in fields.items():
        write(f"{name:{width}}  {value}".translate(_CONTROLS) + "\n")


def format_kernels(kernels: Mapping[str, str]) -> str:
    """Each kernel with the operations that it serves, as in `avx2 (Q4_K, Q6_K); reference (attention)`."""
    served: dict[str, list[str]] = {}
    for operation, kernel in kernels.items():
        served.setdefault(kernel, []).append(operation)
    return "; ".join(f"{kernel} ({', '.join(operations)})" for kernel, operations in served.items())
