"""The convolution kernel, forward or transposed. It takes blocks until none is left."""

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.isa import Isa
from jitgen.kernels.conv import toom_cook
from jitgen.kernels.conv.arguments import ConvArguments
from jitgen.kernels.conv.config import ConvConfig, Path, pipeline_for
from jitgen.kernels.conv.direct import Direct
from jitgen.kernels.conv.finishing import finish
from jitgen.kernels.conv.items import Item, claimed_items
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.spreading import spread, spread_planes
from jitgen.kernels.conv.staging import stage


def generate(config: ConvConfig, isa: Isa) -> Kernel:
    name = "conv_transpose" if config.transposed else "conv"
    asm = Assembler(name, isa, ConvArguments, flush_subnormals=True)
    pipeline = pipeline_for(config, isa)
    tiling = pipeline.tiling
    in_scratch = asm.integer(-1)  # which input was staged last
    for number in claimed_items(asm):
        item = Item(asm, pipeline, number)
        wanted = number - item.place_in_group  # a group's sections all read the same input
        is_new = wanted - in_scratch
        if config.layer.spreads_planes:
            spread_planes(item)
        elif pipeline.stages and tiling.path is Path.DEPTHWISE:
            stage(item)
        elif pipeline.stages:
            with asm.when(is_new != 0, "already_staged"):
                stage(item)
                in_scratch.set(wanted)
        ahead = _prefetcher(item)
        if tiling.path is Path.SPREAD:
            spread(item, ahead)
        if config.layer.toom_cook:
            for sums in toom_cook.compute_or_fall_back(item, ahead, is_new):
                Direct(item, ahead).compute(sums)
        else:
            sums = item.block.scratch("buffer") if pipeline.buffers else item.outputs()[0].start
            Direct(item, ahead).compute(sums)
        for columns in item.widths() if pipeline.buffers else ():
            finish(item, columns)
    return asm.finish()


def _prefetcher(item: Item) -> Prefetcher:
    asm, pipeline, tiling = item.asm, item.pipeline, item.pipeline.tiling
    ahead = Prefetcher(asm, item.block.scratch("chunks"))
    if tiling.path is Path.DEPTHWISE:  # its tiles are bound by memory themselves
        return ahead
    with asm.when(asm.args.prefetches != 0, "cached"):
        asm.comment("list this item's output and the next one's input, to prefetch them")
        if pipeline.buffers or tiling.path is not Path.CHANNELS:
            item.prefetch_outputs(ahead)
        if not pipeline.config.layer.spreads_planes:  # which fetches them as it goes
            following = Item(asm, pipeline, item.number + 1)
            with asm.when(following.place_in_group == 0, "same_input"):
                following.prefetch_inputs(ahead)
        ahead.close()
    return ahead
