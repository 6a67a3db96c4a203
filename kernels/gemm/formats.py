"""The GEMM's operand formats: how each type of weights is stored, loaded and multiplied."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jitgen.dtypes import BF16, F16, F32, S8, S16, S32, U8, DType
from jitgen.isa import Isa

if TYPE_CHECKING:
    from jitgen.simd.vectors import Vec

# Adds a left operand times some vectors of weights to as many sums.
MultiplyAdd = Callable[[Sequence["Vec"], "Vec", Sequence["Vec"]], None]

# What int16 saves on so many columns pays for scaling a row, on so much depth for scaling its sums,
# and on so many multiply-adds for finding its step.
_SCALING_COLUMNS, _SCALING_DEPTH, _STEP_MACS = 16, 12, 1500
_UNCACHED_WEIGHT_BYTES = 2**19  # a layer has two such matrices, and these CPUs 1 MB of L2


def _add_floats(sums: Sequence[Vec], factor: Vec, weights: Sequence[Vec]) -> None:
    for total, vector in zip(sums, weights, strict=True):
        total.add_product(factor, vector)


def _instruction(mnemonic: str) -> MultiplyAdd:
    def multiply_add(sums: Sequence[Vec], factor: Vec, weights: Sequence[Vec]) -> None:
        for total, vector in zip(sums, weights, strict=True):
            total.v.asm.emit(mnemonic, total, total.v.value(factor), vector)

    return multiply_add


def _add_int16_pairs(sums: Sequence[Vec], factor: Vec, weights: Sequence[Vec]) -> None:
    if factor.v.isa.vnni:
        _instruction("VPDPWSSD")(sums, factor, weights)
        return
    # In this order fewer additions take a multiplier's pipe, which is 5% faster on Zen 3.
    products = [t.v.op("PMADDWD", factor, vector) for t, vector in zip(sums, weights, strict=True)]
    for total, product in zip(sums, products, strict=True):
        total += product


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
    OperandTypes(F32,  F32,  F32,  F32, 1, _add_floats),
    OperandTypes(F16,  F32,  F32,  F32, 1, _add_floats),
    OperandTypes(BF16, BF16, BF16, F32, 2, _instruction("VDPBF16PS"), True, lambda isa: isa.bf16),
    OperandTypes(BF16, BF16, F32,  F32, 2, _add_floats, True),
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
    def in_float32(self) -> Format:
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
    if isa.avx and not isa.avx2:  # whose integer vectors are half as wide
        return False
    if isa.avx512 and not isa.vnni:  # two instructions for an FMA's one: only reading gains
        return weights_are_packed and depth * columns * F32.size >= _UNCACHED_WEIGHT_BYTES
    overhead = _SCALING_COLUMNS * depth + _SCALING_DEPTH * columns + _STEP_MACS
    return overhead * (1 if weights_are_packed else 1.5) < depth * columns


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
