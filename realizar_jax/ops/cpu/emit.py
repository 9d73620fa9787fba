"""Writing LLVM IR with Python's operators. Values are scalars, vectors of any width, or byte pointers."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
CACHE_LINE = 64


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _mangled(kind: ir.Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def _operator(integer: str, floating: str = "", *, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = self.matched(other)[:: -1 if reflected else 1]
        return Value(self.code, getattr(self.code.builder, floating if self.is_float else integer)(left.raw, right.raw))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        left, right = self.matched(other)
        compare = self.code.builder.fcmp_ordered if self.is_float else self.code.builder.icmp_signed
        return Value(self.code, compare(symbol, left.raw, right.raw))

    return apply


class Value:
    """Integers are signed, except that `>>` shifts zeros in. Floats are never fused or reordered behind our back."""

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element: ir.Type = getattr(raw.type, "element", raw.type)
        self.is_float = self.element in (F16, F32)

    _add, __radd__ = _operator("add", "fadd"), _operator("add", "fadd")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __ror__ = __or__
    __lshift__, __rshift__, shift_signed = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__, equals = (_comparison(symbol) for symbol in ("<", "<=", ">", ">=", "=="))

    def __add__(self, other: Any) -> "Value":
        if self.type != POINTER:
            return self._add(other)
        return Value(self.code, self.code.builder.gep(self.raw, [self.code.value(other).raw], source_etype=I8))

    def __neg__(self) -> "Value":
        return Value(self.code, (self.code.builder.fneg if self.is_float else self.code.builder.neg)(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use `Code.when`")

    def matched(self, other: Any) -> tuple["Value", "Value"]:
        """Both as one type: Python numbers become constants, and a scalar is repeated to meet a vector."""
        other = self.code.value(other, self.type)
        lanes = max(self.lanes, other.lanes)
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        first = self.code.builder.insert_element(ir.Constant(ir.VectorType(self.type, 1), None), self.raw, I32(0))
        return Value(self.code, first).shuffle([0] * lanes)

    def shuffle(self, indices: Sequence[int], other: "Value | None" = None) -> "Value":
        """The chosen lanes of this vector followed by `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
        return Value(
            self.code, self.code.builder.shuffle_vector(self.raw, (self if other is None else other).raw, mask)
        )

    def split(self, parts: int) -> list["Value"]:
        size = self.lanes // parts
        return [self.shuffle(range(start, start + size)) for start in range(0, self.lanes, size)]

    def scalars(self) -> list["Value"]:
        return [Value(self.code, self.code.builder.extract_element(self.raw, I32(i))) for i in range(self.lanes)]

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combine all lanes, in the same order on every instruction set."""
        value = self
        while value.lanes % 2 == 0:
            value = combine(*value.split(2))
        lanes = value.scalars()
        while len(lanes) > 1:
            lanes.append(combine(lanes.pop(), lanes.pop()))
        return lanes[0]

    def sum(self) -> "Value":
        return self.fold(Value.__add__)

    def select(self, if_true: "Value", if_false: Any) -> "Value":
        if_true, if_false = if_true.matched(if_false)
        return Value(self.code, self.code.builder.select(self.raw, if_true.raw, if_false.raw))

    def maximum(self, other: Any) -> "Value":
        """Keeps this value if it is NaN, as `minimum` does."""
        mine, other = self.matched(other)
        return (other > mine).select(other, mine)

    def minimum(self, other: Any) -> "Value":
        mine, other = self.matched(other)
        return (other < mine).select(other, mine)

    def fma(self, factor: Any, addend: Any) -> "Value":
        left, right = self.matched(factor)
        return left.intrinsic("fma", right, left.matched(addend)[1])

    def intrinsic(self, name: str, *others: "Value") -> "Value":
        return self.code.call(f"llvm.{name}.{_mangled(self.type)}", self.type, self, *others)

    def to(self, element: ir.Type) -> "Value":
        """Convert each lane's value."""
        builder = self.code.builder
        if element == self.element:
            return self
        if self.is_float:
            convert = builder.fpext if element == F32 else builder.fptrunc
        elif element == F32:
            convert = builder.sitofp
        else:
            convert = builder.sext if element.width > self.element.width else builder.trunc
        return Value(self.code, convert(self.raw, vector(element, self.lanes)))

    def extend(self, element: ir.Type) -> "Value":
        """Widen integers with zeros."""
        return (
            self
            if element == self.element
            else Value(self.code, self.code.builder.zext(self.raw, vector(element, self.lanes)))
        )

    def view(self, element: ir.Type) -> "Value":
        """The same bits as lanes of another type."""
        lanes = self.lanes * size_of(self.element) // size_of(element)
        return Value(self.code, self.code.builder.bitcast(self.raw, vector(element, lanes)))

    def pointing_to(self, kind: ir.Type) -> ir.Value:
        """For the few instructions where llvmlite still takes a type from the pointer."""
        return self.code.builder.inttoptr(self.code.builder.ptrtoint(self.raw, I64), kind.as_pointer())

    def load(self, element: ir.Type, lanes: int = 1) -> "Value":
        return Value(self.code, self.code.builder.load(self.raw, typ=vector(element, lanes), align=1))

    def store(self, value: "Value") -> None:
        self.code.builder.store(value.raw, self.raw, align=1)

    def clear(self, size: "Value | int") -> None:
        code = self.code
        code.call("llvm.memset.p0.i64", VOID, self, code.value(0, I8), code.value(size), code.value(0, I1))

    def copy_from(self, source: "Value", size: "Value") -> None:
        self.code.call("llvm.memcpy.p0.p0.i64", VOID, self, source, size, self.code.value(0, I1))

    def prefetch(self, locality: int = 3) -> None:
        """Never faults, so it may point past the end of a buffer."""
        self.code.call("llvm.prefetch.p0", VOID, self, *(self.code.value(flag, I32) for flag in (0, locality, 1)))


def joined(scalars: Sequence[Value]) -> Value:
    """A vector of these."""
    code = scalars[0].code
    lanes = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        lanes = code.builder.insert_element(lanes, scalar.raw, I32(lane))
    return Value(code, lanes)


def concatenated(vectors: Sequence[Value]) -> Value:
    """Of a power of two of them, all alike."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = concatenated(vectors[: len(vectors) // 2]), concatenated(vectors[len(vectors) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def size_of(element: ir.Type) -> int:
    return {F16: 2, F32: 4, POINTER: 8}.get(element) or element.width // 8


def ceil_div(count: Any, divisor: Any) -> Any:
    return (count + (divisor - 1)) // divisor


class Variable:
    """A value that loops and branches can change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._kind = initial.element, initial.lanes
        self._address = initial.code.allocate(initial.type)
        self.value = initial

    @classmethod
    def at(cls, address: Value, element: ir.Type, lanes: int) -> "Variable":
        """One that stays in memory."""
        variable = object.__new__(cls)
        variable._address, variable._kind = address, (element, lanes)
        return variable

    @property
    def value(self) -> Value:
        return self._address.load(*self._kind)

    @value.setter
    def value(self, value: Value) -> None:
        self._address.store(value)


class Code:
    """One function being written."""

    def __init__(self, module: ir.Module, name: str, arguments: Sequence[ir.Type], result: ir.Type = VOID) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(result, arguments), name)
        self.function.attributes.add("nounwind")
        self.arguments = [Value(self, argument) for argument in self.function.args]
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))

    def value(self, value: Any, kind: ir.Type = I64) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(value, numbers.Real) and isinstance(kind, ir.VectorType):
            return self.value(value, kind.element).splat(kind.count)
        return Value(self, ir.Constant(kind, float(value) if kind == F32 else value))

    def address_of(self, symbol: ir.GlobalValue) -> Value:
        return Value(self, ir.FormattedConstant(POINTER, symbol.get_reference()))

    def table(self, entries: Sequence[int], element: ir.Type) -> Value:
        """The address of constant integers. LLVM is not told that they are, so it loads them where they are used."""
        name, kind = f"table.{element}.{hash(tuple(entries)):x}", ir.ArrayType(element, len(entries))
        if name not in self.module.globals:
            table = ir.GlobalVariable(self.module, kind, name)
            table.initializer, table.align = kind(list(entries)), CACHE_LINE
        return self.address_of(self.module.globals[name])

    def allocate(self, kind: ir.Type) -> Value:
        """Room on the stack, for as long as the function runs."""
        slot = self._entry.alloca(kind)
        slot.align, slot.type = CACHE_LINE, POINTER
        return Value(self, slot)

    def stack(self, size: int) -> Value:
        return self.allocate(ir.ArrayType(I8, size))

    def call(self, callee: "str | Value", result: ir.Type, *arguments: Value) -> Value:
        """Call an intrinsic, another kernel or a C function by name, or a function pointer."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        if isinstance(callee, str):
            target = self.module.globals.get(callee) or ir.Function(self.module, signature, callee)
        else:
            target = callee.pointing_to(signature)
        return Value(self, self.builder.call(target, [argument.raw for argument in arguments]))

    def assembly(self, text: str, constraints: str, result: ir.Type, *arguments: Value) -> Value:
        """Inline assembly, which stays where it is written."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return Value(self, self.builder.asm(signature, text, constraints, [value.raw for value in arguments], True))

    def finish(self, result: Value | None = None) -> None:
        """Return from the function."""
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.raw)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)

    def either(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        """Gives two contexts: one for when the condition holds, and one for when it does not."""
        return self.builder.if_else(condition.raw)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextlib.contextmanager
    def loop(self, stop: Value | int, *, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(self.value(start))
        with self.repeat(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step
