"""The forward pass's matrix products: their weights, their operands' formats and their scratch."""

from typing import NamedTuple

from jitgen.asm.arguments import layout, offset_of
from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import S8, DType
from jitgen.kernels.gemm import scaling
from jitgen.kernels.gemm.formats import format_for
from jitgen.kernels.gemm.multiplication import Multiplication, Rows, Upcoming
from jitgen.kernels.rnn import batch
from jitgen.kernels.rnn.arguments import CellEntry, ProductEntry, unscaled_stride
from jitgen.kernels.rnn.config import CellConfig, Product
from jitgen.simd.loops import Array, Span
from jitgen.simd.vectors import Vec


class Entry(NamedTuple):
    """A `CellEntry` or a `ProductEntry`, as the kernel reads it."""

    asm: Assembler
    fields: type
    offset: int = 0

    def field(self, name: str) -> Memory:
        return self.asm.args.weights.at(self.offset + offset_of(self.fields, name))

    def quantised(self, value: Vec) -> Vec:
        """Not yet rounded. The operations are unfused, so that all ISAs round alike."""
        scale, shift = (value.v.broadcast(self.field(name)) for name in ("scale", "shift"))
        return value * scale + shift


class ForwardProduct:
    """`sums = operands @ weights + bias`, on `count` rows of scratch from `start` to `end`.

    A row of the operand is written by `store`, and then needs `pad` once and `scale` each time.
    """

    def __init__(
        self,
        asm: Assembler,
        cell: CellConfig,
        product: Product,
        activations: DType | None,
        start: Int,
        count: Int,
    ) -> None:
        self._asm, self._activations, self.name = asm, activations, product.name
        self._format = format_for(cell.weights, asm.isa)
        self.matrix = matrix = cell.matrix(product, asm.isa)
        earlier_entries = cell.products.index(product) * layout(ProductEntry).size
        self._entry = Entry(asm, ProductEntry, layout(CellEntry).size + earlier_entries)

        stride = unscaled_stride(matrix) or matrix.left_stride
        self.operands = self._left = Rows(start, stride, self._format.left)
        if matrix.format.is_scaled:
            after_floats = self.operands.row(count).address
            self._left = Rows(after_floats, matrix.left_stride, matrix.format.left)
        self.sums = Rows(self._left.row(count).address, matrix.sums_stride)
        self.end = self.sums.row(count).address

    def store(self, span: Span, row: Array, value: Vec, *, is_quantised: bool = False) -> None:
        activations, v = self._activations, span.v
        if activations is None:
            batch.store_operand(span, row, value, self._format)
            return
        if not is_quantised:
            value = v.where(v.is_nan(value), 0, v.round(self._entry.quantised(value)))
            value = v.clamp(value, *activations.limits)
        span.store(row, value + 128 if activations == S8 else value)  # the GEMM takes u8

    def pad(self, row: Array) -> None:
        batch.end_operand(self._asm, row, self.matrix.depth, self._format)

    def scale(self, index: Int) -> None:
        if self.matrix.format.is_scaled:
            source, left = self.operands.row(index), self._left.row(index)
            scaling.scale_row(self._asm, self.matrix, source, left.address)

    def multiplication(self, upcoming: Upcoming | None) -> Multiplication:
        weights, bias = (self._asm.integer(self._entry.field(f)) for f in ("weights", "bias"))
        scales = self._activations and self._asm.integer(self._entry.field("column_scales"))
        return Multiplication(
            self.matrix, self._left, weights, self.sums, bias, scales, upcoming=upcoming
        )
