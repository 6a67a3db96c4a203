"""The loops around a GEMM tile: over panels, over any pixels, and along the depth."""

from collections.abc import Iterator, Sequence

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int
from jitgen.dtypes import F32
from jitgen.isa import CACHE_LINE, Isa
from jitgen.kernels.conv.config import Tiling
from jitgen.kernels.conv.cursors import ENTRY_BYTES
from jitgen.kernels.conv.prefetching import NextPanel, Prefetcher
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vectors

MAX_TILE_ROWS = 8  # each takes an address register

_PRODUCTS_PER_TRIP = 48
_PRODUCT_BYTES_PER_CHUNK = 64 * 160  # about 160 cycles, which leaves memory time to answer
_TILES_PER_PREFETCHED_PANEL = 4


def panels(asm: Assembler, tiling: Tiling, columns: Int) -> Iterator[tuple[Int, int]]:
    """Generate a `for` body for each width of panel in a section: (first column, columns)."""
    for first in asm.range(0, columns, tiling.panel, "panels"):
        for width in widths(asm, columns - first, tiling.panel, tiling.columns):
            yield first, width


def widths(asm: Assembler, left: Int, whole: int, total: int) -> Iterator[int]:
    """Generate a `for` body for a whole part of `total`, and one for a short last part."""
    if total < whole or total % whole == 0:
        yield min(total, whole)
        return
    with asm.when(left < whole):
        yield total % whole
    with asm.otherwise():
        yield whole


def row_tiles(
    asm: Assembler, first: Int, end: Int, row_bytes: int, vectors: int
) -> Iterator[tuple[Int, int]]:
    """Generate a `for` body for each height of tile: (its first row, its rows).

    The last tile may reach past the end.
    """
    sizes, taken = [rows * row_bytes for rows in heights(vectors, asm.isa)], asm.integer()
    for start in asm.range(first, end, taken, "tiles"):
        left = end - start
        taken.set(sizes[0])
        if 2 * sizes[1] > sizes[0]:  # two short tiles waste less than a full one and a short one
            taken.set_if(left <= 2 * sizes[1], sizes[1])
            taken.set_if(left <= sizes[0], sizes[0])
        for shorter in sizes[1:]:
            taken.set_if(left <= shorter, shorter)
        for size in asm.switch(taken, sizes, "tile"):
            yield start, size // row_bytes


def close_pixel_list(asm: Assembler, end: Int) -> None:
    asm.comment("a tile that is too tall computes the last pixel again")
    entries = Vectors(asm, F32, ENTRY_BYTES)
    last = entries.load(end.at(-ENTRY_BYTES))
    for extra in range(MAX_TILE_ROWS - 1):
        entries.store(end.at(extra * ENTRY_BYTES), last)


def pixel_tiles(
    asm: Assembler, first: Int, end: Int, vectors: int
) -> Iterator[tuple[Int, list[Int]]]:
    """Generate a `for` body for each height of tile: (its list entries, its pixels' inputs)."""
    for pixels, rows in row_tiles(asm, first, end, ENTRY_BYTES, vectors):
        yield pixels, [asm.integer(pixels.at(row, ENTRY_BYTES)) for row in range(rows)]


def outputs_of(pixels: Int) -> Iterator[Int]:
    """Where each of a tile's rows goes."""
    return (Int(pixels.builder, pixels.at(row * ENTRY_BYTES + 8)) for row in range(MAX_TILE_ROWS))


def lane_counts(columns: int, lanes: int) -> list[int]:
    """The active lanes of each vector across a tile."""
    return [min(lanes, columns - first) for first in range(0, columns, lanes)]


def add_channels(
    tile: Tile,
    tiling: Tiling,
    rows: Sequence[Memory],
    moving: Int,
    weights: Int,
    ahead: NextPanel | Prefetcher | None = None,
) -> None:
    """Add each row's channels times one tap's weights.

    The rows' addresses hold the register `moving`. It and `weights` move past what they read.
    """
    format = tiling.format
    for step in depth_steps(tile, tiling, moving, format.left_bytes, weights, ahead):
        first = weights.at(step * tiling.step_bytes)
        tile.add_group(
            [row + step * format.left_bytes for row in rows],
            [first + vector * format.vector_bytes for vector in range(len(tile.sums[0]))],
        )


def depth_steps(
    tile: Tile,
    tiling: Tiling,
    inputs: Int,
    input_step: int,
    weights: Int,
    ahead: NextPanel | Prefetcher | None = None,
) -> Iterator[int]:
    """Generate a `for` body for each step along the depth, counted from the two addresses."""
    unroll = min(4, max(1, _PRODUCTS_PER_TRIP // _products(tile)))
    if tiling.steps * _products(tile) <= 2 * _PRODUCTS_PER_TRIP:
        unroll = tiling.steps
    trips, rest = divmod(tiling.steps, unroll)
    with tile.asm.repeat(trips, "depth", align=True):
        if isinstance(ahead, NextPanel):
            ahead.fetch(-(-unroll * tiling.step_bytes // CACHE_LINE // _TILES_PER_PREFETCHED_PANEL))
        elif ahead:  # few output channels do little work for each byte of input
            ahead.fetch(1)
        yield from range(unroll)
        inputs += unroll * input_step
        weights += unroll * tiling.step_bytes
    yield from range(rest)
    inputs += rest * input_step
    weights += rest * tiling.step_bytes


def chunks_per_tap(tile: Tile, tiling: Tiling) -> int:
    """How much there is time to prefetch while a tile adds one tap."""
    return -(-_products(tile) * tiling.steps * tile.v.width // _PRODUCT_BYTES_PER_CHUNK)


def _products(tile: Tile) -> int:
    """The multiplies of one step along the depth."""
    return len(tile.sums) * len(tile.sums[0]) * tile.format.left_bytes // 4


def heights(vectors: int, isa: Isa) -> tuple[int, ...]:
    """The rows of a full tile of this width, then of the tiles that finish a list of pixels."""
    if vectors <= (2 if isa.avx512 else 1):
        return MAX_TILE_ROWS, 4
    return (6, 4, 2) if isa.avx512 else (6, 4)
