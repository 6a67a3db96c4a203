"""Reading the source: any type, byte order and stride, as lanes of partial results."""

from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F64, U8, DType
from jitgen.kernels.loops.reduce.config import ReduceConfig
from jitgen.kernels.loops.reduce.states import State, lift
from jitgen.kernels.loops.strided import Stride, gather
from jitgen.simd import conversion, transfer
from jitgen.simd.vectors import Vec, Vectors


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
            raw = gather(v.asm, self._apart.places(place, self.lanes), self.lanes, dtype.size)
        else:
            raw = Vec(packed, transfer.load(v.asm, place, self.lanes, dtype.size, None))
        if self._elements.swapped:
            order = [(byte % 16) ^ (dtype.size - 1) for byte in range(packed.width)]
            raw = packed.op("PSHUFB", raw, packed.table(order, "swap_bytes"))
        if self._elements.boolean:
            raw = packed.minimum(raw, 1)
        return _as_lanes(v, raw, dtype)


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
