"""The transposed convolution kernel. It takes blocks of the output until none is left."""

from collections.abc import Iterator

from jitgen.arguments import layout
from jitgen.assembler import Assembler, Kernel
from jitgen.isa import Isa
from jitgen.kernels.conv.blocks import Block, Call, Geometry, Record, advanced
from jitgen.kernels.conv.config import ConvConfig, Path, Shape, tiling_for
from jitgen.kernels.conv.finishing import finish
from jitgen.kernels.conv.products import Products, Section
from jitgen.kernels.conv.staging import stage
from jitgen.scalars import Int


def generate(config: ConvConfig, isa: Isa) -> Kernel:
    asm = Assembler("conv_transpose", isa, Call, flush_subnormals=True)
    tiling = tiling_for(config.layer, isa)
    shape, depthwise = Shape(config, tiling), tiling.path is Path.DEPTHWISE
    in_scratch = asm.integer(-1)  # which input was staged last
    for item in _claimed_items(asm):
        number, section_number = divmod(item, tiling.groups * tiling.sections)
        group, place_in_group = divmod(section_number, tiling.sections)
        block = Block(asm, config.rank, number)
        channel = group * tiling.columns + place_in_group * tiling.section
        source_channel = channel if depthwise else group * tiling.depth
        source = source_channel * block.geometry["source_channel_step"] + asm.args["source"]
        weights = section_number * block.geometry["section_bytes"] + asm.args["weights"]

        if shape.stages and not depthwise:
            wanted = item - place_in_group  # a group's sections all read the same input
            with asm.when(wanted != in_scratch, "already_staged"):
                asm.comment("stage the input")
                stage(asm, shape, block, source, tiling.depth)
                in_scratch.set(wanted)
        for columns in _section_widths(asm, shape, place_in_group):
            if shape.stages and depthwise:
                asm.comment("stage the input")
                stage(asm, shape, block, source, columns)
            asm.comment(f"{columns} channels; lanes hold {tiling.path.value}")
            bias, scales = (channel * 4 + asm.args[field] for field in ("bias", "scales"))
            products = Products(asm, shape, block, Section(columns, bias, scales))
            staged = _staged(asm, shape, block, source)
            for piece in block.pieces(staged, _sums(asm, shape, block, channel), weights):
                products.compute(piece)
            if shape.buffers:
                asm.comment("finish the sums")
                finish(asm, shape, block, channel, columns)
    return asm.finish()


def _claimed_items(asm: Assembler) -> Iterator[Int]:
    geometry = Record(asm, Geometry, layout(Call).size)
    with asm.loop("claim") as claims:
        first = geometry.claim
        asm.LOCK_XADD(asm.args.next_item.at(), first)
        claims.exit_if(first >= asm.args["stop"])
        stop = (first + geometry["claim"]).at_most(asm.args["stop"])
        yield from asm.range(first, stop, name="items")


def _section_widths(asm: Assembler, shape: Shape, place_in_group: Int) -> Iterator[int]:
    """Generate a `for` body for a group's last section, and one for the others if they differ."""
    tiling = shape.tiling
    if tiling.sections == 1 or tiling.last_section == tiling.section:
        yield tiling.last_section
        return
    with asm.when(place_in_group == tiling.sections - 1):
        yield tiling.last_section
    with asm.otherwise():
        yield tiling.section


def _staged(asm: Assembler, shape: Shape, block: Block, source: Int) -> Int:
    """Where the tiles find the input of the block's first position."""
    if shape.stages:
        return asm.args.scratch
    return advanced(source, block.positions, block.steps("source_step"))


def _sums(asm: Assembler, shape: Shape, block: Block, channel: Int) -> Int:
    """Where the tiles put the block's first output."""
    if shape.buffers:
        return block.scratch("buffer")
    steps = [block.geometry["target_channel_step"], *block.steps("target_step")]
    return advanced(asm.args.target, [channel, *block.origins], steps)
