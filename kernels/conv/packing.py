"""The kernel that packs PyTorch's `[input][output][tap]` weights as a `Tiling` describes."""

from typing import NamedTuple

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.isa import Isa
from jitgen.kernels.conv.config import Tiling
from jitgen.kernels.conv.trans import unrolled

_COLUMNS_PER_TRIP = 16


class PackConfig(NamedTuple):
    tiling: Tiling
    taps: int


class PackArguments(NamedTuple):
    source: int
    target: int
    first: int  # sections, counted through all the groups
    stop: int


def generate(config: PackConfig, isa: Isa) -> Kernel:
    asm = Assembler("conv_pack", isa, PackArguments)
    tiling, taps = config
    column_bytes = taps * tiling.packed.size
    row_bytes = tiling.columns * column_bytes
    whole_steps, odd_rows = divmod(tiling.depth, tiling.lane_group)
    for number in asm.range(asm.args["first"], asm.args["stop"], name="sections"):
        group, place = divmod(number, tiling.sections)
        first_column = place * tiling.section
        columns = (tiling.columns - first_column).at_most(tiling.section)
        source = group * (tiling.depth * row_bytes) + first_column * column_bytes
        source += asm.args["source"]
        target = number * (taps * tiling.tap_bytes) + asm.args["target"]
        for steps, rows in (whole_steps, tiling.lane_group), (int(odd_rows > 0), odd_rows):
            with asm.repeat(steps, "depth"):
                starts = [source + row * row_bytes for row in range(rows)]
                _pack_step(asm, config, starts, target, columns)
                source += rows * row_bytes
                target += tiling.step_bytes
    return asm.finish()


def _pack_step(
    asm: Assembler, config: PackConfig, rows: list[Int], target: Int, columns: Int
) -> None:
    """Pack one lane group of input channels, of which `rows` exist, for every tap."""
    tiling, taps = config
    size, lane_bytes = tiling.packed.size, tiling.packed.size * tiling.lane_group
    target = target.copy()
    for together, trips in unrolled(columns, _COLUMNS_PER_TRIP):
        with asm.repeat(trips, "columns"):
            written = target.copy()
            for tap in asm.range(0, taps * size, size, "taps"):
                if together > 1:  # the next step is too far on for the CPU to guess
                    ahead = tap * together + len(rows) * tiling.columns * taps * size
                    for start in rows:
                        asm.PREFETCHT0(start.at(ahead).sized(1))
                    asm.PREFETCHT0(written.at(tiling.step_bytes).sized(1))
                for column in range(together):
                    for row in range(tiling.lane_group):
                        value = asm.integer(None if row < len(rows) else 0)
                        if row < len(rows):
                            place = (rows[row].at(tap) + column * taps * size).sized(size)
                            asm.emit("MOV" if size == 4 else "MOVZX", value.low(4), place)
                        asm.MOV(written.at(column * lane_bytes + row * size), value.low(size))
                written += tiling.tap_bytes
            for start in rows:
                start += together * taps * size
            target += together * lane_bytes
