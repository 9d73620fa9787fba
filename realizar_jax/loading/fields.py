"""Reading a config's values, which may be missing or of any type."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from realizar_jax.errors import FileError, UnsupportedError

MAX_SIZE = 2**31 - 1
_LONGEST_ARRAY = 1 << 16  # Longer than any setting, so a cut one is still refused.
_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Fields:
    """Checked access to a config. A null counts as missing, and a key with no default is required."""

    values: Mapping[str, Any]
    origin: str
    prefix: str = ""
    seen: set[str] = field(default_factory=set)

    def get(self, key: str, default: Any = None) -> Any:
        self.seen.add(self.prefix + key)
        value = self.values.get(self.prefix + key)
        if value is None:
            return default
        return value[:_LONGEST_ARRAY].tolist() if isinstance(value, np.ndarray) else value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= MAX_SIZE:
            raise self.malformed(key, f"an integer from {least} to {MAX_SIZE:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.malformed(key, "a positive number in float32's range")
        return float(value)

    def numbers(self, key: str) -> tuple[float, ...]:
        values = self.get(key)
        if not isinstance(values, list | tuple) or not all(map(_is_positive, values)):
            raise self.malformed(key, "a list of positive numbers")
        return tuple(map(float, values))

    def integers(self, key: str) -> list[int]:
        """One, a list of them, or none."""
        value = self.get(key, [])
        values = list(value) if isinstance(value, list | tuple) else [value]
        if any(type(each) is not int for each in values):
            raise self.malformed(key, "an integer or a list of them")
        return values

    def section(self, key: str) -> "Fields":
        """An object within this one, which may be missing."""
        inner, prefix = self.get(key, {}), f"{self.prefix}{key}."
        if not isinstance(inner, Mapping):
            raise self.malformed(key, "an object")
        return Fields({f"{prefix}{name}": value for name, value in inner.items()}, self.origin, prefix)

    def own(self) -> dict[str, Any]:
        """Everything under the prefix, unchecked."""
        return {
            key.removeprefix(self.prefix): value for key, value in self.values.items() if key.startswith(self.prefix)
        }

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise self.malformed(key, "true or false")
        return value

    def choice(self, key: str, options: Mapping[str, Any]) -> Any:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.malformed(key, "a name")
        if value not in options:
            raise self.unsupported(key, *options)
        return options[value]

    def allow_only(self, key: str, *supported: Any) -> None:
        """Refuse a key that is present with any other value."""
        if self.get(key) not in (None, *supported):
            raise self.unsupported(key, *supported)

    def refuse_unseen(self) -> None:
        """Refuse any key under the prefix that nothing has read, since it may change the maths."""
        for key, value in self.values.items():
            if key.startswith(self.prefix) and key not in self.seen and value is not None:
                raise self.unsupported(key.removeprefix(self.prefix))

    def malformed(self, key: str, expected: str) -> FileError:
        if self.get(key) is None:
            return FileError(f"{self.origin} lacks {self.prefix + key}")
        return FileError(f"{self.origin}: {self.prefix + key} must be {expected}, not {reprlib.repr(self.get(key))}")

    def unsupported(self, key: str, *supported: Any) -> UnsupportedError:
        others = f" (supported: {', '.join(map(repr, supported))})" if supported else ""
        setting = f"{self.prefix + key!r} = {reprlib.repr(self.get(key))}"
        return UnsupportedError(f"{self.origin}: {setting} is not supported{others}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and float(_FLOAT32.tiny) <= value <= float(_FLOAT32.max)
