"""The first half of the spread path: each input pixel times the weights of every tap at once.

Few output channels leave most lanes empty, but taps times channels fill them. A staged pixel then
starts with its products, `[tap][channel]`, and each output only has to add up its own.
"""

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.blocks import Block, Cursor, write_list
from jitgen.kernels.conv.config import Shape
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.staging import staged_rows
from jitgen.kernels.gemm.tile import Tile


def spread(
    asm: Assembler, shape: Shape, block: Block, source: Int, weights: Int, ahead: Prefetcher
) -> None:
    asm.comment("multiply each input pixel by every tap")
    packing, pitch = shape.packing, shape.staged_pitch
    first = block.scratch("pixels")
    end = first.copy()
    for row in staged_rows(asm, block, source, asm.args.scratch):
        products = Cursor(row.run.left * pitch + row.staged, [pitch])
        inputs = Cursor(row.source, [shape.source_pitch])
        if shape.stages:
            inputs = Cursor(products.start + shape.products_bytes, [pitch])
        end.set(write_list(asm, end, [row.run.columns], inputs, products))

    weights, section_bytes = weights.copy(), 4 * packing.section
    whole = packing.columns // packing.section * section_bytes
    for start, stop in (0, whole), (whole, 4 * packing.columns):
        vectors = -(-min(stop - start, section_bytes) // packing.format.width)
        for offset in asm.range(start, stop, section_bytes, "sections") if vectors else ():
            for pixels, rows in tiles.pixel_tiles(asm, first, end, vectors):
                tile = Tile(asm, packing.format, len(rows), vectors)
                tiles.add_channels(tile, packing, rows, asm.integer(0), weights.copy(), ahead)
                for index, sums in enumerate(tile.sums):
                    target = tiles.output_of(pixels, index).at(offset)
                    for vector, total in enumerate(sums):
                        tile.v.store(target + vector * tile.v.width, total)
            weights += packing.tap_bytes
