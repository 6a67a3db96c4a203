"""Depthwise tiles that slide along a row, so that each input is loaded once for all its taps.

Every output adds its taps in the same order as in a tile of any pixels. So the pieces that are too
narrow, or lack taps, can take those tiles, and no result shows which ran.
"""

from collections.abc import Iterator, Sequence

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.kernels.conv.blocks import Piece
from jitgen.kernels.conv.config import Window
from jitgen.kernels.conv.cursors import walk
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vec


def misfit(asm: Assembler, window: Window, piece: Piece) -> Int:
    """Not 0 if the piece's rows cannot be slid along."""
    result = piece.taps[-1] - window.taps
    result.set_if(piece.pixels[-1] < _widths(asm)[-1], 1)
    return result


def row_tiles(asm: Assembler, piece: Piece) -> Iterator[tuple[Int, Int, int]]:
    """Generate a `for` body for each width of tile: (its first input, its first sums, its pixels).

    A row's last tile may overlap the one before.
    """
    (wide, narrow), (*outer, width), taken = _widths(asm), piece.pixels, asm.integer()
    for inputs, sums in walk(asm, "rows", outer, piece.staged, piece.sums):
        for start in asm.range(0, width, taken, "tiles"):
            taken.set(wide)
            taken.set_if(width - start <= narrow, narrow)
            taken.set_if(width < wide, narrow)
            first = start.at_most(width - taken)
            places = first * piece.staged.steps[-1] + inputs, first * piece.sums.steps[-1] + sums
            for pixels in asm.switch(taken, (wide, narrow), "tile"):
                yield *places, pixels


def stepping(start: Int, step: Int) -> Iterator[Int]:
    """One register, which moves on each time that it is asked for."""
    place = start.copy()
    while True:
        yield place
        place += step


def add_row(
    tile: Tile,
    window: Window,
    counts: Sequence[int],
    inputs: Int,
    pitch: Int,
    weights: Int,
    tap_step: int,
) -> None:
    """Add one row of taps. `counts` are each vector's active lanes."""
    v, (taps, stride, _) = tile.v, window
    for vector, count in enumerate(counts):
        factors: dict[int, Vec] = {}
        reach = range((len(tile.sums) - 1) * stride + taps)
        for index, place in zip(reach, stepping(inputs, pitch)):
            values = v.first(count).load(place.at(vector * v.width))
            for pixel, sums in enumerate(tile.sums):
                if 0 <= (tap := index - pixel * stride) < taps:
                    if tap not in factors:
                        factors[tap] = v.load(weights.at(tap * tap_step + vector * v.width))
                    tile.add_product(sums[vector], factors[tap], values)


def _widths(asm: Assembler) -> tuple[int, int]:
    """In pixels. The wider leaves registers for the weights of five taps or more."""
    return 6 if asm.isa.avx512 else 5, 3
