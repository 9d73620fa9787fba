"""Running any instruction set on a machine with AVX2.

Arm's machine code runs under qemu. Debian has no emulator for AVX-512 or VNNI, so there the same IR is compiled for
AVX2, with each instruction that it lacks written out from Intel's description.
"""

import contextlib
import functools
import hashlib
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest

from realizar_jax.ops.cpu import isa as instruction_sets
from realizar_jax.ops.cpu import library, neon, x86
from realizar_jax.ops.cpu.emit import F32, I16, I32, I64, Code, size_of
from tests.ops.cpu.apart import ARM, X86, apart

SETS = {isa.name: isa for isa in (*x86.SETS, *neon.SETS)}


def add_products(total, left, right):
    products, each = left * right, left.lanes // total.lanes
    return sum((products.shuffle(range(first, left.lanes, each)) for first in range(each)), total)


def dot_of_bfloat16(total, left, right):
    """The odd pair is added first."""
    for half in (lambda x: x.view(I32) & ~0xFFFF, lambda x: x.view(I32) << 16):
        total = half(left).view(F32).fma(half(right).view(F32), total)
    return total


def permuted(indices, *tables):
    code, step = indices.code, size_of(indices.element)
    length = step * indices.lanes
    memory = code.stack(length * (1 + len(tables)))
    for place, value in enumerate((indices, *tables)):
        (memory + place * length).store(value)
    with code.loop(length, step=step) as offset:
        index = (memory + offset).load(indices.element).extend(I64) % (len(tables) * indices.lanes)
        (memory + offset).store((memory + length + step * index).load(indices.element))
    return memory.load(indices.element, indices.lanes)


def shuffled_bytes(table, indices):
    """Within each 16 bytes."""
    starts = indices.code.value([lane & ~15 for lane in range(indices.lanes)], indices.type)
    return (indices < 0).select(indices & 0, permuted(indices & 15 | starts, table))


INSTRUCTIONS = {
    "vpdpbusd": lambda total, left, right: add_products(total, left.extend(I32), right.to(I32)),
    "vpdpwssd": lambda total, left, right: add_products(total, left.view(I16).to(I32), right.view(I16).to(I32)),
    "dpbf16ps": dot_of_bfloat16,
    "pshuf": shuffled_bytes,
    "permvar": lambda table, indices: permuted(indices, table.view(indices.element)).view(table.element),
    "vpermi2var": lambda first, indices, second: permuted(indices, first, second),
}


class Portable(x86.X86):
    def pin(self, value):
        """No register here holds 16 lanes."""
        return value


def portable_call(code, callee, result, *arguments, call=Code.call):
    if isinstance(callee, str) and callee.startswith("llvm.x86.avx512"):
        instruction, callee = INSTRUCTIONS[callee.split(".")[3]], callee.removeprefix("llvm.")
        if callee not in code.module.globals:
            body = Code(code.module, callee, [argument.type for argument in arguments], result)
            body.function.linkage = "internal"
            body.function.attributes.add("noinline")
            body.finish(instruction(*body.arguments))
    return call(code, callee, result, *arguments)


def compile_both(real, generator, name, portable, parameters, compile=library._compile):
    """The real instructions are never run, but LLVM must be able to choose them."""
    compile(generator, name, real, parameters)
    with mock.patch.object(Code, "call", portable_call):
        return compile(generator, name, portable, parameters)


@contextlib.contextmanager
def guarded(name):
    """Within this, kernels run apart on that set: as they are if this processor has it, and otherwise emulated."""
    isa, native = SETS[name], instruction_sets.supported()
    if "avx2" not in native:
        pytest.skip("guard pages and emulation need x86-64 with AVX2")
    with pytest.MonkeyPatch.context() as patch:
        if name not in native and isinstance(isa, x86.X86):
            # Kernels are cached by the set's name, so it covers this file.
            version = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
            isa = Portable(**asdict(isa) | {"name": f"{name} {version}", "features": native["avx2"].features})
            patch.setattr(library, "_compile", functools.partial(compile_both, SETS[name]))
        with apart(isa, X86 if isinstance(isa, x86.X86) else ARM) as runner:
            yield runner
