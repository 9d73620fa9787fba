"""What the kernels ask of an instruction set, and the choice of one. Each family of processors has a file of sets."""

import functools
import importlib
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from llvmlite import ir

from realizar_jax.errors import InputError
from realizar_jax.ops.cpu.emit import I32, I64, Code, Value, joined
from realizar_jax.weights.codes import Word

LOOKUPS = 4
"""How many vectors of indices are looked up in a codebook at once."""
_FAMILIES = {"x86_64": "x86", "aarch64": "neon", "arm64": "neon"}
"""The module for each `platform.machine()`. It has `SETS`, best first, and `host_features()`."""


@dataclass(frozen=True)
class InstructionSet(ABC):
    """Its vector width, its register tiles and a few primitives. LLVM does the rest."""

    name: str
    features: tuple[str, ...]
    """By LLVM's names."""
    lanes: int
    """32-bit lanes in a register."""
    registers: int
    byte_tile: int
    """How many tokens two vectors of weights meet at once, with 8-bit activations."""
    float_tile: int
    attention_vectors: int
    has_byte_dot: bool = True
    """Without one, a set has `pair_dot` and `word_dot`."""
    takes_signed_codes: bool = False
    """Whether its products take codes that fill a byte as signed, like the activations."""
    has_bfloat16_dot: bool = False

    cpu: ClassVar[str]
    """The processor whose baseline and timings LLVM assumes."""
    vector_constraint: ClassVar[str]
    """A vector register, in LLVM's inline assembly."""

    @property
    def has_few_registers(self) -> bool:
        """With 16, a tile's byte sums fit but its totals do not, and any reordering by LLVM spills."""
        return self.registers <= 16

    def pin(self, value: Value) -> Value:
        """The same vector, computed by this point. No load moves across it. It costs no instruction."""
        return value.code.assembly("", f"={self.vector_constraint},0,~{{memory}}", value.type, value)

    def broadcast(self, row: Value, index: int, element: ir.Type) -> Value:
        """One 32-bit entry of a row, in every lane. The row is a whole number of 16 bytes."""
        return (row + 4 * index).load(element).splat(self.lanes)

    @abstractmethod
    def byte_dot(self, total: Value, codes: Value, activations: Value) -> Value:
        """Add the four products of bytes in each lane."""

    def pair_dot(self, codes: Value, activations: Value, *, signed: bool) -> Value:
        """The sum of the two products of bytes in each 16 bits. Activations are signed, and codes may be."""
        raise NotImplementedError

    def word_dot(self, left: Value, right: Value) -> Value:
        """The sum of the two products of 16-bit integers in each lane."""
        raise NotImplementedError

    def bfloat16_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        """Add the two products of bfloat16 pairs in each lane."""
        raise NotImplementedError

    @abstractmethod
    def look_up_bytes(self, table: Sequence[int], indices: Value) -> Value:
        """Each byte's entry in a table of up to 16."""

    def look_up_halves(self, table: np.ndarray, spread: Callable[[Word], Word], indices: Value) -> list[Value]:
        """`spread` of the 16-bit entries in a table of 128, 256, 512 or so on. `LOOKUPS` vectors lie at `indices`.

        Each lane is loaded alone, which overlaps with other work. AVX2's gather does not, on AMD's processors.
        """
        entries = indices.code.table(spread(table.astype(np.uint32)).tolist(), I32)
        places = ((indices + 4 * lane).load(I32).extend(I64) for lane in range(LOOKUPS * self.lanes))
        return [joined([(entries + 4 * next(places)).load(I32) for _ in range(self.lanes)]) for _ in range(LOOKUPS)]

    @abstractmethod
    def pause(self, code: Code) -> None:
        """Rest for a moment in a loop that waits for another thread."""

    @abstractmethod
    def microseconds(self, code: Code) -> Value:
        """A rough clock that needs no system call."""


@functools.cache
def supported() -> dict[str, InstructionSet]:
    """The sets that this processor runs, best first."""
    if platform.machine() not in _FAMILIES:
        return {}
    family = importlib.import_module(f"{__package__}.{_FAMILIES[platform.machine()]}")
    present = family.host_features()
    return {isa.name: isa for isa in family.SETS if present.issuperset(isa.features)}


def chosen() -> InstructionSet | None:
    """The best set, unless REALIZAR_ISA names another."""
    name = os.environ.get("REALIZAR_ISA")
    if name and name not in supported():
        raise InputError(f"REALIZAR_ISA is {name!r}, and this processor runs: {', '.join(supported()) or 'none'}")
    return supported()[name] if name else next(iter(supported().values()), None)
