"""The batch-reduce GEMM: a tile of accumulators, to which any number of products are added.

    for columns in ...:
        for tile in row_tiles(...):                # a block of registers
            for left, right in ...:                # the batch: time steps, filter taps, ...
                tile.accumulate(left, right, depth)
            ...                                    # the epilogue reads tile.sums

Every output adds its terms in order of depth, whatever tile it falls in, so results do not depend
on how rows and columns are shared out.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import BF16, F32, S32
from jitgen.kernels.gemm.formats import Format
from jitgen.simd.vectors import Vec, Vectors

CHAINS = 8  # independent sums that keep the FMA units busy


class Operand(NamedTuple):
    """Where a tile reads a matrix: at `address + offsets[i] + step * k` for group `k`.

    On the left, there is an offset for each row; on the right, for each vector of columns.
    """

    address: Int
    offsets: Sequence[int]
    step: int


class Tile:
    """`sums[row][vector]`, in registers."""

    def __init__(
        self,
        asm: Assembler,
        format: Format,
        rows: int,
        vectors: int,
        start: Callable[[Vectors, int, int], Vec] = lambda v, row, vector: v.zeros(),
        last_width: int | None = None,
    ) -> None:
        self.asm, self.format = asm, format
        self.v = v = Vectors(asm, format.sums, format.width)
        self._across = [v] * (vectors - 1) + [Vectors(asm, format.sums, last_width or v.width)]
        self.sums = [[start(u, row, i) for i, u in enumerate(self._across)] for row in range(rows)]
        widens_pairs = format.weights == BF16 and format.left == F32
        self._high_half = v.bits(0xFFFF0000).copy() if widens_pairs else None

    @classmethod
    def over(
        cls,
        asm: Assembler,
        format: Format,
        rows: int,
        columns: int,
        start: Callable[[Vectors, int, int], Vec] = lambda v, row, vector: v.zeros(),
    ) -> "Tile":
        """A tile whose last vector is the narrowest that covers the columns."""
        whole, rest = divmod(columns - 1, format.lanes)
        return cls(asm, format, rows, whole + 1, start, max(16, 4 << rest.bit_length()))

    def accumulate(
        self,
        left: Operand,
        right: Operand,
        depth: Integer,
        *,
        unroll: int = 2,
        each_trip: Callable[[Int], None] | None = None,
    ) -> None:
        """Add the product over `depth` groups.

        `each_trip` gets the right operand's address once every `unroll` groups, to prefetch.
        """
        a, b = left.address.copy(), right.address.copy()
        left, right = left._replace(address=a), right._replace(address=b)
        with self.asm.repeat(depth // unroll, "depth", align=True):
            if each_trip:
                each_trip(b)
            for group in range(unroll):
                self._add_group(left, right, group)
            a += unroll * left.step
            b += unroll * right.step
        if isinstance(depth, int):
            for group in range(depth % unroll):
                self._add_group(left, right, group)
        elif unroll > 1:
            self.accumulate(left, right, depth % unroll, unroll=1)

    def _add_group(self, left: Operand, right: Operand, group: int) -> None:
        rows = [left.address.at(offset + group * left.step) for offset in left.offsets]
        columns = [right.address.at(offset + group * right.step) for offset in right.offsets]
        self.add_group(rows, columns)

    def add_group(self, rows: Sequence[Memory], columns: Sequence[Memory]) -> None:
        """Add one group of the depth, wherever each row's and each vector's values are."""
        parts, across = range(self.format.left_bytes // 4), list(zip(self._across, columns))
        if len(rows) * len(parts) < len(columns):  # hold whichever side is shorter
            factors = [[self.v.broadcast(row + 4 * part) for row in rows] for part in parts]
            for vector, (v, column) in enumerate(across):
                packed = self._load(v, column)
                for part in parts:
                    weights = self._part(packed, part)
                    for totals, factor in zip(self.sums, factors[part], strict=True):
                        self.add_product(totals[vector], factor, weights)
            return
        for part in parts:
            held = [self._part(self._load(v, column), part) for v, column in across]
            for totals, row in zip(self.sums, rows, strict=True):
                self.format.types.multiply_add(totals, self.v.broadcast(row + 4 * part), held)

    def unscale(
        self,
        row_steps: Sequence[Memory],
        column_steps: Sequence[Memory],
        addend: Callable[[Vectors, int, int], Vec],
        place: Callable[[int, int], Memory],
    ) -> None:
        """Store the sums of a scaled format as floats, each added to `addend(v, row, vector)`."""
        for row, (sums, row_step) in enumerate(zip(self.sums, row_steps, strict=True)):
            step = self.v.of(F32).broadcast(row_step)
            for vector, (total, column_step) in enumerate(zip(sums, column_steps, strict=True)):
                v = total.v.of(F32)
                product = _times_step(total, column_step)
                result = addend(v, row, vector)
                result.add_product(product, step)
                v.store(place(row, vector), result)

    def unscaled(
        self, row_steps: Sequence[Memory], column_steps: Sequence[Memory]
    ) -> list[list[Vec]]:
        """The sums of a scaled format as floats."""
        floats = []
        for sums, row_step in zip(self.sums, row_steps, strict=True):
            step = self.v.of(F32).broadcast(row_step)
            floats.append(
                [_times_step(*pair) * step for pair in zip(sums, column_steps, strict=True)]
            )
        return floats

    def _load(self, v: Vectors, source: Memory) -> Vec:
        weights, loaded = self.format.weights, self.format.types.loaded
        return v.load(source) if loaded == weights else v.of(loaded).load(source, weights)

    def _part(self, packed: Vec, part: int) -> Vec:
        """One of a pair of bfloat16 weights as float32; any other weights as they are."""
        if self._high_half is None:
            return packed
        return packed & self._high_half if part else (packed.view(S32) << 16).view(F32)

    def add_product(self, total: Vec, factor: Vec, weights: Vec) -> None:
        self.format.types.multiply_add([total], factor, [weights])


def _times_step(total: Vec, steps: Memory) -> Vec:
    v = total.v.of(F32)
    return v.unary("CVTDQ2PS", total) * v.load(steps)


def row_tiles(asm: Assembler, rows: Integer, height: int) -> Iterator[tuple[Int, int]]:
    """Generate a `for` body for each height of tile that `rows` can need: (first row, height).

    A short tile wastes the FMA units, so the last two tiles share their rows evenly.
    """
    if isinstance(rows, int):
        tiles = -(-rows // height)
        short, taller = divmod(rows, tiles)
        split = taller * (short + 1)
        for start, stop, size in (0, split, short + 1), (split, rows, short):
            for first in asm.range(start, stop, size, "rows") if start < stop else ():
                yield first, size
        return
    taken = asm.integer()
    for first in asm.range(0, rows, taken, "rows"):
        left = rows - first
        taken.set((left + 1) // 2)
        taken.set_if(left <= height, left)
        taken.set_if(left >= 2 * height, height)
        for size in asm.switch(taken, range(height, 0, -1), "height"):
            yield first, size


def panel_tiles(
    asm: Assembler, format: Format, rows: Integer, columns: int
) -> Iterator[tuple[Int, int]]:
    """As `row_tiles`, but twice as tall where a narrow panel would leave too few `CHAINS`."""
    is_narrow = format.sums.is_float and format.rows * -(-columns // format.lanes) < CHAINS
    height = format.rows * (2 if is_narrow else 1)
    if not is_narrow or isinstance(rows, int):
        yield from row_tiles(asm, rows, height)
        return
    rest = rows % height
    tall_rows = rows - rest
    for first in asm.range(0, tall_rows, height, "tall_rows"):
        yield first, height
    for first, size in row_tiles(asm, rest, format.rows):
        yield first + tall_rows, size
