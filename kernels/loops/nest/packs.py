"""Arrays whose elements take turns in memory, as x, y and z do: whole loads, and then shuffles.

A shuffle stays within 16 bytes, so each 16 bytes of a vector come from their own stretch of memory.
"""

from collections.abc import Callable, Sequence
from functools import reduce

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.dtypes import U8
from jitgen.simd import transfer
from jitgen.simd.vectors import Vec, Vectors

_ZERO_BYTE = 0x80  # as an index for PSHUFB


def unpack(asm: Assembler, first: Memory, count: int, lanes: int, size: int) -> list[Vec]:
    """The bytes of each of `count` arrays, which has `lanes` elements of this size."""
    part = min(16, lanes * size)

    def load(place: Memory, nbytes: int) -> Vec:
        if nbytes == part:
            return Vec(Vectors(asm, U8, 16), transfer.load(asm, place, part, 1, None))
        halves = (load(place + half * count * nbytes // 2, nbytes // 2) for half in range(2))
        return Vectors(asm, U8, nbytes).join(*halves)

    def origin(array: int, byte: int) -> tuple[int, int]:
        return divmod((byte // size * count + array) * size + byte % size, part)

    return _shuffled([load(first + n * part, lanes * size) for n in range(count)], part, origin)


def pack(asm: Assembler, first: Memory, arrays: Sequence[Vec], lanes: int, size: int) -> None:
    """The reverse of `unpack`."""
    count, part = len(arrays), min(16, lanes * size)

    def store(place: Memory, value: Vec) -> None:
        if value.v.width == 16:
            transfer.store(asm, place, value.register, part, 1, None)
            return
        for n, half in enumerate(value.v.halves(value)):
            store(place + n * count * half.v.width, half)

    def origin(piece: int, byte: int) -> tuple[int, int]:
        lane, array = divmod((piece * part + byte) // size, count)
        return array, lane * size + byte % size

    for n, piece in enumerate(_shuffled(arrays, part, origin)):
        store(first + n * part, piece)


def _shuffled(
    sources: Sequence[Vec], part: int, origin: Callable[[int, int], tuple[int, int]]
) -> list[Vec]:
    """As many results. `origin(result, byte)` gives the source, and the byte in that."""
    v, results = sources[0].v, []
    for result in range(len(sources)):
        origins, picked = [origin(result, byte) for byte in range(part)], []
        for n in sorted({source for source, _ in origins}):
            order = [byte if source == n else _ZERO_BYTE for source, byte in origins]
            picked.append(v.op("PSHUFB", sources[n], v.table(order * (v.width // part), "order")))
        results.append(reduce(Vec.__or__, picked))
    return results
