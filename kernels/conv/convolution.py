"""The convolution kernel, forward or transposed. It takes blocks until none is left."""

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.isa import Isa
from jitgen.kernels.conv import toom_cook
from jitgen.kernels.conv.arguments import ConvArguments
from jitgen.kernels.conv.config import ConvConfig, Path
from jitgen.kernels.conv.direct import Direct
from jitgen.kernels.conv.finishing import finish
from jitgen.kernels.conv.items import Item, claimed_items
from jitgen.kernels.conv.pipeline import pipeline_for
from jitgen.kernels.conv.pointwise import Pointwise
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.spreading import spread, spread_planes
from jitgen.kernels.conv.staging import stage


def generate(config: ConvConfig, isa: Isa) -> Kernel:
    name = "conv_transpose" if config.transposed else "conv"
    asm = Assembler(name, isa, ConvArguments, flush_subnormals=True)
    pipeline = pipeline_for(config, isa)
    in_scratch = asm.integer(-1)  # which input was staged last
    for number in claimed_items(asm):
        item = Item(asm, pipeline, number)
        wanted = number - item.place_in_group  # a group's sections all read the same input
        is_new = wanted - in_scratch
        in_scratch.set(wanted)
        if not pipeline.keeps_planes:
            _convolve(item, is_new)
            continue
        pointwise = Pointwise(item)
        with asm.when(pointwise.spare_pixels() >= 0):
            with asm.when(is_new != 0, "already_staged"):
                pointwise.stage()
            pointwise.compute(_prefetcher(item, outputs=False))
        with asm.otherwise():
            _convolve(item, is_new)
    return asm.finish()


def _convolve(item: Item, is_new: Int) -> None:
    asm, pipeline = item.asm, item.pipeline
    layer, tiling = pipeline.config.layer, pipeline.tiling
    if layer.spreads_planes:
        spread_planes(item)
    elif pipeline.stages and tiling.path is Path.DEPTHWISE:
        stage(item)
    elif pipeline.stages:
        with asm.when(is_new != 0, "already_staged"):
            stage(item)
    ahead = _prefetcher(item, outputs=pipeline.buffers or tiling.path is not Path.CHANNELS)
    if tiling.path is Path.SPREAD:
        spread(item, ahead)
    if layer.toom_cook:
        for sums in toom_cook.compute_or_fall_back(item, ahead, is_new):
            Direct(item, ahead).compute(sums)
    else:
        sums = item.block.scratch("buffer") if pipeline.buffers else item.outputs()[0].start
        Direct(item, ahead).compute(sums)
    for columns in item.widths() if pipeline.buffers else ():
        finish(item, columns)


def _prefetcher(item: Item, *, outputs: bool) -> Prefetcher:
    """It leaves out the `outputs` of tiles that fetch their own."""
    asm, pipeline, tiling = item.asm, item.pipeline, item.pipeline.tiling
    ahead = Prefetcher(asm, item.block.scratch("chunks"))
    if tiling.path is Path.DEPTHWISE:  # its tiles are bound by memory themselves
        return ahead
    with asm.when(asm.args.prefetches != 0, "cached"):
        asm.comment("list this item's output and the next one's input, to prefetch them")
        if outputs:
            item.prefetch_outputs(ahead)
        if not pipeline.config.layer.spreads_planes:  # which fetches them as it goes
            following = Item(asm, pipeline, item.number + 1)
            with asm.when(following.place_in_group == 0, "same_input"):
                following.prefetch_inputs(ahead)
        ahead.close()
    return ahead
