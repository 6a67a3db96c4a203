"""The walk over tiles and blocks that a `Schedule` describes."""

from collections.abc import Iterator
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES, layout
from jitgen.asm.assembler import Arguments, Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Source
from jitgen.kernels.loops.reduce.config import SOURCE, ReduceConfig, Schedule


class Tile(NamedTuple):
    length: Int
    addresses: list[Int]  # of its first element in each array


class Block(NamedTuple):
    length: Int
    offset: Int  # bytes from the tile's first element


class Walk:
    def __init__(self, asm: Assembler, config: ReduceConfig) -> None:
        self.asm, self._arrays = asm, config.arrays
        self._start = asm.args.schedule
        self.schedule = Arguments(Schedule, self._start)

    def stride(self, array: int = SOURCE) -> Int:
        """The bytes from one of a tile's outputs to the next."""
        return self.asm.integer(self._after_fields(self._arrays + array))

    def tiles(self) -> Iterator[Tile]:
        asm, schedule = self.asm, self.schedule
        for number in asm.range(asm.args["first_tile"], asm.args["stop_tile"], name="tiles"):
            position = asm.integer(0)
            addresses = [asm.integer(self._after_fields(n)) for n in range(self._arrays)]
            self._locate(number, schedule["tile_table"], [position, *addresses])
            yield Tile((schedule.outputs - position).at_most(schedule["tile"]), addresses)

    def block(self, number: Int) -> Block:
        schedule, position, offset = self.schedule, self.asm.integer(0), self.asm.integer(0)
        self._locate(number, schedule["block_table"], [position, offset])
        return Block((schedule.run - position).at_most(schedule["block"]), offset)

    def _after_fields(self, word: int) -> Memory:
        return self._start.at(layout(Schedule).size + word * FIELD_BYTES)

    def _locate(self, number: Int, table: Source, sums: list[Int]) -> None:
        """Take `number` apart into an index on each axis, and add up their steps."""
        asm = self.asm
        line, rest = self._start + table, number.copy()
        with asm.loop("axes") as axes:
            length, index = asm.integer(line.at()), rest.copy()
            with asm.when(length != 0, "last_axis"):
                for register, value in zip((rest, index), divmod(rest, length)):
                    register.set(value)
            for column, total in enumerate(sums, 1):
                total += index * line.at(column, FIELD_BYTES)
            axes.exit_if(length == 0)
            line += (1 + len(sums)) * FIELD_BYTES


class Cascade:
    """Pairwise combination of blocks, on a stack that carries as a binary counter does.

    A block's totals belong at `top`. After the last block, those of all are at `bottom`.
    """

    def __init__(self, walk: Walk, bottom: Int, level_bytes: Int | int) -> None:
        self._walk, self._bottom, self._level_bytes = walk, bottom, level_bytes
        self.top = bottom.copy()
        self._done = walk.asm.integer(0)

    def blocks(self) -> Iterator[Block]:
        with self._walk.asm.loop("blocks") as blocks:
            yield self._walk.block(self._done)
            blocks.exit_if(self._done == self._walk.schedule["blocks"])
            self.top += self._level_bytes

    def carries(self) -> Iterator[None]:
        """End a block. Each trip lowers `top`, and must combine the level that it left into it."""
        asm = self._walk.asm
        self._done += 1
        counter = self._done.copy()
        counter.set_if(counter == self._walk.schedule["blocks"], 0)  # the last carries all the way
        with asm.loop("carry") as carry:
            carry.exit_if(counter & 1 != 0)
            carry.exit_if(self.top == self._bottom)
            self.top -= self._level_bytes
            yield
            counter.set(counter >> 1)
