"""The kernels that pack weights as a `Tiling` describes, transform them for Toom-Cook, and scale
them to int16.

Run backwards, they turn the sums of a weight gradient into PyTorch's layout.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.arguments import layout
from jitgen.asm.assembler import Arguments, Assembler, Kernel
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, U8
from jitgen.isa import CACHE_LINE, Isa
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.config import Path, Tiling
from jitgen.kernels.conv.toom_cook import any_bits
from jitgen.kernels.gemm.multiplication import Rows
from jitgen.kernels.gemm.scaling import RIGHT_NORM, scale_columns
from jitgen.simd.loops import Array, spans
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vec, Vectors

_COLUMNS_PER_TRIP = 16
_VECTORS_PER_TRIP = 8
_SQUARE_BYTES = 32
_PREFETCHED_ROWS = 4  # ahead: a transposed layer's lie too far apart for the CPU to follow


class PackConfig(NamedTuple):
    tiling: Tiling
    backwards: bool = False


class PackArguments(NamedTuple):
    first: int  # panels, counted through all the groups
    stop: int
    weights: int
    packed: int
    taps: int
    group_step: int  # in the weights
    column_step: int
    depth_step: int
    tap_step: int


class TransformArguments(NamedTuple):
    first: int  # panels, counted through all the groups
    stop: int
    packed: int
    transformed: int
    packed_panel_bytes: int
    panel_bytes: int  # at one point
    section_bytes: int
    combinations: int  # the address of the first
    combinations_end: int
    # Backwards, several parts of transformed weights are added up.
    parts: int = 1
    part_bytes: int = 0
    not_finite: int = 0  # the address of a word that is set if any result is not


class ScaleArguments(NamedTuple):
    first: int  # runs, counted through all the panels at all the points
    stop: int
    transformed: int
    scaled: int


class Combination(NamedTuple):
    """A panel's weights at one offset, as a sum of the `Term`s that follow."""

    target: int
    terms: int


class Term(NamedTuple):
    source: int
    factor: float


def generate(config: PackConfig, isa: Isa) -> Kernel:
    tiling = config.tiling
    asm = Assembler("conv_unpack" if config.backwards else "conv_pack", isa, PackArguments)
    args, group_columns = asm.args, tiling.columns // tiling.bundle
    whole_steps, odd_rows = divmod(tiling.depth, tiling.lane_group)
    for number in asm.range(args["first"], args["stop"], name="panels"):
        group, place = divmod(number, tiling.panels // tiling.bundle)
        first_column = place * tiling.panel
        source = group * args["group_step"] + first_column * args["column_step"] + args["weights"]
        target = number * args["taps"] * tiling.tap_bytes + args["packed"]
        for columns in tiles.widths(asm, group_columns - first_column, tiling.panel, group_columns):
            steps_left = asm.integer(whole_steps)
            if tiling.path is Path.CHANNELS and tiling.packed == F32 and columns == tiling.panel:
                with asm.when(args.tap_step == F32.size, "taps_backwards"):
                    steps_left -= _transpose_rows(asm, config, source, target)
            for steps, rows in (steps_left, tiling.lane_group), (int(odd_rows > 0), odd_rows):
                with asm.repeat(steps, "depth"):
                    read, written = source.copy(), target.copy()
                    later = args.depth_step * _PREFETCHED_ROWS + source
                    with asm.repeat(args.taps, "taps"):
                        for line in range(0, columns * tiling.packed.size, CACHE_LINE):
                            asm.PREFETCHT0(later.at(line).sized(1))
                        _pack_step(asm, config, read, written, rows, columns)
                        read += args["tap_step"]
                        written += tiling.tap_bytes
                        later += columns * tiling.packed.size
                    source += args.depth_step * rows
                    target += tiling.step_bytes
    return asm.finish()


def _transpose_rows(asm: Assembler, config: PackConfig, source: Int, target: Int) -> int:
    """Pack squares of a panel whose columns each have all their rows' taps in one run.

    Give the number of rows, which the two addresses have moved past.
    """
    (tiling, backwards), args = config, asm.args
    v = Vectors(asm, F32, min(tiling.format.width, _SQUARE_BYTES))
    rows, taps, column_step = tiling.depth - tiling.depth % v.lanes, args.taps, args.column_step
    to_next_row = tiling.step_bytes - taps * tiling.tap_bytes

    def in_columns(place: Int) -> Iterator[Memory]:
        for _ in range(v.lanes):
            yield place.at()
            place += column_step

    def in_rows(place: Int, tap: Int) -> Iterator[Memory]:
        for _ in range(v.lanes):
            yield place.at()
            place += tiling.tap_bytes
            tap += 1
            place.set_if(tap == taps, place + to_next_row)
            tap.set_if(tap == taps, 0)

    for first in asm.range(0, tiling.panel, v.lanes, "columns"):
        column, row, tap = first * column_step + source, first * 4 + target, asm.integer(0)
        with asm.repeat(taps * (rows // v.lanes), "squares"):
            places = in_columns(column.copy()), in_rows(row, tap)
            origins, destinations = reversed(places) if backwards else places
            square = transposed([v.load(place) for place in origins])
            for place, values in zip(destinations, square, strict=True):
                v.store(place, values)
            column += v.width
    source += args.depth_step * rows
    target += rows * tiling.step_bytes
    return rows


def _pack_step(
    asm: Assembler, config: PackConfig, source: Int, target: Int, rows: int, columns: int
) -> None:
    """Pack one lane group of input channels. Zeros follow the `rows` and `columns` that exist."""
    tiling, backwards = config
    size, lane_bytes = tiling.packed.size, tiling.packed.size * tiling.lane_group
    if not backwards and (rows < tiling.lane_group or columns < tiling.panel):
        for span in spans(Vectors(asm, U8), tiling.step_bytes):
            span.store(Array(target, U8), span.v.zeros())
    step, value = asm.args.column_step, asm.integer()
    trips, rest = divmod(columns, _COLUMNS_PER_TRIP)
    for row in range(rows):
        read, written = asm.args.depth_step * row + source, target + row * size
        for count, together in (trips, _COLUMNS_PER_TRIP), (1, rest):
            with asm.repeat(count, "columns"):
                for column in range(together):
                    places = read.at(), written.at(column, lane_bytes)
                    origin, destination = reversed(places) if backwards else places
                    asm.emit("MOV" if size == 4 else "MOVZX", value.low(4), origin.sized(size))
                    asm.MOV(destination, value.low(size))
                    read += step
                written += together * lane_bytes


def generate_transform(config: PackConfig, isa: Isa) -> Kernel:
    tiling, backwards = config
    name = "conv_unpack_transformed" if backwards else "conv_pack_transformed"
    asm = Assembler(name, isa, TransformArguments, flush_subnormals=True)
    args, v = asm.args, Vectors(asm, F32, tiling.format.width)
    trips, rest = divmod(tiling.depth * tiling.panel // v.lanes, _VECTORS_PER_TRIP)
    poison = v.zeros()
    for number in asm.range(args["first"], args["stop"], name="panels"):
        group, place = divmod(number, tiling.panels)
        section, place = divmod(place, tiling.section // tiling.panel)
        packed = number * args["packed_panel_bytes"] + args["packed"]
        transformed = (group * tiling.sections + section) * args["section_bytes"]
        transformed += place * args["panel_bytes"] + args["transformed"]
        source, target = (transformed, packed) if backwards else (packed, transformed)
        size = asm.integer()
        for address in asm.range(args["combinations"], args["combinations_end"], size, "points"):
            combination, terms = Arguments(Combination, address), address + layout(Combination).size
            size.set(combination.terms * layout(Term).size + layout(Combination).size)
            read, written, end = source.copy(), target + combination["target"], address + size
            for count, vectors in (trips, _VECTORS_PER_TRIP), (int(rest > 0), rest):
                with asm.repeat(count, "depth"):
                    totals, part = [v.zeros() for _ in range(vectors)], read.copy()
                    with asm.repeat(args.parts if backwards else 1, "parts"):
                        _add_terms(asm, totals, part, terms, end)
                        part += args["part_bytes"]
                    for index, total in enumerate(totals):
                        v.store(written.at(index, v.width), total)
                        if backwards:
                            poison.set(poison | (total - total))
                    read += vectors * v.width
                    written += vectors * v.width
    if backwards:
        v.store(saved := asm.local(v.width), poison)
        with asm.when(any_bits(asm, saved, v.width) != 0, "all_finite"):
            asm.MOV(args.not_finite.at().sized(8), 1)
    return asm.finish()


def generate_scale(run: Tiling, isa: Isa) -> Kernel:
    asm = Assembler("conv_pack_scaled", isa, ScaleArguments, flush_subnormals=True)
    v, row_bytes = Vectors(asm, F32, run.format.width), run.step_bytes
    for number in asm.range(asm.args["first"], asm.args["stop"], name="runs"):
        floats = Rows(number * (run.depth * row_bytes) + asm.args["transformed"], row_bytes)
        pairs = Rows(number * ((run.steps + 1) * row_bytes) + asm.args["scaled"], row_bytes)
        steps, depth = pairs.address + run.steps * row_bytes, asm.integer(run.depth)
        scale_columns(v, floats, depth, run.format.vectors, pairs, steps, RIGHT_NORM)
    return asm.finish()


def _add_terms(asm: Assembler, totals: Sequence[Vec], source: Int, first: Int, end: Int) -> None:
    for entry in asm.range(first, end, layout(Term).size, "terms"):
        term = Arguments(Term, entry)
        place = source + term["source"]
        factor = totals[0].v.broadcast(term["factor"]) if totals else 0
        for index, total in enumerate(totals):
            total.add_product(factor, place.at(index, total.v.width))
