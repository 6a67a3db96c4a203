"""The GEMM's operand formats: how each type of weights is stored, loaded and multiplied."""

from collections.abc import Callable
from typing import NamedTuple

from jitgen.dtypes import BF16, F16, F32, S8, S16, S32, U8, DType
from jitgen.isa import Isa
from jitgen.simd.vectors import Vec

MultiplyAdd = Callable[[Vec, Vec, Vec], None]  # adds a left operand times weights to the sums

# What int16 saves on so many columns pays for scaling a row, on so much depth for scaling its sums,
# and on so many multiply-adds for finding its step.
_SCALING_COLUMNS, _SCALING_DEPTH, _STEP_MACS = 16, 12, 1500
_UNCACHED_WEIGHT_BYTES = 2**20


def _instruction(mnemonic: str) -> MultiplyAdd:
    return lambda total, factor, weights: total.v.asm.emit(mnemonic, total, factor, weights)


def _add_int16_pairs(total: Vec, factor: Vec, weights: Vec) -> None:
    if total.v.isa.vnni:
        total.v.asm.VPDPWSSD(total, factor, weights)
    else:
        total += total.v.op("PMADDWD", factor, weights)


class OperandTypes(NamedTuple):
    weights: DType  # as packed
    loaded: DType  # the weights in a register
    left: DType  # the other operand
    sums: DType
    group: int  # values along the depth that share a lane
    multiply_add: MultiplyAdd
    needs_temporary: bool = False  # a register that the tile cannot use for sums
    runs_on: Callable[[Isa], bool] = lambda _: True


# For each type of weights, the fastest comes first. VPMADDUBSW would saturate, so without VNNI
# int8 is multiplied as 16-bit pairs.
# fmt: off
OPERAND_TYPES = (
    OperandTypes(F32,  F32,  F32,  F32, 1, Vec.add_product),
    OperandTypes(F16,  F32,  F32,  F32, 1, Vec.add_product),
    OperandTypes(BF16, BF16, BF16, F32, 2, _instruction("VDPBF16PS"), True, lambda isa: isa.bf16),
    OperandTypes(BF16, BF16, F32,  F32, 2, Vec.add_product, True),
    OperandTypes(S16,  S16,  S16,  S32, 2, _add_int16_pairs, True),
    OperandTypes(S8,   S8,   U8,   S32, 4, _instruction("VPDPBUSD"), False, lambda isa: isa.vnni),
    OperandTypes(S8,   S16,  S16,  S32, 2, _add_int16_pairs, True),
)
# fmt: on
_BY_OPERANDS = {(types.weights, types.left): types for types in OPERAND_TYPES}


class Format(NamedTuple):
    """A row of `OPERAND_TYPES`, with the size of a tile on one ISA.

    Packed weights are `[depth / group][column][group]`, with zeros to fill the last group.
    """

    weights: DType
    left: DType
    width: int  # bytes of a vector
    rows: int  # of a full tile
    vectors: int  # across a full tile

    @property
    def types(self) -> OperandTypes:
        return _BY_OPERANDS[self.weights, self.left]

    @property
    def sums(self) -> DType:
        return self.types.sums

    @property
    def is_scaled(self) -> bool:
        """Whether both operands stand for float32 values, as `scaling` stores them."""
        return self.weights == S16

    @property
    def in_float32(self) -> "Format":
        """The same tile, for float32 operands."""
        return self._replace(weights=F32, left=F32)

    @property
    def group(self) -> int:
        return self.types.group

    @property
    def lanes(self) -> int:
        return self.width // 4

    @property
    def columns(self) -> int:
        """The columns of a full tile."""
        return self.vectors * self.lanes

    @property
    def vector_bytes(self) -> int:
        """The packed bytes of one vector of columns, for one group."""
        return self.lanes * self.group * self.weights.size

    @property
    def left_bytes(self) -> int:
        """The bytes of one group of the left operand."""
        return self.group * self.left.size


def int16_pays(depth: int, columns: int, isa: Isa, *, weights_are_packed: bool = True) -> bool:
    """Whether a product is faster in scaled int16 than in float32, for few rows and for many.

    Without packed weights, both operands are scaled for each product.
    """
    if not isa.vnni and (isa.avx512 or (isa.avx and not isa.avx2)):
        # These multiply no more int16 values a cycle than floats, and gain only in reading them.
        return weights_are_packed and depth * columns * F32.size >= _UNCACHED_WEIGHT_BYTES
    overhead = _SCALING_COLUMNS * depth + _SCALING_DEPTH * columns + _STEP_MACS
    return overhead * (1 if weights_are_packed else 3) < depth * columns


def format_for(weights: DType, isa: Isa, *, signed: bool = False) -> Format:
    """The fastest format. Beside int8 weights, the left operand is 0 to 255 unless `signed`."""
    for types in OPERAND_TYPES:
        if types.weights == weights and types.runs_on(isa) and not (signed and types.left == U8):
            width = isa.vector_bytes if types.sums.is_float or isa.avx2 else 16
            is_tight = types.needs_temporary or not isa.avx2
            rows, vectors = (6, 4) if isa.avx512 else (6, 2) if is_tight else (4, 3)
            return Format(weights, types.left, width, rows, vectors)
    known = dict.fromkeys(types.weights.name for types in OPERAND_TYPES)
    raise TypeError(f"weights must be one of {', '.join(known)}; got {weights}")
