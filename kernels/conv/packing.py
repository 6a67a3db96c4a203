"""The kernels that pack weights as a `Tiling` describes, and transform them for Toom-Cook."""

from typing import NamedTuple

from jitgen.asm.arguments import layout
from jitgen.asm.assembler import Arguments, Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, U8
from jitgen.isa import Isa
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.config import Tiling
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vectors

_COLUMNS_PER_TRIP = 16
_VECTORS_PER_TRIP = 8


class PackArguments(NamedTuple):
    first: int  # panels, counted through all the groups
    stop: int
    source: int
    target: int
    taps: int
    group_step: int  # in the source
    column_step: int
    depth_step: int
    tap_step: int


class TransformArguments(NamedTuple):
    first: int  # panels, counted through all the groups
    stop: int
    source: int  # packed weights
    target: int
    source_panel_bytes: int
    panel_bytes: int  # at one point
    section_bytes: int
    combinations: int  # the address of the first
    combinations_end: int


class Combination(NamedTuple):
    """The weights of one phase, point and tap group, as a sum of the `Term`s that follow."""

    target: int
    terms: int


class Term(NamedTuple):
    source: int  # the offset of a tap
    factor: float


def generate(tiling: Tiling, isa: Isa) -> Kernel:
    asm = Assembler("conv_pack", isa, PackArguments)
    args, group_columns = asm.args, tiling.columns // tiling.bundle
    whole_steps, odd_rows = divmod(tiling.depth, tiling.lane_group)
    for number in asm.range(args["first"], args["stop"], name="panels"):
        group, place = divmod(number, tiling.panels // tiling.bundle)
        first_column = place * tiling.panel
        source = group * args["group_step"] + first_column * args["column_step"] + args["source"]
        target = number * args["taps"] * tiling.tap_bytes + args["target"]
        for columns in tiles.widths(asm, group_columns - first_column, tiling.panel, group_columns):
            for steps, rows in (whole_steps, tiling.lane_group), (int(odd_rows > 0), odd_rows):
                with asm.repeat(steps, "depth"):
                    read, written = source.copy(), target.copy()
                    with asm.repeat(args.taps, "taps"):
                        _pack_step(asm, tiling, read, written, rows, columns)
                        read += args["tap_step"]
                        written += tiling.tap_bytes
                    source += args.depth_step * rows
                    target += tiling.step_bytes
    return asm.finish()


def _pack_step(
    asm: Assembler, tiling: Tiling, source: Int, target: Int, rows: int, columns: int
) -> None:
    """Pack one lane group of input channels. Zeros follow the `rows` and `columns` that exist."""
    size, lane_bytes = tiling.packed.size, tiling.packed.size * tiling.lane_group
    if rows < tiling.lane_group or columns < tiling.panel:
        for span in spans(Vectors(asm, U8), tiling.step_bytes):
            span.store(Array(target, U8), span.v.zeros())
    step, value = asm.args.column_step, asm.integer()
    trips, rest = divmod(columns, _COLUMNS_PER_TRIP)
    for row in range(rows):
        read, written = asm.args.depth_step * row + source, target + row * size
        for count, together in (trips, _COLUMNS_PER_TRIP), (1, rest):
            with asm.repeat(count, "columns"):
                for column in range(together):
                    asm.emit("MOV" if size == 4 else "MOVZX", value.low(4), read.at().sized(size))
                    asm.MOV(written.at(column, lane_bytes), value.low(size))
                    read += step
                written += together * lane_bytes


def generate_transform(tiling: Tiling, isa: Isa) -> Kernel:
    asm = Assembler("conv_transform_weights", isa, TransformArguments, flush_subnormals=True)
    args, v = asm.args, Vectors(asm, F32, tiling.format.width)
    trips, rest = divmod(tiling.depth * tiling.format.vectors, _VECTORS_PER_TRIP)
    for number in asm.range(args["first"], args["stop"], name="panels"):
        group, place = divmod(number, tiling.panels)
        section, place = divmod(place, tiling.section // tiling.panel)
        source = number * args["source_panel_bytes"] + args["source"]
        target = (group * tiling.sections + section) * args["section_bytes"] + args["target"]
        target += place * args["panel_bytes"]
        size = asm.integer()
        for address in asm.range(args["combinations"], args["combinations_end"], size, "points"):
            combination, terms = Arguments(Combination, address), address + layout(Combination).size
            size.set(combination.terms * layout(Term).size + layout(Combination).size)
            read, written, end = source.copy(), target + combination["target"], address + size
            for count, vectors in (trips, _VECTORS_PER_TRIP), (int(rest > 0), rest):
                with asm.repeat(count, "depth"):
                    totals = [v.zeros() for _ in range(vectors)]
                    for entry in asm.range(terms, end, layout(Term).size, "terms"):
                        term = Arguments(Term, entry)
                        factor, tap = v.broadcast(term["factor"]), read + term["source"]
                        for index, total in enumerate(totals):
                            total.add_product(factor, tap.at(index, v.width))
                    for index, total in enumerate(totals):
                        v.store(written.at(index, v.width), total)
                    read += vectors * v.width
                    written += vectors * v.width
    return asm.finish()
