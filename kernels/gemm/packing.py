"""Copying a matrix of weights into the panels that `Matrix` describes."""

from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import S32, U8, U16
from jitgen.isa import Isa
from jitgen.kernels.gemm.formats import Format
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vec, Vectors

_BITS_OF_SIZE = {1: U8, 2: U16, 4: S32}  # weights are moved as plain bits


class PackConfig(NamedTuple):
    format: Format
    columns_first: bool  # whether the source is [column][depth], or [depth][column]


class PackArguments(NamedTuple):
    source: int
    target: int
    depth: int
    columns: int
    panel_bytes: int
    first_panel: int
    stop_panel: int


def generate(config: PackConfig, isa: Isa) -> Kernel:
    format = config.format
    asm = Assembler(f"pack_{format.weights}", isa, PackArguments)
    v = Vectors(asm, S32, format.width)
    read = _read_columns if config.columns_first else _read_rows
    group_bytes, bits = format.vectors * format.vector_bytes, 8 * format.weights.size
    start = asm.args.first_panel * format.columns
    stop = (asm.args.stop_panel * format.columns).at_most(asm.args["columns"])
    for column in asm.range(start, stop, v.lanes, "columns"):
        panel, vector = divmod(column // v.lanes, format.vectors)
        target = asm.args.target + panel * asm.args["panel_bytes"] + vector * format.vector_bytes
        for level in asm.range(0, asm.args["depth"], v.lanes, "depth"):
            square = read(v, format, column, level)
            for group in range(v.lanes // format.group):
                packed, *others = square[group * format.group : (group + 1) * format.group]
                for place, other in enumerate(others, 1):
                    packed |= other << place * bits
                stored = _BITS_OF_SIZE[format.group * format.weights.size]
                v.store(target.at(group * group_bytes), packed, stored)
            target += v.lanes // format.group * group_bytes
    return asm.finish()


def _read_columns(v: Vectors, format: Format, column: Int, level: Int) -> list[Vec]:
    args = v.asm.args
    return transposed(_read_square(v, format, column, args.columns, level, args.depth))


def _read_rows(v: Vectors, format: Format, column: Int, level: Int) -> list[Vec]:
    args = v.asm.args
    square = _read_square(v, format, level, args.depth, column, args.columns)
    if format.group == 1:
        return square
    remaining = v.broadcast(args.depth - level)  # the rest of the last group must be zeros
    return [v.where(remaining > index, row, 0) for index, row in enumerate(square)]


def _read_square(
    v: Vectors, format: Format, row: Int, rows: Int, start: Int, length: Int
) -> list[Vec]:
    """A square of the source, with zeros past the end of a row. Missing rows repeat the last."""
    asm, dtype = v.asm, _BITS_OF_SIZE[format.weights.size]
    row_bytes, origin = length * dtype.size, asm.args.source + start * dtype.size
    last = origin + (rows - 1) * row_bytes
    square = [v.new() for _ in range(v.lanes)]
    count = (length - start).at_most(v.lanes)
    for case in asm.switch(count, (v.lanes, 0), "count"):
        part, address = v if case else v.first(count), origin + row * row_bytes
        for vector in square:
            vector.set(part.load(address.at(), dtype))
            address = (address + row_bytes).at_most(last)
    return square
