"""Loading and storing an operand's elements, however it lies under the lanes."""

from collections.abc import Callable, Sequence
from functools import partial

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import BOOL, U8
from jitgen.expr import elements
from jitgen.expr.elements import Elements
from jitgen.kernels.loops.nest import packs
from jitgen.kernels.loops.nest.config import Operand, Role
from jitgen.kernels.loops.strided import Stride, copy_element, gather
from jitgen.simd import conversion
from jitgen.simd.loops import Array, Span
from jitgen.simd.vectors import Vec, Vectors


class Access:
    """An operand at its current address. `stride` is along the lanes, unless they have no gaps."""

    def __init__(self, asm: Assembler, operand: Operand, address: Int, stride: Memory | None):
        self._asm, self._operand, self._address, self._stride = asm, operand, address, stride
        self._dtype, self._size = operand.variable.dtype, operand.stored.size

    def broadcast(self, v: Vectors) -> Elements:
        """The first element, in every lane."""
        if self._operand.role is not Role.ARRAY:
            return v.holding(self._dtype).broadcast(self._address)
        if self._operand.stored == self._dtype:
            return elements.broadcast(v, self._address.at(), self._dtype)
        return v.holding(self._dtype).broadcast(self._address.at(), self._operand.stored)

    def loads(self, spans: Sequence[Span]) -> list[Callable[[], Elements]]:
        """What emits each span's load. The part that they share is emitted now."""
        if not self.counts_lanes:
            return [partial(self._load, span) for span in spans]
        first, numbers = self.lane_numbers(spans)
        return [partial(first.__add__, each) for each in numbers]

    @property
    def counts_lanes(self) -> bool:
        return self._operand.role is not Role.ARRAY and self._stride is None

    def lane_numbers(self, spans: Sequence[Span]) -> tuple[Vec, list[Vec]]:
        """A counter's first value in every lane, and the constants that each span adds to it."""
        lanes = spans[0].v.holding(self._dtype)
        numbers = (range(span.ahead, span.ahead + lanes.lanes) for span in spans)
        tables = [lanes.table(each, "lane_numbers") for each in numbers]
        return lanes.broadcast(self._address + spans[0].index), tables

    def load_pack(self, span: Span, count: int) -> list[Elements]:
        """Of the pack that starts with this operand. All lanes must be active."""
        raws = packs.unpack(self._asm, self._in_pack(span, count), count, span.v.lanes, self._size)
        return [self._unpacked(span.v, raw) for raw in raws]

    def store_pack(self, span: Span, values: Sequence[Elements]) -> None:
        v, stored = span.v, self._operand.stored
        lanes = v.holding(elements.lane_type(self._dtype))
        raw = Vectors(self._asm, U8, max(16, v.lanes * self._size))
        numbers = (Vec(lanes, elements.as_numbers(value, lanes).register) for value in values)
        narrowed = (conversion.narrow(each, U8 if stored == BOOL else stored) for each in numbers)
        arrays = [Vec(raw, register.resized(raw.width)) for register in narrowed]
        packs.pack(self._asm, self._in_pack(span, len(values)), arrays, v.lanes, self._size)

    def _in_pack(self, span: Span, count: int) -> Memory:
        return self._address.at(span.index * count, self._size) + span.ahead * count * self._size

    def _load(self, span: Span) -> Elements:
        asm, v, size = self._asm, span.v, self._size
        if self._operand.role is not Role.ARRAY:
            return self._count(span)
        if self._stride is None:
            return self._read(v, span.place(Array(self._address, self._operand.stored)))
        first, stride = self._first(span)
        if v.tail is None:
            raw = gather(asm, Stride(asm, stride).places(first.at(), v.lanes), v.lanes, size)
            return self._unpacked(v, raw)
        buffer = asm.local(v.width)
        asm.simd("MOVAPS", buffer, v.zeros())
        for lane in asm.range(0, v.tail.count, name="gather"):
            copy_element(asm, asm.address_of(buffer).at(lane, size), first.at(), size)
            first += stride
        return self._read(v.first(v.lanes), buffer)

    def store(self, span: Span, value: Elements) -> None:
        asm, v, size = self._asm, span.v, self._size
        if self._stride is None and not (v.tail and size > v.dtype.size):
            self._write(v, span.place(Array(self._address, self._operand.stored)), value)
            return
        buffer, (first, stride) = asm.local(max(16, v.lanes * size)), self._first(span)
        self._write(v.first(v.lanes), buffer, value)
        if v.tail is None:
            for lane, place in enumerate(Stride(asm, stride).places(first.at(), v.lanes)):
                copy_element(asm, place, buffer + lane * size, size)
            return
        for index in asm.range(0, v.tail.count, name="scatter"):
            copy_element(asm, first.at(), asm.address_of(buffer).at(index, size), size)
            first += stride

    def _first(self, span: Span) -> tuple[Int, Int]:
        stride = self._asm.integer(self._size if self._stride is None else self._stride)
        first = stride * (span.index + span.ahead)
        first += self._address
        return first, stride

    def _count(self, span: Span) -> Vec:
        lanes = span.v.holding(self._dtype)
        first, stride = self._first(span)
        numbers = lanes.table(range(lanes.lanes), "lane_numbers")
        return lanes.broadcast(first) + lanes.broadcast(stride) * numbers

    def _read(self, v: Vectors, source: Memory) -> Elements:
        if self._operand.stored == self._dtype:
            return elements.load(v, source, self._dtype)
        return v.holding(self._dtype).load(source, self._operand.stored)

    def _write(self, v: Vectors, target: Memory, value: Elements) -> None:
        if self._operand.stored == self._dtype:
            elements.store(v, target, value, self._dtype)
            return
        assert isinstance(value, Vec)
        if self._size <= self._dtype.size:
            v.holding(self._dtype).store(target, value, self._operand.stored)
        elif self._size <= v.dtype.size:
            elements.store(
                v, target, elements.convert(v, value, self._operand.stored), self._operand.stored
            )
        else:
            wide = v.of(self._operand.stored)
            v.store(slot := self._asm.local(v.width), value)
            for half in range(2):
                wide.store(
                    target + half * v.width, wide.load(slot + half * v.width // 2, self._dtype)
                )

    def _unpacked(self, v: Vectors, raw: Vec) -> Elements:
        lanes, stored = v.holding(elements.lane_type(self._dtype)), self._operand.stored
        if stored in (lanes.dtype, BOOL):
            value = Vec(lanes, raw.operand)
            return value != 0 if stored == BOOL else value
        return conversion.widen(lanes, raw.register, stored)
