"""The loops around a GEMM tile whose rows may be any pixels."""

from collections.abc import Iterator, Sequence

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.isa import Isa
from jitgen.kernels.conv.blocks import ENTRY_BYTES
from jitgen.kernels.conv.config import Tiling
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vectors

MAX_TILE_ROWS = 8  # each takes an address register

_PRODUCTS_PER_TRIP = 48
_PRODUCT_BYTES_PER_CHUNK = 64 * 160  # about 160 cycles, which leaves memory time to answer


def pixel_tiles(
    asm: Assembler, first: Int, end: Int, vectors: int
) -> Iterator[tuple[Int, list[Int]]]:
    """Generate a `for` body for each height of tile: (its list entries, its pixels' inputs)."""
    asm.comment("a tile that is too tall computes the last pixel again")
    entries = Vectors(asm, F32, ENTRY_BYTES)
    last = entries.load(end.at(-ENTRY_BYTES))
    for extra in range(MAX_TILE_ROWS - 1):
        entries.store(end.at(extra * ENTRY_BYTES), last)
    sizes, taken = [rows * ENTRY_BYTES for rows in _heights(vectors, asm.isa)], asm.integer()
    for pixels in asm.range(first, end, taken, "tiles"):
        left = end - pixels
        taken.set(sizes[0])
        for shorter in sizes[1:]:
            taken.set_if(left <= shorter, shorter)
        for size in asm.switch(taken, sizes, "tile"):
            yield pixels, [asm.integer(pixels.at(row)) for row in range(0, size, ENTRY_BYTES)]


def output_of(pixels: Int, row: int) -> Int:
    """Where one of a tile's rows goes."""
    return Int(pixels.builder, pixels.at(row * ENTRY_BYTES + 8))


def lane_counts(columns: int, lanes: int) -> list[int]:
    """The active lanes of each vector across a tile."""
    return [min(lanes, columns - first) for first in range(0, columns, lanes)]


def add_channels(
    tile: Tile, tiling: Tiling, rows: Sequence[Int], offset: Int, weights: Int, ahead: Prefetcher
) -> None:
    """Add the channels at `offset` from each row, times one tap's weights. Both addresses move."""
    format = tiling.format
    for step in depth_steps(tile, tiling, offset, format.left_bytes, weights, ahead):
        first = weights.at(step * tiling.step_bytes)
        tile.add_group(
            [row.at(offset) + step * format.left_bytes for row in rows],
            [first + vector * format.vector_bytes for vector in range(len(tile.sums[0]))],
        )


def depth_steps(
    tile: Tile, tiling: Tiling, inputs: Int, input_step: int, weights: Int, ahead: Prefetcher
) -> Iterator[int]:
    """Generate a `for` body for each step along the depth, counted from the two addresses."""
    products = len(tile.sums) * len(tile.sums[0]) * tiling.format.left_bytes // 4
    ahead.fetch(-(-products * tiling.steps * tile.v.width // _PRODUCT_BYTES_PER_CHUNK))
    unroll = min(4, max(1, _PRODUCTS_PER_TRIP // products))
    trips, rest = divmod(tiling.steps, unroll)
    with tile.asm.repeat(trips, "depth", align=True):
        yield from range(unroll)
        inputs += unroll * input_step
        weights += unroll * tiling.step_bytes
    yield from range(rest)


def _heights(vectors: int, isa: Isa) -> tuple[int, ...]:
    """The rows of a full tile of this width, then of the tiles that finish a list of pixels."""
    if vectors <= (2 if isa.avx512 else 1):
        return MAX_TILE_ROWS, 4
    return (6, 4, 2) if isa.avx512 else (6, 4)
