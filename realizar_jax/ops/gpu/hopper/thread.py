"""The language that the kernels are written in: one thread's registers, and the instructions that it can run.

A register is a float32, a truth value, an unsigned 32-bit integer or a 64-bit address. Addresses count bytes. Those
of 64 bits point into the card's memory, and plain integers into the block's shared memory.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.mlir.dialects import arith, llvm

WARP = 32
_TYPES = {"r": "i32", "l": "i64", "f": "f32", "b": "i1"}  # By their letters in inline PTX.


def _operator(on_integers: Any, on_floats: Any = None) -> Callable[..., "Register"]:
    def apply(self: "Register", other: "Register | float") -> "Register":
        return Register((on_floats if self.kind == "f" else on_integers)(self.value, _register(other, self.kind).value))

    return apply


def _comparison(predicate: str) -> Callable[..., "Register"]:
    return _operator(lambda a, b: arith.cmpi(arith.CmpIPredicate[predicate], a, b))


class Register:
    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.kind = next(kind for kind, name in _TYPES.items() if name == str(value.type))

    __add__ = __radd__ = _operator(arith.addi, arith.addf)
    __sub__ = _operator(arith.subi, arith.subf)
    __mul__ = __rmul__ = _operator(arith.muli, arith.mulf)
    __floordiv__ = _operator(arith.divui)
    __mod__ = _operator(arith.remui)
    __and__ = _operator(arith.andi)
    __or__ = _operator(arith.ori)
    __xor__ = _operator(arith.xori)
    __lshift__ = _operator(arith.shli)
    __rshift__ = _operator(arith.shrui)
    __lt__ = _comparison("ult")
    __ge__ = _comparison("uge")


Operand = Register | float


def _type(kind: str) -> ir.Type:
    return ir.Type.parse(_TYPES[kind])


def _register(operand: Operand, kind: str | None = None) -> Register:
    if isinstance(operand, Register):
        return Register(arith.extui(_type("l"), operand.value)) if (operand.kind, kind) == ("r", "l") else operand
    kind = kind or ("f" if isinstance(operand, float) else "r")
    return Register(mosaic.c(float(operand) if kind == "f" else int(operand), _type(kind)))


def _ptx(text: str, results: str, *operands: Operand, ordered: bool = False) -> list[Register]:
    """Inline PTX, in which `$n` counts the results first. Ordered instructions keep their order in the program."""
    inputs, types = [_register(operand) for operand in operands], [_type(kind) for kind in results]
    constraints = ",".join([f"={kind}" for kind in results] + [register.kind for register in inputs])
    result_type = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    result: Any = llvm.inline_asm(result_type, [x.value for x in inputs], text, constraints, has_side_effects=ordered)
    if len(types) > 1:
        return [Register(llvm.extractvalue(type, result, [index])) for index, type in enumerate(types)]
    return [Register(result) for _ in types]


def _vectors(*lengths: int) -> list[str]:
    """Consecutive operands in braces: `{$0,$1}`, `{$2}`."""
    numbers = itertools.count()
    return ["{" + ",".join(f"${next(numbers)}" for _ in range(length)) + "}" for length in lengths]


def _instruction(name: str, result: str) -> Any:
    def emit(*operands: Operand) -> Register:
        return _ptx(f"{name} {','.join(f'${index}' for index in range(len(operands) + 1))};", result, *operands)[0]

    return staticmethod(emit)


def _access(address: Register, words: int) -> str:
    return ("global" if address.kind == "l" else "shared") + (f".v{words}" if words > 1 else "")


class Thread:
    """`index` counts the threads of a block, and `block` the blocks. `shared` is where shared memory begins."""

    def __init__(self, shared: Register) -> None:
        self.shared = shared
        (self.index,), (self.block,) = _ptx("mov.u32 $0, %tid.x;", "r"), _ptx("mov.u32 $0, %ctaid.x;", "r")

    fma = _instruction("fma.rn.f32", "f")
    maximum = _instruction("max.NaN.f32", "f")
    absolute = _instruction("abs.f32", "f")
    divide = _instruction("div.full.f32", "f")
    rsqrt = _instruction("rsqrt.approx.ftz.f32", "f")
    exp2 = _instruction("ex2.approx.ftz.f32", "f")
    log2 = _instruction("lg2.approx.ftz.f32", "f")
    minimum = _instruction("min.u32", "r")
    signed_to_float = _instruction("cvt.rn.f32.s32", "f")
    permute_bytes = _instruction("prmt.b32", "r")
    dot_bytes = _instruction("dp4a.s32.s32", "r")
    multiply_wide = _instruction("mul.wide.u32", "l")
    pack_float16 = _instruction("cvt.rn.f16x2.f32", "r")
    """The upper half comes first, here and in `pack_bfloat16`."""
    pack_bfloat16 = _instruction("cvt.rn.bf16x2.f32", "r")

    def unpack_float16(self, word: Register, half: int) -> Register:
        return _ptx(f"{{.reg .b16 h<2>; mov.b32 {{h0,h1}}, $1; cvt.f32.f16 $0, h{half};}}", "f", word)[0]

    def bits(self, value: Register) -> Register:
        return Register(arith.bitcast(_type("r"), value.value))

    def from_bits(self, word: Register) -> Register:
        return Register(arith.bitcast(_type("f"), word.value))

    def select(self, condition: Register, chosen: Register, otherwise: Operand) -> Register:
        return Register(arith.select(condition.value, chosen.value, _register(otherwise, chosen.kind).value))

    def exchange(self, value: Register, distance: int) -> Register:
        """The value of the thread whose index differs in the bits of `distance`. The whole warp takes part."""
        return _ptx(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", value.kind, value, ordered=True)[0]

    def mma(self, a: Sequence[Register], b: Sequence[Register], c: Sequence[Operand]) -> list[Register]:
        """A warp's `a @ b + c` for 16 x 8 results: of bfloat16 if `c` is float, and otherwise of signed bytes."""
        kind = _register(c[0]).kind
        shape, types = (16, "f32.bf16.bf16.f32") if kind == "f" else (16 * len(b), "s32.s8.s8.s32")
        operands = ",".join(_vectors(4, len(a), len(b), 4))
        return _ptx(f"mma.sync.aligned.m16n8k{shape}.row.col.{types} {operands};", kind * 4, *a, *b, *c, ordered=True)

    def load(self, address: Register, size: int, *, floats: bool = False, where: Any = None) -> list[Register]:
        """`size` bytes as words, or zeros outside `where`."""
        words = -(-size // 4)
        text = f"ld.{_access(address, words)}.{'u16' if size == 2 else 'b32'} {_vectors(words)[0]}, [${words}];"
        kinds = ("f" if floats else "r") * words
        if where is None:
            return _ptx(text, kinds, address, ordered=True)
        zeros = "".join(f"mov.b32 ${word}, 0;" for word in range(words))
        return _ptx(f"{zeros} @${words + 1} {text}", kinds, address, where, ordered=True)

    def store(self, address: Register, words: Sequence[Register]) -> None:
        text = f"st.{_access(address, len(words))}.b32 [${len(words)}], {_vectors(len(words))[0]};"
        _ptx(text, "", *words, address, ordered=True)

    def store_in_leader(self, address: Register, word: Register) -> None:
        """Store in the shared memory of the cluster's first block."""
        text = "{.reg .b32 there; mapa.shared::cluster.u32 there, $0, 0; st.shared::cluster.b32 [there], $1;}"
        _ptx(text, "", address, word, ordered=True)

    def prefetch(self, address: Register, size: Operand) -> None:
        """Start bringing a multiple of 16 bytes into the L2 cache."""
        _ptx("cp.async.bulk.prefetch.L2.global [$0], $1;", "", address, size, ordered=True)

    def await_inputs(self) -> None:
        """Outside a CUDA graph a kernel starts before the last one ends, and may only prefetch until this returns."""
        _ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;", "", ordered=True)

    def sync_block(self) -> None:
        _ptx("bar.sync 0;", "", ordered=True)

    def sync_cluster(self) -> None:
        _ptx("barrier.cluster.arrive; barrier.cluster.wait;", "", ordered=True)

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        with mosaic.when(condition.value):
            yield

    def loop(self, start: Operand, stop: Operand, step: int, body: Callable[..., Any], state: Any = ()) -> Any:
        """`state = body(index, state)` over a range with `start < stop + step`. The state is a pytree."""
        leaves, tree = jax.tree.flatten(state)
        first = _register(start)

        @mosaic.fori(((_register(stop) + (step - 1) - first) // step).value, [_register(x).value for x in leaves])
        def loop(count: ir.Value, values: list[ir.Value]) -> list[ir.Value]:
            state = body(first + Register(count) * step, jax.tree.unflatten(tree, map(Register, values)))
            return [register.value for register in jax.tree.leaves(state)]

        return jax.tree.unflatten(tree, map(Register, loop.results))


@dataclass(frozen=True)
class Grid:
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1


def launch(name: str, kernel: Callable[..., None], grid: Grid, inputs: Any, outputs: Any, updated: Any = ()) -> Any:
    """Run `kernel(thread, inputs, outputs, updated)` on pytrees of addresses, and return the last two as arrays.

    `outputs` holds shapes. The arrays of `updated` are written in place.
    """
    leaves, tree = jax.tree.flatten((inputs, updated, outputs))
    read, written, made = (
        tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(part))
        for part in (inputs, updated, outputs)
    )

    def address(buffer: ir.Value, kind: str) -> Register:
        pointer = mosaic.utils.memref_ptr(buffer)
        return Register(llvm.ptrtoint(_type(kind), pointer))

    def body(context: Any, *buffers: ir.Value) -> None:
        context.module.operation.attributes["mosaic_gpu.uses_pdl"] = ir.UnitAttr.get()
        inputs, updated, outputs = jax.tree.unflatten(tree, [address(buffer, "l") for buffer in buffers[:-1]])
        kernel(Thread(address(buffers[-1], "r")), inputs, outputs, updated)

    context = mlir.make_ir_context()
    context.load_all_available_dialects()
    with context, ir.Location.unknown():
        compiled = mosaic.as_gpu_kernel(
            body,
            grid=(grid.blocks, 1, 1),
            block=(grid.threads, 1, 1),
            cluster=(grid.cluster, 1, 1),
            in_shape=read,
            inout_shape=written,
            out_shape=made,
            smem_scratch_shape=jax.ShapeDtypeStruct((grid.shared_bytes,), np.int8),
            module_name=name,
            kernel_name=name,
        )
    return jax.tree.unflatten(jax.tree.structure((outputs, updated)), compiled(*leaves[: -len(made)]))
