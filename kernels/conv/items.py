"""The kernel's unit of work, and how threads share it out."""

from collections.abc import Iterator

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.arguments import COUNTER_BYTES
from jitgen.kernels.conv.blocks import Block
from jitgen.kernels.conv.config import Path
from jitgen.kernels.conv.cursors import Cursor
from jitgen.kernels.conv.pipeline import Pipeline
from jitgen.kernels.conv.prefetching import Prefetcher


class Item:
    """One section of one block."""

    def __init__(self, asm: Assembler, pipeline: Pipeline, number: Int) -> None:
        self.asm, self.pipeline, tiling = asm, pipeline, pipeline.tiling
        self.number = number
        block_number, self.section = divmod(number, tiling.groups * tiling.sections)
        self.group, self.place_in_group = divmod(self.section, tiling.sections)
        self.block = Block(asm, pipeline.config, block_number)
        first_column = self.place_in_group * tiling.section
        self.columns = (tiling.columns - first_column).at_most(tiling.section)
        self.channel = self.group * tiling.columns + first_column
        depthwise = tiling.path is Path.DEPTHWISE
        self.input_channel = self.channel if depthwise else self.group * tiling.input_channels

    def widths(self) -> Iterator[int]:
        """Generate a `for` body for each number of columns that a section can have."""
        tiling = self.pipeline.tiling
        return tiles.widths(self.asm, self.columns, tiling.section, tiling.columns)

    def weights(self) -> Int:
        """The address of the section's first panel."""
        tiling, args = self.pipeline.tiling, self.asm.args
        panel = self.group * tiling.panels + self.place_in_group * (tiling.section // tiling.panel)
        return panel * args["panel_bytes"] + args["weights"]

    def first_input(self) -> Cursor:
        """Where a tap with no shift reads for the block's first position."""
        block = self.block
        return block.cursor(block.inputs[0], self.input_channel, block.scaled_positions("stride"))

    def outputs(self) -> list[Cursor]:
        """The block's place in the result, and then in each post-op operand."""
        origins = self.block.scaled_positions("phases")
        return [self.block.cursor(view, self.channel, origins) for view in self.block.outputs]

    def prefetch_inputs(self, ahead: Prefetcher) -> None:
        (config, tiling, _), block = self.pipeline, self.block
        origins, extents, source = [], [], block.inputs[0]
        for axis, start in zip(block.axes, block.scaled_positions("stride"), strict=True):
            start += axis.shifts.at()
            origins.append(start.at_least(0))
            stop = (start + axis["window"]).at_most(axis["inputs"])
            extents.append((stop - origins[-1]).at_least(0))
        pixels, step = block.cursor(source, self.input_channel, origins), source["channel_step"]
        ahead.add(pixels, extents, tiling.input_channels, step, config.source_last)

    def prefetch_outputs(self, ahead: Prefetcher) -> None:
        """The result, and the operands that are as large."""
        (config, tiling, _), extents = self.pipeline, self.block.extents()
        columns, vary = min(tiling.section, tiling.columns), (True, *config.post_ops.varies)
        for view, pixels, varies in zip(self.block.outputs, self.outputs(), vary, strict=True):
            if varies:
                with self.asm.when(view.channel_step * pixels.steps[-1] != 0, "broadcast"):
                    ahead.add(pixels, extents, columns, view["channel_step"], config.result_last)


def claimed_items(asm: Assembler) -> Iterator[Int]:
    """Generate a `for` body for the items of this thread's share, then for what others left."""
    args, member = asm.args, asm.args.member
    for turn in asm.range(member, member + args["threads"], name="shares"):
        share = turn % args.threads
        first, stop = ((share + n) * args["items"] // args.threads for n in (0, 1))
        counter = share * COUNTER_BYTES + args["counters"]
        with asm.loop("items") as items:
            number = asm.integer(1)
            asm.LOCK_XADD(counter.at(), number)
            number += first
            items.exit_if(number >= stop)
            yield number + args["first_item"]
