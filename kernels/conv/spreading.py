"""The first half of the spread path: each input pixel times the weights of every tap at once.

Few output channels leave most lanes empty, but taps times channels fill them. A staged pixel then
starts with its products, `[tap][channel]`, and each output only has to add up its own.
"""

from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.cursors import Cursor, write_list
from jitgen.kernels.conv.items import Item
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.staging import staged_runs
from jitgen.kernels.gemm.tile import Tile


def spread(item: Item, ahead: Prefetcher) -> None:
    asm, pipeline, block = item.asm, item.pipeline, item.block
    asm.comment("multiply each input pixel by every tap")
    packing, pitch = pipeline.packing, pipeline.staged_pitch
    first = block.scratch("pixels")
    end, source = first.copy(), block.cursor(block.inputs[0], item.input_channel)
    for run in staged_runs(item, asm.args.scratch, [source]):
        inputs = Cursor(run.places[0], source.steps[-1:])
        if pipeline.stages:
            inputs = Cursor(run.staged + pipeline.products_bytes, [pitch])
        end.set(write_list(asm, end, [run.pixels], inputs, Cursor(run.staged, [pitch])))
    with asm.when(end > first, "only_padding"):
        tiles.close_pixel_list(asm, end)

    for column, columns in tiles.panels(asm, packing, asm.integer(packing.columns)):
        vectors, offset = -(-columns // packing.format.lanes), column * 4
        panel = column // packing.panel * packing.tap_bytes + item.weights()
        for pixels, rows in tiles.pixel_tiles(asm, first, end, vectors):
            tile, channel = Tile(asm, packing.format, len(rows), vectors), asm.integer(0)
            channels = [row.at(channel) for row in rows]
            tiles.add_channels(tile, packing, channels, channel, panel.copy(), ahead)
            for index, sums in enumerate(tile.sums):
                target = tiles.output_of(pixels, index).at(offset)
                for vector, total in enumerate(sums):
                    tile.v.store(target + vector * tile.v.width, total)
