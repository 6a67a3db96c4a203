"""How a graph's elements are held in registers, moved and converted, whatever their types.

Throughout, `v` has the graph's widest type, and says how many elements a step works on. Narrower
types fill the start of a register. Half types are float32 lanes that hold only their values, and
truth values are masks, as wide as the lanes that were compared.
"""

from collections.abc import Iterable

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.dtypes import BOOL, F32, F64, U8, DType
from jitgen.expr.graph import Node, ordered
from jitgen.simd import casts, conversion
from jitgen.simd.vectors import Mask, Vec, Vectors

Elements = Vec | Mask


def lane_type(dtype: DType) -> DType:
    return F32 if dtype.is_half else U8 if dtype == BOOL else dtype


def vectors_for(asm: Assembler, roots: Iterable[Node]) -> Vectors:
    """The `v` with which these graphs take the most elements at once."""
    lane_types = (lane_type(node.dtype) for node in ordered(roots))
    return Vectors(asm, max(lane_types, key=lambda dtype: dtype.size))


def load(v: Vectors, source: Memory, dtype: DType) -> Elements:
    """In memory, a truth value is a byte, which is true unless it is zero."""
    lanes = v.holding(lane_type(dtype))
    return lanes.load(source) != 0 if dtype == BOOL else lanes.load(source, dtype)


def broadcast(v: Vectors, source: Memory, dtype: DType) -> Elements:
    lanes = v.holding(lane_type(dtype))
    return lanes.broadcast(source) != 0 if dtype == BOOL else lanes.broadcast(source, dtype)


def store(v: Vectors, target: Memory, value: Elements, dtype: DType) -> None:
    lanes = v.holding(lane_type(dtype))
    lanes.store(target, as_numbers(value, lanes), U8 if dtype == BOOL else dtype)


def as_numbers(value: Elements, lanes: Vectors) -> Vec:
    """Truth values as ones and zeros. Numbers stay as they are."""
    if isinstance(value, Vec):
        return value
    mask = casts.cast_mask(value, lanes)
    return lanes.where(mask, 1, 0) if lanes.isa.avx512 else Vec(lanes, mask.operand) & 1


def convert(v: Vectors, value: Elements, dtype: DType) -> Elements:
    """`astype`."""
    lanes = v.holding(lane_type(dtype))
    if isinstance(value, Mask):
        return as_numbers(value, lanes)
    if dtype == BOOL:
        return value != 0
    if dtype.is_half and value.v.dtype == F64:  # rounded once
        return conversion.widen(lanes, conversion.narrow(value, dtype), dtype)
    return rounded(casts.cast(value, lanes), dtype)


def reinterpret(v: Vectors, value: Elements, source: DType, target: DType) -> Elements:
    """`view`."""
    if BOOL in (source, target):
        return convert(v, value, target)
    assert isinstance(value, Vec)
    lanes = v.holding(lane_type(target))
    raw = conversion.narrow(value.copy(), source) if source.is_half else value.operand
    return conversion.widen(lanes, raw, target) if target.is_half else Vec(lanes, raw)


def rounded(value: Vec, dtype: DType) -> Vec:
    return conversion.round_to(value, dtype) if dtype.is_half else value
