"""Copying a matrix of weights into the panels that `Matrix` describes."""

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32, S32, U8, U16
from jitgen.isa import Isa
from jitgen.kernels.gemm import scaling
from jitgen.kernels.gemm.formats import Format
from jitgen.kernels.gemm.matrix import PackArguments, PackConfig
from jitgen.kernels.gemm.multiplication import Rows
from jitgen.simd.transpose import transposed
from jitgen.simd.vectors import Vec, Vectors

_BITS_OF_SIZE = {1: U8, 2: U16, 4: S32}  # weights are moved as plain bits


def generate(config: PackConfig, isa: Isa) -> Kernel:
    format = config.format
    asm = Assembler(f"pack_{format.weights}", isa, PackArguments)
    for panel in asm.range(asm.args["first_panel"], asm.args["stop_panel"], name="panels"):
        target = asm.args.target + panel * asm.args["panel_bytes"]
        if not format.is_scaled:
            _copy_panel(asm, config, panel, target)
            continue
        stage = Rows(asm.args.stage, format.vectors * format.width)
        _copy_panel(asm, config._replace(format=format.in_float32), panel, stage.address)
        scaling.scale_columns(
            Vectors(asm, F32, format.width),
            stage,
            asm.args.depth,
            format.vectors,
            stage._replace(address=target),
            target + asm.args["panel_bytes"] - stage.stride,
            scaling.RIGHT_NORM,
            keep_signs=True,
        )
    return asm.finish()


def _copy_panel(asm: Assembler, config: PackConfig, panel: Int, packed_panel: Int) -> None:
    format = config.format
    v = Vectors(asm, S32, format.width)
    read = _read_columns if config.columns_first else _read_rows
    group_bytes, bits = format.vectors * format.vector_bytes, 8 * format.weights.size
    start = panel * format.columns
    stop = (start + format.columns).at_most(asm.args["columns"])
    for column in asm.range(start, stop, v.lanes, "columns"):
        target = packed_panel + (column - start) * (format.vector_bytes // v.lanes)
        for level in asm.range(0, asm.args["depth"], v.lanes, "depth"):
            square = read(v, format, column, level)
            for group in range(v.lanes // format.group):
                packed, *others = square[group * format.group : (group + 1) * format.group]
                for place, other in enumerate(others, 1):
                    packed |= other << place * bits
                stored = _BITS_OF_SIZE[format.group * format.weights.size]
                v.store(target.at(group * group_bytes), packed, stored)
            target += v.lanes // format.group * group_bytes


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
    row_bytes, origin = asm.args.source_stride, asm.args.source + start * dtype.size
    last = origin + (rows - 1) * row_bytes
    square = [v.new() for _ in range(v.lanes)]
    count = (length - start).at_most(v.lanes)
    for case in asm.switch(count, (v.lanes, 0), "count"):
        part, address = v if case else v.first(count), origin + row * row_bytes
        for vector in square:
            vector.set(part.load(address.at(), dtype))
            address = (address + row_bytes).at_most(last)
    return square
