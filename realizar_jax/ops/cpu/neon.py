"""64-bit Arm with the dot product: Apple silicon, Graviton 2, Cortex-A76 and what came after."""

import ctypes
import sys
from collections.abc import Sequence

from llvmlite import ir

from realizar_jax.ops.cpu.emit import I8, I32, I64, VOID, Code, Value, vector
from realizar_jax.ops.cpu.isa import InstructionSet

_WHOLE_SYSTEM = 15
_AT_HWCAP = 16
_HWCAP_BITS = {"lse": 8, "dotprod": 20}


class Neon(InstructionSet):
    cpu, vector_constraint = "generic", "w"

    def broadcast(self, row: Value, index: int, element: ir.Type) -> Value:
        """Four entries share a load, since a multiplication can take any lane of a register."""
        return (row + 16 * (index // 4)).load(element, 4).shuffle([index % 4] * 4)

    def byte_dot(self, total: Value, codes: Value, activations: Value) -> Value:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return total.code.call(name, total.type, total, codes.view(I8), activations.view(I8))

    def look_up_bytes(self, table: Sequence[int], indices: Value) -> Value:
        code, kind = indices.code, vector(I8, 16)
        entries = code.value([table[index % len(table)] for index in range(16)], kind)
        return code.call("llvm.aarch64.neon.tbl1.v16i8", kind, entries, indices.view(I8)).view(I32)

    def pause(self, code: Code) -> None:
        code.call(
            "llvm.aarch64.isb", VOID, code.value(_WHOLE_SYSTEM, I32)
        )  # Most cores take `yield` for no instruction at all.

    def microseconds(self, code: Code) -> Value:
        """By the system's timer. Only the operating system may read the counter of cycles."""
        names = (Value(code, code.module.add_metadata([register])) for register in ("cntvct_el0", "cntfrq_el0"))
        ticks, rate = (code.call("llvm.read_volatile_register.i64", I64, name) for name in names)
        return ticks // (rate // 1_000_000).maximum(1)


SETS = (
    Neon(
        "neon",
        tuple(_HWCAP_BITS),
        lanes=4,
        registers=32,
        byte_tile=4,
        float_tile=6,
        attention_vectors=4,
        takes_signed_codes=True,
    ),
)


def host_features() -> set[str]:
    """LLVM's own list lacks the dot product on Linux, and may be empty on macOS, where every processor has both."""
    if sys.platform != "linux":
        return set(_HWCAP_BITS) if sys.platform == "darwin" else set()
    capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
    return {feature for feature, bit in _HWCAP_BITS.items() if capabilities >> bit & 1}
