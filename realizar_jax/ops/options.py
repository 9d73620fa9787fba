"""How operations are computed, and how each precision rounds."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from realizar_jax.errors import InputError
from realizar_jax.weights.formats import BlockFormat, Format

Precision = Literal["fast", "exact"]
Kernels = Literal["auto", "xla", "reference"]
Rounding = Literal["int8", "bfloat16", "float32"]

ACTIVATION_GROUP = 32
"""How many 8-bit activations share one scale."""


@dataclass(frozen=True)
class Options:
    precision: Precision = "fast"
    kernels: Kernels = "auto"

    def __post_init__(self) -> None:
        for name, choices in (("precision", get_args(Precision)), ("kernels", get_args(Kernels))):
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {getattr(self, name)!r}")

    @property
    def cache_dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.precision == "exact" else np.float16)

    def rounding(self, format: Format) -> Rounding:
        """What activations are rounded to before they meet weights of this type."""
        if self.precision == "exact":
            return "float32"
        if isinstance(format, BlockFormat):
            return "int8"
        return "bfloat16" if format.name == "BF16" else "float32"


EXACT_REFERENCE = Options("exact", "reference")
