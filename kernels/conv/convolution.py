"""The transposed convolution kernel. It takes blocks of the output until none is left."""

from collections.abc import Iterator

from jitgen.asm.assembler import Arguments, Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.isa import Isa
from jitgen.kernels.conv.blocks import SHARE_BYTES, Block, Call, Share, advanced
from jitgen.kernels.conv.config import ConvConfig, Path, Shape, shape_for
from jitgen.kernels.conv.finishing import finish
from jitgen.kernels.conv.prefetching import Prefetcher
from jitgen.kernels.conv.products import Products
from jitgen.kernels.conv.spreading import spread
from jitgen.kernels.conv.staging import stage


class Item:
    """One section of one block, and where its arrays start."""

    def __init__(self, asm: Assembler, shape: Shape, number: Int) -> None:
        config, tiling, _ = shape
        block_number, self.section = divmod(number, tiling.groups * tiling.sections)
        group, self.place_in_group = divmod(self.section, tiling.sections)
        self.block = block = Block(asm, config.rank, block_number)
        self.channel = group * tiling.columns + self.place_in_group * tiling.section
        source_channel = self.channel if tiling.path is Path.DEPTHWISE else group * tiling.depth
        self.source = source_channel * block.geometry["source_channel_step"] + asm.args["source"]

    def first_input(self) -> Int:
        return advanced(self.source, self.block.positions, self.block.steps("source_step"))

    def first_output(self) -> Int:
        block = self.block
        steps = [block.geometry["target_channel_step"], *block.steps("target_step")]
        return advanced(block.asm.args.target, [self.channel, *block.origins], steps)


def generate(config: ConvConfig, isa: Isa) -> Kernel:
    asm = Assembler("conv_transpose", isa, Call, flush_subnormals=True)
    shape = shape_for(config, isa)
    tiling, depthwise = shape.tiling, shape.tiling.path is Path.DEPTHWISE
    in_scratch = asm.integer(-1)  # which input was staged last
    for number in _claimed_items(asm):
        item = Item(asm, shape, number)
        block = item.block
        if shape.stages and not depthwise:
            wanted = number - item.place_in_group  # a group's sections all read the same input
            with asm.when(wanted != in_scratch, "already_staged"):
                stage(asm, shape, block, item.source, tiling.depth)
                in_scratch.set(wanted)
        prefetcher = _prefetcher(asm, shape, item, number)
        weights = item.section * block.geometry["section_bytes"] + asm.args["weights"]
        if tiling.path is Path.SPREAD:
            spread(asm, shape, block, item.source, weights, prefetcher)
            weights.set(0)
        for columns in _section_widths(asm, shape, item.place_in_group):
            if shape.stages and depthwise:
                stage(asm, shape, block, item.source, columns)
            asm.comment(f"{columns} channels; lanes hold {tiling.path.value}")
            products = Products(shape, block, item.channel, columns, prefetcher)
            staged = asm.args.scratch if shape.reads_scratch else item.first_input()
            sums = block.scratch("buffer") if shape.buffers else item.first_output()
            for piece in block.pieces(staged, sums, weights):
                products.compute(piece)
            if shape.buffers:
                finish(asm, shape, block, item.channel, columns)
    return asm.finish()


def _claimed_items(asm: Assembler) -> Iterator[Int]:
    """Generate a `for` body for the items of this thread's share, then for what others left."""
    member = asm.args.member
    for turn in asm.range(member, member + asm.args["threads"], name="shares"):
        share = Arguments(Share, turn % asm.args.threads * SHARE_BYTES + asm.args["shares"])
        with asm.loop("items") as items:
            number = asm.integer(1)
            asm.LOCK_XADD(share["next"], number)
            items.exit_if(number >= share["stop"])
            yield number


def _prefetcher(asm: Assembler, shape: Shape, item: Item, number: Int) -> Prefetcher:
    prefetcher, axes = Prefetcher(asm, item.block.scratch("chunks")), shape.config.rank + 2
    if shape.tiling.path is Path.DEPTHWISE:  # its tiles are bound by memory themselves
        return prefetcher
    asm.comment("list this item's output and the next one's input, to prefetch them")
    if shape.buffers or shape.tiling.path is not Path.CHANNELS:
        prefetcher.add(item.block.output_sweep, item.first_output(), axes)
    following = Item(asm, shape, number + 1)
    with asm.when(following.first_input() != item.first_input(), "same_input"):
        prefetcher.add(item.block.input_sweep, following.first_input(), axes)
    prefetcher.close()
    return prefetcher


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
