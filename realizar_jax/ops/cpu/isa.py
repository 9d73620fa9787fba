"""Instruction sets. Each supplies its vector width, its register tiles and its dot products; LLVM does the rest."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import llvmlite.binding as llvm

from realizar_jax.errors import InputError
from realizar_jax.ops.cpu.emit import I8, I16, I32, Value, vector


class ByteSums:
    """Each 32-bit lane sums products of four weight codes and four signed activations."""

    takes_signed_codes = False

    def __init__(self, start: Callable[[], Value], code_bits: int) -> None:
        """`start` is called as late as can be, since its value takes a register."""
        self._start, self._code_bits = start, code_bits
        self._total: Value | None = None

    def add(self, codes: Value, activations: Value) -> None:
        total = self.total()
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
        self._total = total.code.call(name, total.type, total, codes.view(I8), activations.view(I8))

    def pin(self) -> None:
        """Finish what has been added before going on."""
        total = self.total()
        self._total = total.code.pin(total)

    def total(self) -> Value:
        return self._start() if self._total is None else self._total


class PairedByteSums(ByteSums):
    """Without VNNI, pairs of products gather in 16 bits for as long as they cannot overflow."""

    takes_signed_codes = True

    def __init__(self, start: Callable[[], Value], code_bits: int) -> None:
        super().__init__(start, code_bits)
        self._room = (2**15 - 1) // (2 * 127 * min(2**code_bits - 1, 128))
        self._pairs: Value | None = None
        self._held = 0

    def add(self, codes: Value, activations: Value) -> None:
        code, codes, activations = codes.code, codes.view(I8), activations.view(I8)
        if self._code_bits == 8:  # The first operand is unsigned, so its sign moves to the second.
            activations = code.call("llvm.x86.avx2.psign.b", codes.type, activations, codes)
            codes = (codes < 0).select(-codes, codes)
        pairs = code.call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), codes, activations)
        self._pairs = pairs if self._pairs is None else self._pairs + pairs
        self._held += 1
        if self._held == self._room:
            self.total()

    def pin(self) -> None:
        if self._pairs is None:
            super().pin()
        else:
            self._pairs = self._pairs.code.pin(self._pairs)

    def total(self) -> Value:
        if (pairs := self._pairs) is not None:
            ones = pairs.code.value(1, pairs.type)
            self._total = super().total() + pairs.code.call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), pairs, ones)
            self._pairs, self._held = None, 0
        return super().total()


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]
    lanes: int
    """32-bit lanes in a register."""
    byte_sums: type[ByteSums]
    byte_tile: int
    """How many tokens two vectors of weights meet at once, with 8-bit activations."""
    float_tile: int
    attention_vectors: int

    @property
    def has_few_registers(self) -> bool:
        """With 16, a tile's byte sums fit but its totals do not, and any reordering by LLVM spills."""
        return "avx512f" not in self.features

    @property
    def has_bfloat16_dot(self) -> bool:
        return "avx512bf16" in self.features

    def word_dot(self, left: Value, right: Value) -> Value:
        """The sum of the two products of 16-bit integers in each lane."""
        return left.code.call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), left.view(I16), right.view(I16))

    def bfloat16_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        """Add the two products of bfloat16 pairs in each lane."""
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return total.code.call(name, total.type, total, weights.view(I32), activations.view(I32))


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_BEST_FIRST = (
    InstructionSet("avx512-bf16", (*_AVX512, "avx512bf16"), 16, ByteSums, 6, 12, 4),
    InstructionSet("avx512-vnni", _AVX512, 16, ByteSums, 6, 12, 4),
    InstructionSet("avx-vnni", (*_AVX2, "avxvnni"), 8, ByteSums, 4, 6, 2),
    InstructionSet("avx2", _AVX2, 8, PairedByteSums, 4, 6, 2),
)


@functools.cache
def supported() -> dict[str, InstructionSet]:
    """The sets that this processor runs, best first."""
    present = llvm.get_host_cpu_features()
    return {isa.name: isa for isa in _BEST_FIRST if all(present.get(feature) for feature in isa.features)}


def chosen() -> InstructionSet | None:
    """The best set, unless REALIZAR_ISA names another."""
    name = os.environ.get("REALIZAR_ISA")
    if name and name not in supported():
        raise InputError(f"REALIZAR_ISA is {name!r}, and this processor runs: {', '.join(supported()) or 'none'}")
    return supported()[name] if name else next(iter(supported().values()), None)
