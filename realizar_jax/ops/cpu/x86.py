"""The instruction sets of x86-64, from AVX2 on."""

from collections.abc import Callable, Sequence

import llvmlite.binding as llvm
import numpy as np

from realizar_jax.ops.cpu.emit import I8, I16, I32, I64, VOID, Code, Value, vector
from realizar_jax.ops.cpu.isa import LOOKUPS, InstructionSet
from realizar_jax.weights.codes import Word

_SHUFFLE_BYTES = 16
_PERMUTE_ENTRIES = 64
_CYCLES_A_MICROSECOND = 2048  # The counter runs at the processor's base speed, so this is right within a factor of two.


class X86(InstructionSet):
    cpu, vector_constraint = "x86-64-v3", "v"

    def byte_dot(self, total: Value, codes: Value, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}"
        return total.code.call(name, total.type, total, codes.view(I8), activations.view(I8))

    def pair_dot(self, codes: Value, activations: Value, *, signed: bool) -> Value:
        code, codes, activations = codes.code, codes.view(I8), activations.view(I8)
        if signed:  # The first operand is unsigned, so its sign moves to the second.
            activations = code.call("llvm.x86.avx2.psign.b", codes.type, activations, codes)
            codes = (codes < 0).select(-codes, codes)
        return code.call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), codes, activations)

    def word_dot(self, left: Value, right: Value) -> Value:
        return left.code.call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), left.view(I16), right.view(I16))

    def bfloat16_dot(self, total: Value, weights: Value, activations: Value) -> Value:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return total.code.call(name, total.type, total, weights.view(I32), activations.view(I32))

    def look_up_bytes(self, table: Sequence[int], indices: Value) -> Value:
        code, lanes = indices.code, 4 * indices.lanes
        repeated = [table[lane % _SHUFFLE_BYTES % len(table)] for lane in range(lanes)]
        name = "llvm.x86.avx512.pshuf.b.512" if indices.lanes == 16 else "llvm.x86.avx2.pshuf.b"
        return code.call(name, vector(I8, lanes), code.value(repeated, vector(I8, lanes)), indices.view(I8)).view(I32)

    def look_up_halves(self, table: np.ndarray, spread: Callable[[Word], Word], indices: Value) -> list[Value]:
        """AVX-512 permutes its way through the whole table, two indices a lane, in fewer cycles than a gather takes."""
        if self.lanes == 8:
            return super().look_up_halves(table, spread, indices)
        vectors = indices.load(I32, LOOKUPS * self.lanes).split(LOOKUPS)
        pairs = [(low | high << 16).view(I16) for low, high in zip(vectors[::2], vectors[1::2], strict=True)]
        found = [pair.view(I32) for pair in _permute(self, table.tolist(), pairs)]
        return [spread(half) for pair in found for half in (pair & 0xFFFF, pair >> 16)]

    def pause(self, code: Code) -> None:
        code.call("llvm.x86.sse2.pause", VOID)

    def microseconds(self, code: Code) -> Value:
        return code.call("llvm.readcyclecounter", I64) // _CYCLES_A_MICROSECOND


def _permute(isa: X86, table: Sequence[int], indices: list[Value]) -> list[Value]:
    """Without the pins, LLVM adds a blend for each permute, loads the table for each index, and spills."""
    code, lanes = indices[0].code, indices[0].lanes
    address = code.table(table, I16)
    sides = [isa.pin(index & _PERMUTE_ENTRIES) for index in indices]
    masks = {start: [side.equals(start) for side in sides] for start in (0, _PERMUTE_ENTRIES)}

    def permute(start: int, chosen: list[Value], found: list[Value]) -> list[Value]:
        first, second = (isa.pin((address + 2 * entry).load(I16, lanes)) for entry in (start, start + lanes))
        entries = (code.call("llvm.x86.avx512.vpermi2var.hi.512", index.type, first, index, second) for index in found)
        return list(map(Value.select, chosen, entries, found))

    def search(start: int, size: int) -> list[Value]:
        middle = size // 2
        if middle == _PERMUTE_ENTRIES:  # The first masked permute leaves the other lanes' indices for the second.
            return permute(start + middle, masks[middle], permute(start, masks[0], indices))
        halves = zip(indices, search(start, middle), search(start + middle, middle), strict=True)
        return [isa.pin((index & middle).equals(0).select(lower, upper)) for index, lower, upper in halves]

    return search(0, len(table))


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
# After the features: lanes, registers, the tiles for bytes and for floats, and attention's vectors.
SETS = (
    X86("avx512-bf16", (*_AVX512, "avx512bf16"), 16, 32, 6, 12, 4, has_bfloat16_dot=True),
    X86("avx512-vnni", _AVX512, 16, 32, 6, 12, 4),
    X86("avx-vnni", (*_AVX2, "avxvnni"), 8, 16, 4, 6, 2),
    X86("avx2", _AVX2, 8, 16, 4, 6, 2, has_byte_dot=False, takes_signed_codes=True),
)


def host_features() -> set[str]:
    return {feature for feature, present in llvm.get_host_cpu_features().items() if present}
