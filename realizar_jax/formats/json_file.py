"""JSON objects, as configs and SafeTensors headers hold them."""

import json
from pathlib import Path
from typing import Any

from realizar_jax.errors import FileError
from realizar_jax.formats.files import map_file, wrong_kind

MAX_JSON_BYTES = 100_000_000


def read_json(path: Path) -> dict[str, Any]:
    with map_file(path) as data:
        if len(data) > MAX_JSON_BYTES:
            raise FileError(f"{path} has {len(data):,} bytes, over the limit of {MAX_JSON_BYTES:,} for JSON")
        try:
            return parse_object(data[:])
        except ValueError as error:
            raise wrong_kind(path, data, f"a JSON object ({error})") from error


def parse_object(text: bytes) -> dict[str, Any]:
    """Raises ValueError unless the text is a JSON object."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError(f"found {type(value).__name__}")
    return value
