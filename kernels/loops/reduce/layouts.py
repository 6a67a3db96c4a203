"""The three ways to accumulate a tile. Each leaves the outputs' totals at the start of the arena.

No load is masked. Where an axis is not a whole number of vectors, the last overlaps the one before.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.expr.graph import constant
from jitgen.isa import CACHE_LINE
from jitgen.kernels.loops.reduce import states
from jitgen.kernels.loops.reduce.config import (
    PREFETCH_BYTES,
    SOURCE,
    TILE_BYTES,
    ReduceConfig,
    most_lanes,
)
from jitgen.kernels.loops.reduce.reader import Reader
from jitgen.kernels.loops.reduce.states import State
from jitgen.kernels.loops.reduce.walk import Block, Cascade, Tile, Walk
from jitgen.kernels.loops.strided import Stride
from jitgen.simd import transfer
from jitgen.simd.vectors import Mask, Vec, Vectors

MARGIN = 128  # bytes before the arena: the identity, and a last vector that starts before its tile

_INTERLEAVE = {1: "PUNPCK{}BW", 2: "PUNPCK{}WD", 4: "UNPCK{}PS", 8: "UNPCK{}PD"}


class Accumulator(ABC):
    def __init__(self, walk: Walk, config: ReduceConfig, arena: Memory) -> None:
        asm, reducer, layout = walk.asm, config.reducer, config.layout
        self.asm, self.walk, self.config, self.arena = asm, walk, config, arena
        self.reducer, self.combine = reducer, partial(states.combine, reducer)
        self.size = reducer.lanes.size
        self.lanes = layout.lanes or most_lanes(
            asm.isa, reducer, config.elements, strided=layout.strided
        )
        self.v = Vectors(asm, reducer.lanes, max(16, self.lanes * self.size))

    @abstractmethod
    def accumulate(self, tile: Tile) -> None: ...

    def reader(self, stride: Int) -> Reader:
        known = not self.config.layout.strided
        return Reader(
            self.v, self.config, self.lanes, self.config.elements.dtype.size if known else stride
        )

    def load(self, place: Memory) -> State:
        return tuple(
            Vec(self.v, transfer.load(self.asm, word, self.lanes, self.size, None))
            for word in words_at(place, self.config)
        )

    def store(self, place: Memory, state: State, lanes: int | None = None) -> None:
        for word, value in zip(words_at(place, self.config), state):
            transfer.store(self.asm, word, value.register, lanes or self.lanes, self.size, None)

    def in_arena(self, output: Int) -> Memory:
        return self.arena._replace(index=output.operand, scale=self.size)


class Stretch(NamedTuple):
    """How a block of a row divides into vectors."""

    offset: Int  # of the first
    before_last: Int
    last_offset: Int
    seen: Mask | None  # the last one's lanes that the others cover, unless repeating is harmless


class Rows(Accumulator):
    """Totals stay in registers while a block lasts, and their lanes are folded at the end."""

    def accumulate(self, tile: Tile) -> None:
        asm, walk, group = self.asm, self.walk, self.config.layout.group
        reader, stride = self.reader(walk.schedule.run_stride), walk.stride()
        row = tile.addresses[SOURCE].copy()
        last_row = row + (tile.length - 1) * stride
        long = self.config.layout.long
        only = None if long else self._stretch(reader, Block(walk.schedule.run, asm.integer(0)))
        for output in asm.range(0, tile.length, group, "rows"):
            rows = [row.copy()]
            for _ in range(1, group):
                rows.append(rows[-1] + stride)
                rows[-1].set_if(rows[-1] > last_row, last_row)  # a short group repeats its last row
            row.set(rows[-1] + stride)
            totals = self._one_block(reader, rows, only) if only else self._all_blocks(reader, rows)
            together = min(group, 16 // self.size)
            for first in range(0, group, together):
                folded = self._fold(totals[first : first + together])
                self.store(self.in_arena(output) + first * self.size, folded, together)

    def _all_blocks(self, reader: Reader, rows: list[Int]) -> list[State]:
        width = self.v.width
        cascade = Cascade(
            self.walk, self.asm.address_of(self.arena + TILE_BYTES), len(rows) * width
        )
        places = [cascade.top.at(index, width) for index in range(len(rows))]
        for block in cascade.blocks():
            totals = self._one_block(reader, rows, self._stretch(reader, block))
            for _ in cascade.carries():
                for total, place in zip(totals, places):
                    self._add(total, [self.load(place)])
            for total, place in zip(totals, places):
                self.store(place, total)
        return totals

    def _stretch(self, reader: Reader, block: Block) -> Stretch:
        last_offset = (block.length - self.lanes) * reader.stride + block.offset
        seen = (
            None if self.reducer.idempotent else self.v.first(-block.length % self.lanes).active()
        )
        return Stretch(block.offset, (block.length - 1) // self.lanes, last_offset, seen)

    def _one_block(self, reader: Reader, rows: list[Int], stretch: Stretch) -> list[State]:
        asm, v, depth = self.asm, self.v, self.config.depth
        identity = states.identity(self.reducer, v)
        totals = [tuple(word.copy() for word in identity) for _ in rows]
        offset, step = stretch.offset.copy(), reader.stride * self.lanes
        before_last, seen = stretch.before_last, stretch.seen
        for vectors in sorted({depth, 1}, reverse=True):
            trips = before_last // depth if vectors == depth else before_last % depth
            with asm.repeat(trips, f"by_{vectors}_vectors"):
                offsets = [_ahead(offset, step, index) for index in range(vectors)]
                for total, row in zip(totals, rows):
                    if self.config.layout.prefetch and isinstance(step, int):
                        for line in range(0, vectors * step, CACHE_LINE):
                            asm.PREFETCHT0((row.at(offset) + (PREFETCH_BYTES + line)).sized(1))
                    terms = reader.read_all([row.at(start) + ahead for start, ahead in offsets])
                    self._add(total, terms)
                offset += step * vectors

        asm.comment("the block's last vector")
        for total, row in zip(totals, rows):
            last = reader.read(row.at(stretch.last_offset))
            if seen is not None:
                last = tuple(v.where(seen, *choice) for choice in zip(identity, last))
            self._add(total, [last])
        return totals

    def _add(self, total: State, terms: list[State]) -> None:
        for word, value in zip(total, states.absorb(self.reducer, total, terms)):
            word.set(value)

    def _fold(self, totals: list[State]) -> State:
        """Combine the lanes of each total, and return the results side by side."""
        combine, span = self.combine, self.size
        while len(totals) > 1:
            low, high = (_INTERLEAVE[span].format(half) for half in "LH")
            totals = [
                combine(
                    *(tuple(self.v.op(name, *words) for words in zip(a, b)) for name in (low, high))
                )
                for a, b in zip(totals[::2], totals[1::2])
            ]
            span *= 2
        (state,) = totals
        while state[0].v.width > 16:
            state = combine(*zip(*(word.v.halves(word) for word in state)))
        for distance in (8, 4, 2, 1):
            if distance >= span:
                shifted = tuple(word.v.op("PSRLDQ", word, None, distance) for word in state)
                state = combine(state, shifted)
        return state


class Columns(Accumulator):
    """A few rows at a time are added to totals that stay in the first-level cache."""

    def accumulate(self, tile: Tile) -> None:
        asm = self.asm
        slots = (tile.length + (self.lanes - 1)) & -self.lanes
        level_bytes = slots * self.size
        cascade = Cascade(self.walk, asm.address_of(self.arena), level_bytes)
        for block in cascade.blocks():
            self._one_block(tile, block, cascade.top)
            for _ in cascade.carries():
                above = cascade.top + level_bytes
                for slot in self._slots(tile, "combine"):
                    places = [level.at(slot, self.size) for level in (cascade.top, above)]
                    self.store(places[0], self.combine(*map(self.load, places)))
        asm.comment("move the last vector to where it overlaps")
        last = self.load(self.in_arena(slots - self.lanes))
        self.store(self.in_arena(tile.length - self.lanes), last)

    def _one_block(self, tile: Tile, block: Block, totals: Int) -> None:
        asm = self.asm
        reader, rows = self.reader(self.walk.stride()), Stride(asm, self.walk.schedule.run_stride)
        row, left = tile.addresses[SOURCE] + block.offset, block.length
        last_slot = tile.length - self.lanes
        # The first rows join the identity, which a mask of zero makes every slot read.
        identity, blank = states.identity(self.reducer, self.v), self.arena + -MARGIN
        self.store(blank, identity)
        before, slot_mask = asm.address_of(blank), asm.integer(0)
        with asm.when(left == 0, "has_rows"):
            for slot in self._slots(tile, "no_rows"):
                self.store(totals.at(slot, self.size), identity)
        for depth in (count for count in (8, 4, 2, 1) if count <= self.config.depth):
            with asm.repeat(left // depth, f"by_{depth}_rows"):
                for slot in self._slots(tile, "columns"):
                    first = row.at(slot.at_most(last_slot) * reader.stride)
                    ahead = depth if self.config.layout.prefetch else 0
                    places = list(rows.places(first, depth + ahead))
                    for place in places[depth:]:
                        asm.PREFETCHT1(place.sized(1))
                    terms = reader.read_all(places[:depth])
                    total = self.load(before.at(slot & slot_mask, self.size))
                    total = states.absorb(self.reducer, total, terms)
                    self.store(totals.at(slot, self.size), total)
                row += rows.stride * depth
                before.set(totals)
                slot_mask.set(-1)
            left = left % depth

    def _slots(self, tile: Tile, name: str) -> Iterator[Int]:
        return self.asm.range(0, tile.length, self.lanes, name)


class Packed(Accumulator):
    """Whole vectors are loaded and shuffled into columns, within 16-byte halves."""

    def accumulate(self, tile: Tile) -> None:
        v, length = self.v, self.config.layout.group
        element, per_half = self.config.elements.dtype.size, 16 // self.size
        reader = Reader(v.fitting(per_half), self.config, per_half, element)
        last_slot, identity = tile.length - self.lanes, states.identity(self.reducer, v)
        starts_at_zero = self.reducer.rounds and constant(0, v.dtype) in self.reducer.identity
        for slot in self.asm.range(0, tile.length, self.lanes, "rows"):
            output = slot.at_most(last_slot)
            first = tile.addresses[SOURCE].at(output * (length * element))
            pieces = []
            for piece in range(length):
                starts = range(piece * per_half, length * self.lanes, length * per_half)
                halves = [reader.read(first + start * element) for start in starts]
                pieces.append(tuple(map(v.join, *halves)) if len(halves) == 2 else halves[0])
            columns = [
                tuple(_column(v, word, index) for word in zip(*pieces)) for index in range(length)
            ]
            total = states.combine_all(self.reducer, columns)
            if starts_at_zero:  # so that a sum of -0.0 is 0.0, as elsewhere
                total = self.combine(total, identity)
            self.store(self.in_arena(output), total)


LAYOUTS: dict[str, type[Accumulator]] = {"rows": Rows, "columns": Columns, "packed": Packed}


def words_at(place: Memory, config: ReduceConfig) -> list[Memory]:
    """Each word of a partial result has its own share of the arena."""
    return [place + word * (config.word_bytes + MARGIN) for word in range(config.reducer.words)]


def _ahead(offset: Int, step: Integer, index: int) -> tuple[Int, int]:
    """`offset + index * step`, as a register and a displacement."""
    if isinstance(step, int):
        return offset, index * step
    return (offset + step * index if index else offset), 0


def _column(v: Vectors, pieces: Sequence[Vec], index: int) -> Vec:
    """Element `index` of each of the rows that lie end to end in `pieces`."""
    per_half = 16 // v.dtype.size
    found = [divmod(row * len(pieces) + index, per_half) for row in range(per_half)]
    sources, lanes = [pieces[piece] for piece, _ in found], [lane for _, lane in found]
    if per_half == 2:
        choice = lanes[0] | lanes[1] << 1
        return v.op("SHUFPD", sources[0], sources[1], choice | choice << 2 * (v.width == 32))
    for pair in 0, 2:  # SHUFPS takes two lanes from one source, then two from another
        first, second = sources[pair : pair + 2]
        if first is not second:
            sources[pair] = v.op("SHUFPS", first, second, lanes[pair] | lanes[pair + 1] << 4)
            lanes[pair : pair + 2] = 0, 2
    return v.op("SHUFPS", sources[0], sources[2], sum(n << 2 * i for i, n in enumerate(lanes)))
