"""Depthwise tiles that slide along a row, so that each input is loaded once for all its taps.

Every output adds its taps in the same order as in a tile of any pixels. So the pieces that are too
narrow, or lack taps, can take those tiles, and no result shows which ran.
"""

from collections.abc import Iterator, Sequence

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.kernels.conv.blocks import Piece
from jitgen.kernels.conv.config import Window
from jitgen.kernels.conv.cursors import ENTRY_BYTES
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vec


def misfit(asm: Assembler, window: Window, piece: Piece) -> Int:
    """Not 0 if the piece's rows cannot be slid along."""
    result = piece.taps[-1] - window.taps
    result.set_if(piece.pixels[-1] < _widths(asm)[-1], 1)
    return result


def row_tiles(asm: Assembler, first: Int, end: Int, width: Int) -> Iterator[tuple[Int, int]]:
    """Generate a `for` body for each width of tile: (its entries in a list of pixels, their count).

    A row's last tile may overlap the one before.
    """
    wide, narrow = sizes = [count * ENTRY_BYTES for count in _widths(asm)]
    row_bytes, taken = width * ENTRY_BYTES, asm.integer()
    for row in asm.range(first, end, row_bytes, "rows"):
        stop = row + row_bytes
        for start in asm.range(row, stop, taken, "tiles"):
            taken.set(wide)
            taken.set_if(stop - start <= narrow, narrow)
            taken.set_if(row_bytes < wide, narrow)
            pixels = start.at_most(stop - taken)
            for size in asm.switch(taken, sizes, "tile"):
                yield pixels, size // ENTRY_BYTES


def add_row(
    tile: Tile,
    window: Window,
    counts: Sequence[int],
    inputs: Int,
    pitch: Int,
    weights: Int,
    tap_bytes: int,
) -> None:
    """Add one row of taps. `counts` are each vector's active lanes."""
    v, (taps, stride) = tile.v, window
    for vector, count in enumerate(counts):
        place = inputs + vector * v.width
        factors: dict[int, Vec] = {}
        for index in range((len(tile.sums) - 1) * stride + taps):
            values = v.first(count).load(place.at())
            place += pitch
            for pixel, sums in enumerate(tile.sums):
                if 0 <= (tap := index - pixel * stride) < taps:
                    if tap not in factors:
                        factors[tap] = v.load(weights.at(tap * tap_bytes + vector * v.width))
                    tile.add_product(sums[vector], factors[tap], values)


def _widths(asm: Assembler) -> tuple[int, int]:
    """In pixels. The wider leaves registers for the weights of five taps or more."""
    return 6 if asm.isa.avx512 else 5, 3
