"""Weight gradients: `deltas.T @ operands`, as one GEMM over many rows.

The sums have the weights' own layout, `[column][depth]`, so a backward kernel adds straight to the
gradients. Where groups of rows each have their own sums, a last kernel totals them.

In a scaled format, the rows are the GEMM's depth, so they share their steps. Lest a loud operand
drown the others, each is normalised and its deltas grow to match. The biases' gradients are summed
in float32.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, DType
from jitgen.isa import CACHE_LINE, Isa
from jitgen.kernels.gemm import scaling
from jitgen.kernels.gemm.formats import Format
from jitgen.kernels.gemm.matrix import GRADIENT_ROWS, round_up
from jitgen.kernels.gemm.multiplication import Rows
from jitgen.kernels.gemm.tile import Operand, Tile, panel_tiles
from jitgen.kernels.system.team import Share
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vec, Vectors

_CACHED_SUMS_BYTES = 2**17
_MOST_FETCHED_ROWS = 8  # before one tile
_LEAST_STRIP = 24  # columns, among which a panel of the operands is shared
_UNROLL = 4  # rows in one trip of a tile
_STAGE_FROM_STRIDE = 2048  # rows further apart than this miss the TLB and defeat the prefetchers


def strip_columns(format: Format) -> int:
    """How many columns of the deltas are taken at a time: whole vectors, and whole tall tiles."""
    return math.lcm(format.lanes, 2 * format.rows, _LEAST_STRIP)


def packed_row_bytes(depth: int, format: Format) -> int:
    return round_up(4 * round_up(depth, format.columns), CACHE_LINE)


class PackedOperands(NamedTuple):
    """Panels of a tile's width, each with room for so many rows of `packed_row_bytes` in all.

    In a scaled format, a panel has a row of steps, and then rows of pairs.
    """

    format: Format
    depth: int
    address: Int
    capacity: Int

    @property
    def panels(self) -> int:
        return -(-self.depth // self.format.columns)

    def panel(self, level: Int) -> Rows:
        """The one that starts at this level of the depth."""
        return Rows(level * self.capacity * 4 + self.address, 4 * self.format.columns)

    def store_row(
        self, asm: Assembler, index: Int, source: Array, rounded: Callable[[Vec], Vec]
    ) -> None:
        """In float32."""
        columns, panel_bytes = self.format.columns, self.capacity * (4 * self.format.columns)
        values = source._replace(address=source.address.copy())
        packed = Array(index * (4 * columns) + self.address)
        for count, width in (self.depth // columns, columns), (1, self.depth % columns):
            with asm.repeat(count if width else 0, "operand_panels"):
                for span in spans(Vectors(asm), width, interleave=4):
                    span.store(packed, rounded(span.load(values)))
                values.address.set(values.address + 4 * columns)
                packed.address.set(packed.address + panel_bytes)

    def scale(self, asm: Assembler, normalised: Rows, count: Int, panels: Share) -> None:
        """Write some panels of a scaled format."""
        v, vectors = Vectors(asm, F32, self.format.width), self.format.vectors
        for panel in asm.range(*panels, name="operand_panels"):
            level = panel * self.format.columns
            source, steps = normalised.skip(level), self.panel(level)
            pairs = steps.after(1)
            scaling.scale_columns(
                v, source, count, vectors, pairs, steps.address, scaling.LEFT_NORM
            )


class Accumulation(NamedTuple):
    """Adds the terms of so many `rows` to the sums, a strip of the deltas' columns at a time."""

    format: Format
    depth: int
    columns: int
    d_weight: Int
    d_bias: Int
    is_first: Int  # if not 0, the sums are uninitialised
    operands: PackedOperands
    divisors: Rows | None  # of the operands, in a scaled format
    deltas: Rows
    rows: Int
    stage: Int  # room for one strip of the deltas in float32, and one row more

    def emit(self, asm: Assembler, strips: Share) -> None:
        format, whole = self.format, strip_columns(self.format)
        v = Vectors(asm, F32, format.width)
        for start, columns in _pieces(asm, strips, whole, self.columns):
            deltas = self.deltas.skip(start)
            upcoming = deltas.skip(whole)
            biases = [v.zeros() for _ in range(0, columns, v.lanes)]
            left = self._staged(v, deltas, Rows(self.stage, 4 * whole), biases)
            self._add_to(asm, Rows(self.d_bias + start * 4, 0), [biases], columns)
            sums = Rows(self.d_weight, 4 * self.depth).after(start)
            panels = Share(0, self.operands.panels)
            for level, width in _pieces(asm, panels, format.columns, self.depth):
                right = self.operands.panel(level)
                for column, height in panel_tiles(asm, format, columns, width):
                    asm.comment(f"weight gradients, {height} x {width}")
                    out = sums.after(column).skip(level)
                    self._fetch_deltas(asm, upcoming)
                    fetch_sums = self._sums_fetcher(asm, out, height, width)
                    terms = self._product(asm, left.skip(column), height, right, width, fetch_sums)
                    self._add_to(asm, out, terms, width)

    def _staged(self, v: Vectors, deltas: Rows, stage: Rows, biases: list[Vec]) -> Rows:
        """A strip of the deltas as the tiles read it. Each row is added to `biases`."""
        if self.format.is_scaled:
            pairs, norm = stage.after(1), scaling.RIGHT_NORM
            strip = deltas, self.rows, len(biases)
            scaling.scale_columns(
                v, *strip, pairs, stage.address, norm, factors=self.divisors, totals=biases
            )
            return stage
        is_copied = deltas.stride > _STAGE_FROM_STRIDE or deltas.dtype != F32
        source, copy = deltas.address.copy(), stage.address.copy()
        with v.asm.repeat(self.rows, "stage"):
            for index, total in enumerate(biases):
                values = v.load(source.at(index * v.lanes * deltas.dtype.size), deltas.dtype)
                total += values
                if is_copied:
                    v.store(copy.at(index * v.width), values)
            source += deltas.stride
            copy += stage.stride
        return stage if is_copied else deltas

    def _product(
        self,
        asm: Assembler,
        left: Rows,
        height: int,
        right: Rows,
        width: int,
        each_trip: Callable[[Int], None] | None,
    ) -> list[list[Vec]]:
        """One tile, in float32. Scaled sides have their steps in their first row."""
        format, group = self.format, self.format.group
        tile, first = Tile.over(asm, format, height, width), int(format.is_scaled)
        down, across = range(0, 4 * height, 4), range(0, 4 * width, format.width)
        tile.accumulate(
            Operand(left.row(first).address, down, left.stride),
            Operand(right.row(first).address, across, right.stride),
            (self.rows + (group - 1)) // group,
            unroll=_UNROLL // group,
            each_trip=each_trip,
        )
        if not format.is_scaled:
            return tile.sums
        return tile.unscaled([*map(left.address.at, down)], [*map(right.address.at, across)])

    def _add_to(self, asm: Assembler, sums: Rows, terms: list[list[Vec]], width: int) -> None:
        """Rows of sums are dense, so nothing may be written past their `width`."""
        v = Vectors(asm, F32, self.format.width)
        places = [
            (
                v.fitting(min(v.lanes, width - start)),
                sums.address.at(row * sums.stride + 4 * start),
                term,
            )
            for row, vectors in enumerate(terms)
            for start, term in zip(range(0, width, v.lanes), vectors, strict=True)
        ]
        with asm.when(self.is_first == 0, "first"):
            for part, place, term in places:
                term += term.v.widened(part.load(place))
        for part, place, term in places:
            part.store(place, term)

    def _sums_fetcher(
        self, asm: Assembler, sums: Rows, height: int, width: int
    ) -> Callable[[Int], None] | None:
        """Fetches a row in each trip, round and round, as the operands keep evicting them."""
        if 4 * self.depth * self.columns <= _CACHED_SUMS_BYTES:
            return None
        row, last = sums.address.copy(), sums.row(height - 1).address

        def fetch_row(_: Int) -> None:
            for offset in _line_ends(4 * width):
                asm.PREFETCHT0(row.at(offset))
            row.set(row + sums.stride)
            row.set_if(row > last, sums.address)

        return fetch_row

    def _fetch_deltas(self, asm: Assembler, upcoming: Rows) -> None:
        """A tile's share of the next strip's rows. It advances `upcoming`."""
        if upcoming.stride <= _STAGE_FROM_STRIDE:
            return
        format, cursor, columns = self.format, upcoming.address, strip_columns(self.format)
        tiles = columns // format.rows * -(-self.depth // format.columns)
        rows = min(_MOST_FETCHED_ROWS, -(-GRADIENT_ROWS // tiles))
        for row, offset in product(range(rows), _line_ends(columns * upcoming.dtype.size)):
            asm.PREFETCHT1(cursor.at(row * upcoming.stride + offset))
        cursor += rows * upcoming.stride


def _line_ends(nbytes: int) -> range:
    """Offsets in each cache line of these bytes, but for one shared with the bytes before."""
    return range(nbytes - 1, -1, -CACHE_LINE)


def _pieces(asm: Assembler, share: Share, size: int, total: int) -> Iterator[tuple[Int, int]]:
    """Generate a `for` body for each size among a share of the pieces of `total`: (start, size)."""
    whole, rest = divmod(total, size)
    for index in asm.range(*share, name="pieces"):
        if whole and rest:
            for case in asm.switch(index, (whole, 0), "piece"):
                yield index * size, rest if case else size
        else:
            yield index * size, rest or size


class TotalArguments(NamedTuple):
    sums: int  # added to
    others: int  # the first of the other partial sums
    other_bytes: int  # from each to the next
    other_count: int
    length: int


def generate_total(dtype: DType, isa: Isa) -> Kernel:
    asm = Assembler("total_weight_gradients", isa, TotalArguments, flush_subnormals=True)
    sums = Array(asm.args.sums, dtype)
    for index in asm.range(0, asm.args["other_count"], name="partials"):
        other = Array(index * asm.args["other_bytes"] + asm.args["others"], dtype)
        for span in spans(Vectors(asm, dtype), asm.args.length, interleave=2):
            span.store(sums, span.load(sums) + span.load(other))
    return asm.finish()
