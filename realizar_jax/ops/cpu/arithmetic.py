"""What it takes to multiply a group of 32 activations by 32 columns of weights, and the ways to do so in floats.

Each way says how a token's group is stored as a *record*, which *operands* it unpacks from a panel, and how the two
meet. Every row sums its groups in order whatever the tile, so a result does not depend on the other tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from realizar_jax.ops.cpu import maths
from realizar_jax.ops.cpu.emit import F32, I32, Value, Variable
from realizar_jax.ops.cpu.isa import InstructionSet
from realizar_jax.ops.cpu.panel_block import PanelBlock
from realizar_jax.ops.options import ACTIVATION_GROUP as GROUP
from realizar_jax.ops.options import Rounding
from realizar_jax.weights.codes import Place
from realizar_jax.weights.formats import Format

type Method = Rounding | Literal["int8 as words", "int8 by Winograd"]
type Operand = tuple[str, int]
"""A kind, and a column within the group."""
type Fetch = Callable[[Operand], list[Value]]
"""Gives an operand for each vector of rows in the tile."""
type Totals = Sequence[Sequence[Variable]]
"""The sums so far, for each token and vector of rows."""


@dataclass(frozen=True)
class Arithmetic(ABC):
    isa: InstructionSet
    method: Method
    is_worth_staging: ClassVar[bool] = True
    """Whether many tokens should share weights that are unpacked into a buffer."""

    @property
    @abstractmethod
    def record_bytes(self) -> int: ...

    @property
    def largest_tile(self) -> int:
        return self.isa.float_tile

    def tokens_at_once(self, format: Format) -> int:
        return self.largest_tile

    def keeps_totals_in_memory(self, tokens: int) -> bool:
        return False

    @abstractmethod
    def write_record(self, record: Value, activations: Value) -> None: ...

    @abstractmethod
    def operands(self, format: Format) -> list[Operand]: ...

    @abstractmethod
    def unpack(self, block: PanelBlock, kind: str, column: Place) -> Value: ...

    @abstractmethod
    def accumulate(self, format: Format, totals: Totals, fetch: Fetch, records: Sequence[Value]) -> None: ...


class FloatArithmetic(Arithmetic):
    record_bytes = 4 * GROUP

    def write_record(self, record: Value, activations: Value) -> None:
        if self.method == "bfloat16":
            activations = maths.narrow(activations, "bfloat16").to(I32) << 16
        record.store(activations)

    def operands(self, format: Format) -> list[Operand]:
        return [("value", column) for column in range(GROUP)]

    def unpack(self, block: PanelBlock, kind: str, column: Place) -> Value:
        return block.value(column)

    def accumulate(self, format: Format, totals: Totals, fetch: Fetch, records: Sequence[Value]) -> None:
        for index, operand in enumerate(self.operands(format)):
            weights = fetch(operand)
            for record, sums in zip(records, totals, strict=True):
                activation = self.isa.broadcast(record, index, F32)
                for weight, total in zip(weights, sums, strict=True):
                    total.value = self._add_product(total.value, weight.view(F32), activation)

    def _add_product(self, total: Value, weights: Value, activations: Value) -> Value:
        return weights.fma(activations, total)


class Bfloat16Arithmetic(FloatArithmetic):
    """Two columns an instruction."""

    record_bytes = 2 * GROUP

    def write_record(self, record: Value, activations: Value) -> None:
        record.store(maths.narrow(activations, "bfloat16"))

    def operands(self, format: Format) -> list[Operand]:
        return [("pair", column) for column in range(0, GROUP, 2)]

    def unpack(self, block: PanelBlock, kind: str, column: Place) -> Value:
        return block.load(2 * column)

    def _add_product(self, total: Value, weights: Value, activations: Value) -> Value:
        return self.isa.bfloat16_dot(total, weights, activations)
