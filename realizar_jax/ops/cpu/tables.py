"""Looking up constant tables from registers of 32-bit lanes."""

from collections.abc import Sequence

from realizar_jax.ops.cpu.emit import I8, I16, I32, Value, vector

_SHUFFLE_BYTES = 16
_PERMUTE_ENTRIES = 64


def look_up_bytes(table: Sequence[int], indices: Value) -> Value:
    """Each byte's entry in a table of up to 16."""
    code, lanes = indices.code, 4 * indices.lanes
    repeated = [table[lane % _SHUFFLE_BYTES % len(table)] for lane in range(lanes)]
    name = "llvm.x86.avx512.pshuf.b.512" if indices.lanes == 16 else "llvm.x86.avx2.pshuf.b"
    return code.call(name, vector(I8, lanes), code.value(repeated, vector(I8, lanes)), indices.view(I8)).view(I32)


def look_up_halves(table: Sequence[int], indices: Sequence[Value]) -> list[Value]:
    """Each lane's 16-bit entry in a table of 128, 256, 512 or so on, for an even number of vectors.

    AVX-512 permutes its way through the whole table, two indices a lane, in fewer cycles than it takes to gather.
    """
    if indices[0].lanes == 8:
        return [_gather(table, index) for index in indices]
    pairs = [(low | high << 16).view(I16) for low, high in zip(indices[::2], indices[1::2], strict=True)]
    return [half for pair in _permute(table, pairs) for half in (pair.view(I32) & 0xFFFF, pair.view(I32) >> 16)]


def _gather(table: Sequence[int], index: Value) -> Value:
    code = index.code
    nothing, every_lane, stride = code.value(0, index.type), code.value(-1, index.type), code.value(4, I8)
    return code.call(
        "llvm.x86.avx2.gather.d.d.256", index.type, nothing, code.table(table, I32), index, every_lane, stride
    )


def _permute(table: Sequence[int], indices: list[Value]) -> list[Value]:
    """Without the pins, LLVM adds a blend for each permute, loads the table for each index, and spills."""
    code, lanes = indices[0].code, indices[0].lanes
    address = code.table(table, I16)
    sides = [code.pin(index & _PERMUTE_ENTRIES) for index in indices]
    masks = {start: [side.equals(start) for side in sides] for start in (0, _PERMUTE_ENTRIES)}

    def permute(start: int, chosen: list[Value], found: list[Value]) -> list[Value]:
        first, second = (code.pin((address + 2 * entry).load(I16, lanes)) for entry in (start, start + lanes))
        entries = (code.call("llvm.x86.avx512.vpermi2var.hi.512", index.type, first, index, second) for index in found)
        return list(map(Value.select, chosen, entries, found))

    def search(start: int, size: int) -> list[Value]:
        middle = size // 2
        if middle == _PERMUTE_ENTRIES:  # The first masked permute leaves the other lanes' indices for the second.
            return permute(start + middle, masks[middle], permute(start, masks[0], indices))
        halves = zip(indices, search(start, middle), search(start + middle, middle), strict=True)
        return [code.pin((index & middle).equals(0).select(lower, upper)) for index, lower, upper in halves]

    return search(0, len(table))
