"""How a matrix of weights is packed for the GEMM tile, and what the kernel that packs it takes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jitgen.dtypes import F32
from jitgen.isa import CACHE_LINE
from jitgen.kernels.gemm.formats import Format

if TYPE_CHECKING:
    from jitgen.asm.assembler import Assembler
    from jitgen.asm.scalars import Int, Integer

GRADIENT_ROWS = 128  # whose weight gradient is usually summed in registers at a time
_SCALED_BLOCK_DEPTH = 512  # int16's error grows with its square root
_FLOAT_BLOCK_DEPTH = 1024  # a panel and many rows of this depth fit in the L2 cache
_BLOCK_ALIGNMENT = 16  # whole vectors, on every ISA


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def row_stride(nbytes: int) -> int:
    """An odd number of cache lines, so that successive rows fall in different cache sets."""
    return (round_up(nbytes, CACHE_LINE) // CACHE_LINE | 1) * CACHE_LINE


class Block(NamedTuple):
    """A run of a matrix's depth, which is packed and multiplied as a matrix of its own."""

    matrix: "Matrix"
    start: "Integer"  # in the depth
    offset: "Integer"  # bytes into the packed weights
    left_offset: "Integer"  # and into a row of the left operand


class Matrix(NamedTuple):
    """Weights packed in panels, each the right operand of one tile for a block of the depth.

    In a scaled format, a row of steps ends each panel, and one step each block of a left row.
    """

    format: Format
    depth: int
    columns: int

    @property
    def panels(self) -> int:
        return -(-self.columns // self.format.columns)

    @property
    def group_bytes(self) -> int:
        return self.format.vectors * self.format.vector_bytes

    @property
    def panel_bytes(self) -> int:
        """The depth is padded to whole vectors, which is how much is packed at a time."""
        groups = round_up(self.depth, self.format.lanes) // self.format.group
        return (groups + self.format.is_scaled * self.block_count) * self.group_bytes

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def left_step_offset(self) -> int:
        return round_up(self.depth, self.format.group) * self.format.left.size

    @property
    def left_bytes(self) -> int:
        return self.left_step_offset + self.format.is_scaled * self.block_count * F32.size

    @property
    def left_stride(self) -> int:
        return row_stride(self.left_bytes)

    @property
    def block_count(self) -> int:
        if self.format.is_scaled:
            return -(-self.depth // _SCALED_BLOCK_DEPTH)
        return -(-self.depth // _FLOAT_BLOCK_DEPTH) if self.format.group == 1 else 1

    def block(self, index: "Integer") -> Block:
        """The first block has what the others, which are alike, leave over."""
        depth = round_up(-(-self.depth // self.block_count), _BLOCK_ALIGNMENT)
        first = self._replace(depth=self.depth - (self.block_count - 1) * depth)
        if isinstance(index, int) and index == 0:
            return Block(first, 0, 0, 0)
        later, before = self._replace(depth=depth), index - 1
        return Block(
            later,
            before * later.depth + first.depth,
            before * later.nbytes + first.nbytes,
            before * later.left_bytes + first.left_bytes,
        )

    def blocks(self, asm: "Assembler") -> Iterator[Block]:
        """Generate a `for` body for the first block, and one for all the others."""
        yield self.block(0)
        if self.block_count > 1:
            yield from map(self.block, asm.range(1, self.block_count, name="blocks"))

    @property
    def sums_stride(self) -> int:
        """Of rows of results, which are written in whole vectors."""
        return row_stride(4 * self.columns)

    def panel_columns(self, asm: "Assembler", panel: "Int") -> Iterator[int]:
        """Generate a `for` body for each number of columns that a panel can have."""
        whole = self.format.columns
        last = self.columns - (self.panels - 1) * whole
        if last > whole - self.format.lanes // 2 or self.panels == 1:
            yield last if self.panels == 1 else whole
        else:
            for case in asm.switch(panel, (self.panels - 1, 0), "panel"):
                yield last if case else whole


class PackConfig(NamedTuple):
    format: Format
    columns_first: bool  # whether the source is [column][depth], or [depth][column]


class PackArguments(NamedTuple):
    """For one block of a matrix."""

    source: int
    source_stride: int
    target: int
    depth: int
    columns: int
    panel_bytes: int
    first_panel: int
    stop_panel: int
    stage: int  # of `staging_bytes`


def staging_bytes(block: Matrix) -> int:
    """Scaled weights come from float32, which is packed a panel at a time."""
    floats = block._replace(format=block.format.in_float32)
    return floats.panel_bytes if block.format.is_scaled else 0
