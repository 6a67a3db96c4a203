"""Lanes whose elements lie a run-time distance apart. No byte between them is touched."""

from collections.abc import Iterator

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import U8
from jitgen.simd import transfer
from jitgen.simd.vectors import Vec, Vectors

_INSERT = {1: "PINSRB", 2: "PINSRW", 4: "INSERTPS"}


class Stride:
    """Addresses a run-time distance apart, four to a base register."""

    def __init__(self, asm: Assembler, stride: Int) -> None:
        self._asm, self.stride, self._triple = asm, stride, stride * 3

    def places(self, first: Memory, count: int) -> Iterator[Memory]:
        stride = self.stride
        for done in range(0, count, 4):
            start = self._asm.address_of(first)
            four = start.at(), start.at(stride), start.at(stride, 2), start.at(self._triple)
            yield from four[: count - done]
            first = start.at(stride, 4)


def gather(asm: Assembler, places: Iterator[Memory], lanes: int, size: int) -> Vec:
    """The bytes of so many elements of this size, side by side."""
    packed = Vectors(asm, U8, max(16, lanes * size))
    if packed.width > 16:
        return packed.join(*(gather(asm, places, lanes // 2, size) for _ in range(2)))
    result = Vec(packed, transfer.load(asm, next(places), 1, size, None))
    operands = [result] * (2 if asm.isa.avx else 1)
    for lane in range(1, lanes):
        place = next(places).sized(size)
        if size == 8:
            asm.simd("MOVHPS", *operands, place)
        else:
            asm.simd(_INSERT[size], *operands, place, lane << 4 if size == 4 else lane)
    return result


def copy_element(asm: Assembler, target: Memory, source: Memory, size: int) -> None:
    element = asm.integer()
    asm.emit("MOV" if size >= 4 else "MOVZX", element.low(max(4, size)), source.sized(size))
    asm.MOV(target, element.low(size))
