"""The kernel that sums a forward convolution's gradient with respect to its weights.

It is the transpose of Toom-Cook's products: at each point, the transformed inputs times the
transformed gradients, summed over the tiles. The sums are laid out as transformed weights are.
With F(1, 1) on every axis, that is the direct method.

The blocks are split into parts by the shape alone, and each part has sums of its own. An item is
one section of one part. The result's `ArrayRecord` is the output's gradient, and
`transformed_weights` is the address of the sums.
"""

from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.isa import CACHE_LINE, Isa
from jitgen.kernels.conv import staging, tiles
from jitgen.kernels.conv.arguments import ConvArguments
from jitgen.kernels.conv.blocks import Record, arguments_bytes
from jitgen.kernels.conv.config import ConvConfig, Path
from jitgen.kernels.conv.items import Item, claimed_items
from jitgen.kernels.conv.pipeline import pipeline_for
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.tile_transforms import TileTransforms
from jitgen.kernels.conv.toom_cook import chunks_per_tile
from jitgen.kernels.gemm.tile import Operand, Tile, row_tiles

_TALLEST_TILE = 12
_DEPTHWISE_VECTORS = 8


class Parts(NamedTuple):
    """It follows the other arguments."""

    parts: int
    blocks: int
    first: int  # the blocks of each part that this run takes
    stop: int


def generate(config: ConvConfig, isa: Isa) -> Kernel:
    asm = Assembler("conv_backward_weights", isa, ConvArguments, flush_subnormals=True)
    pipeline, parts = pipeline_for(config, isa), Record(asm, Parts, arguments_bytes(config))
    tiling = pipeline.tiling
    sections = tiling.groups * tiling.sections
    for number in claimed_items(asm):
        sums = number * asm.args["transformed_section_bytes"] + asm.args["transformed_weights"]
        with asm.when(parts.first == 0, "started"):
            staging.clear(
                asm, sums, sums + asm.args["transformed_section_bytes"], tiling.format.width
            )
        part, section = divmod(number, sections)
        start, stop = ((part + n) * parts["blocks"] // parts.parts for n in (0, 1))
        stop = stop.at_most(start + parts["stop"])
        for block in asm.range(start + parts["first"], stop, name="blocks"):
            _add_block(Item(asm, pipeline, block * sections + section), sums)
    return asm.finish()


def _add_block(item: Item, sums: Int) -> None:
    asm, pipeline, tiling = item.asm, item.pipeline, item.pipeline.tiling
    staging.stage(item)
    staging.stage_gradient(item)
    ahead = Prefetcher(asm, item.block.scratch("chunks"))
    if tiling.path is not Path.DEPTHWISE:
        following = Item(asm, pipeline, item.number + tiling.groups * tiling.sections)
        following.prefetch_inputs(ahead)
        following.prefetch_outputs(ahead)
        ahead.close()
    asm.comment(str(pipeline.toom_cook))
    transforms = TileTransforms(item, asm.integer(0))
    if tiling.path is Path.DEPTHWISE:
        _add_lanewise(item, transforms, sums.copy())
    else:
        transforms.inputs_to_points()
        transforms.gradients_to_points()
        _add_products(item, ahead, sums.copy(), transforms.count())


def _add_products(item: Item, ahead: Prefetcher, sums: Int, count: Int) -> None:
    asm, pipeline, tiling = item.asm, item.pipeline, item.pipeline.tiling
    asm.comment("one matrix product at each point")
    format, method, size = tiling.format, pipeline.toom_cook, pipeline.transformed_panel_bytes
    inputs, gradients = item.block.scratch("point_inputs"), item.block.scratch("point_products")
    with asm.repeat(method.points, "points"):
        panel = sums.copy()
        for first, columns in tiles.panels(asm, tiling, item.columns):
            offsets = range(0, 4 * columns, format.width)
            right = Operand(first * 4 + gradients, offsets, pipeline.products_pitch)
            tallest = min(_TALLEST_TILE, asm.isa.vector_registers * 3 // 4 // len(offsets))
            for row, height in row_tiles(asm, method.tap_groups * tiling.depth, tallest):
                target = row * tiling.step_bytes + panel
                for line in range(0, height * tiling.step_bytes, CACHE_LINE):
                    asm.PREFETCHT0(target.at(line).sized(1))
                ahead.fetch(chunks_per_tile(pipeline, height))
                tile = Tile(asm, format, height, len(offsets))
                left = Operand(
                    row * 4 + inputs, range(0, 4 * height, 4), pipeline.transformed_pitch
                )
                tile.accumulate(left, right, count, unroll=1)
                for index, totals in enumerate(tile.sums):
                    for offset, total in zip(offsets, totals, strict=True):
                        place = target.at(index * tiling.step_bytes + offset)
                        tile.v.store(place, total + tile.v.load(place))
            panel += size
        sums += size * (tiling.section // tiling.panel)
        inputs += asm.args["inputs_point_step"]
        gradients += asm.args["products_point_step"]


def _add_lanewise(item: Item, transforms: TileTransforms, sums: Int) -> None:
    """Depthwise: each tap's inputs times the gradients, channel by channel."""
    asm, v = item.asm, transforms.v
    for tap in asm.range(*transforms.list_tap_groups(), FIELD_BYTES, "taps"):
        shift = asm.integer(tap.at())
        for columns in item.widths():
            offsets = range(0, 4 * columns, v.width)
            for first in range(0, len(offsets), _DEPTHWISE_VECTORS):
                totals = {offset: v.zeros() for offset in offsets[first:][:_DEPTHWISE_VECTORS]}
                for inputs, gradients in transforms.each_tile():
                    for offset, total in totals.items():
                        total.add_product(v.load(inputs.at(shift) + offset), gradients.at(offset))
                for offset, total in totals.items():
                    v.store(sums.at(offset), total + v.load(sums.at(offset)))
        sums += item.pipeline.tiling.step_bytes
