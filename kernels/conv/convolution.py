"""The convolution kernel, forward or transposed. It takes blocks until none is left."""

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.isa import Isa
from jitgen.kernels.conv import toom_cook
from jitgen.kernels.conv.arguments import ConvArguments
from jitgen.kernels.conv.config import ConvConfig, Path, pipeline_for
from jitgen.kernels.conv.direct import Direct
from jitgen.kernels.conv.finishing import finish
from jitgen.kernels.conv.items import Item, claimed_items
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.spreading import spread
from jitgen.kernels.conv.staging import stage


def generate(config: ConvConfig, isa: Isa) -> Kernel:
    name = "conv_transpose" if config.transposed else "conv"
    asm = Assembler(name, isa, ConvArguments, flush_subnormals=True)
    pipeline = pipeline_for(config, isa)
    tiling = pipeline.tiling
    in_scratch = asm.integer(-1)  # which input was staged last
    for number in claimed_items(asm):
        item = Item(asm, pipeline, number)
        if pipeline.stages and tiling.path is Path.DEPTHWISE:
            for columns in item.widths():
                stage(item, columns)
        elif pipeline.stages:
            wanted = number - item.place_in_group  # a group's sections all read the same input
            with asm.when(wanted != in_scratch, "already_staged"):
                stage(item, tiling.input_channels)
                in_scratch.set(wanted)
        ahead = _prefetcher(item, number)
        if tiling.path is Path.SPREAD:
            spread(item, ahead)
        if config.layer.toom_cook:
            for sums in toom_cook.compute_or_fall_back(item, ahead):
                Direct(item, ahead).compute(sums)
        else:
            sums = item.block.scratch("buffer") if pipeline.buffers else item.outputs()[0].start
            Direct(item, ahead).compute(sums)
        for columns in item.widths() if pipeline.buffers else ():
            finish(item, columns)
    return asm.finish()


def _prefetcher(item: Item, number: Int) -> Prefetcher:
    asm, pipeline, block = item.asm, item.pipeline, item.block
    config, tiling, _ = pipeline
    ahead = Prefetcher(asm, block.scratch("chunks"))
    if tiling.path is Path.DEPTHWISE:  # its tiles are bound by memory themselves
        return ahead
    with asm.when(asm.args.prefetches != 0, "cached"):
        asm.comment("list this item's output and the next one's input, to prefetch them")
        if pipeline.buffers or tiling.path is not Path.CHANNELS:
            extents, columns = block.extents(), min(tiling.section, tiling.columns)
            for view, pixels, varies in zip(
                block.outputs, item.outputs(), (True, *config.post_ops.varies), strict=True
            ):
                if varies:
                    with asm.when(view.channel_step * pixels.steps[-1] != 0, "broadcast"):
                        ahead.add(
                            pixels, extents, columns, view["channel_step"], config.result_last
                        )
        following = Item(asm, pipeline, number + 1)
        with asm.when(following.place_in_group == 0, "same_input"):
            origins, extents, source = [], [], block.inputs[0]
            for axis, start in zip(block.axes, following.block.scaled_positions("stride")):
                start += axis.shifts.at()
                origins.append(start.at_least(0))
                extents.append((start + axis["window"]).at_most(axis["inputs"]) - origins[-1])
            pixels = block.cursor(source, following.input_channel, origins)
            extents = [extent.at_least(0) for extent in extents]
            channels = tiling.input_channels
            ahead.add(pixels, extents, channels, source["channel_step"], config.source_last)
        ahead.close()
    return ahead
