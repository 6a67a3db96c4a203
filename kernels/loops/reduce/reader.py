"""Reading the source: any type, byte order and stride, as lanes of partial results."""

from collections.abc import Iterator

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F64, U8, DType
from jitgen.kernels.loops.reduce.config import ReduceConfig
from jitgen.kernels.loops.reduce.states import State, lift
from jitgen.simd import conversion, transfer
from jitgen.simd.vectors import Vec, Vectors

_INSERT = {1: "PINSRB", 2: "PINSRW", 4: "INSERTPS"}


class Stride:
    """Addresses a run-time distance apart, four to a base register."""

    def __init__(self, asm: Assembler, stride: Int) -> None:
        self._asm, self.stride, self._triple = asm, stride, stride * 3

    def places(self, first: Memory, count: int) -> list[Memory]:
        stride = self.stride
        places: list[Memory] = []
        for _ in range(0, count, 4):
            start = self._asm.address_of(first)
            places += start.at(), start.at(stride), start.at(stride, 2), start.at(self._triple)
            first = start.at(stride, 4)
        return places[:count]


class Reader:
    """Loads `lanes` elements that lie `stride` bytes apart. It never touches a byte between."""

    def __init__(self, v: Vectors, config: ReduceConfig, lanes: int, stride: Integer) -> None:
        self.v, self.lanes, self.stride = v, lanes, stride
        self._elements, self._reducer = config.elements, config.reducer
        self._apart = Stride(v.asm, stride) if isinstance(stride, Int) and lanes > 1 else None

    def read(self, place: Memory) -> State:
        size, words = self._elements.dtype.size, self._reducer.element_words
        return lift(self._reducer, tuple(self._load(place + word * size) for word in range(words)))

    def read_all(self, places: list[Memory]) -> list[State]:
        """A costly reducer is a long dependency chain, so the chains are interleaved."""
        turns = self.v.asm.interleaved(places) if self._reducer.costly else places
        return [self.read(place) for place in turns]

    def _load(self, place: Memory) -> Vec:
        v, dtype = self.v, self._elements.dtype
        packed = Vectors(v.asm, U8, max(16, self.lanes * dtype.size))
        if self._apart:
            raw = self._gather(packed, iter(self._apart.places(place, self.lanes)))
        else:
            raw = Vec(packed, transfer.load(v.asm, place, self.lanes, dtype.size, None))
        if self._elements.swapped:
            order = [(byte % 16) ^ (dtype.size - 1) for byte in range(packed.width)]
            raw = packed.op("PSHUFB", raw, packed.table(order, "swap_bytes"))
        if self._elements.boolean:
            raw = packed.minimum(raw, 1)
        return _as_lanes(v, raw, dtype)

    def _gather(self, packed: Vectors, places: Iterator[Memory]) -> Vec:
        asm, size = packed.asm, self._elements.dtype.size
        if packed.width > 16:
            half = packed.fitting(16)
            return packed.join(self._gather(half, places), self._gather(half, places))
        result = Vec(packed, transfer.load(asm, next(places), 1, size, None))
        operands = [result] * (2 if asm.isa.avx else 1)
        for lane in range(1, min(self.lanes, 16 // size)):
            place = next(places).sized(size)
            if size == 8:
                asm.simd("MOVHPS", *operands, place)
            else:
                asm.simd(_INSERT[size], *operands, place, lane << 4 if size == 4 else lane)
        return result


def _as_lanes(v: Vectors, raw: Vec, dtype: DType) -> Vec:
    if dtype.size == v.dtype.size and dtype.is_float == v.dtype.is_float:
        return Vec(v, raw.operand)
    if v.dtype.is_float or not dtype.is_float:
        return conversion.widen(v, raw.register, dtype)
    doubles = v.of(F64)  # a float becomes an integer as in C: towards zero
    whole = doubles.unary(
        "RNDSCALEPD" if v.isa.avx512 else "ROUNDPD", _as_lanes(doubles, raw, dtype), 11
    )
    return conversion.integer_from_double(whole, v.dtype).view(v.dtype)
