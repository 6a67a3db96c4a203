"""Toom-Cook convolution of one block: transform the inputs, multiply at each point, transform back.

Each phase is a convolution of its own. Its taps are split into groups, each of which a `Transform`
covers: first by their remainder under the stride, and then into runs. The groups' inputs are
transformed separately and laid end to end, so at each point there is one matrix product, whose rows
are the block's tiles. Under a dilation, tiles interleave.

Transformed weights are `[group][section][phase][point][panel][tap group][depth][column]`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.scalars import Int, Integer, Source
from jitgen.dtypes import F32
from jitgen.kernels.conv import tiles
from jitgen.kernels.conv.blocks import first_tap_offset, phase_of
from jitgen.kernels.conv.config import Pipeline
from jitgen.kernels.conv.cursors import ENTRY_BYTES, Cursor, divided_up, walk, write_list
from jitgen.kernels.conv.items import Item
from jitgen.kernels.conv.prefetching import CHUNK_BYTES, NextPanel, Prefetcher
from jitgen.kernels.gemm.tile import Tile
from jitgen.simd.vectors import Vec, Vectors


class _Pass(NamedTuple):
    """A matrix that is applied along one axis."""

    inputs: int
    outputs: int
    apply: Callable[[Sequence[Vec]], Iterator[Vec]]


def compute_or_fall_back(item: Item, ahead: Prefetcher) -> Iterator[Int]:
    """Fill the buffer. The `for` body must compute the block directly, at the given address.

    It runs if the call asks for the direct method, or if a sum is not finite: the transforms take a
    NaN or an infinity to its whole tile. Only such sums are replaced, so that no result depends on
    where blocks end.
    """
    asm, block = item.asm, item.block
    buffer, sums = block.scratch("buffer"), block.scratch("buffer")
    needs_direct = asm.integer(1)
    with asm.when(asm.args.transformed_weights != 0, "direct_only"):
        needs_direct.set(_ToomCook(item, ahead).compute())
        sums.set(block.scratch("spare_buffer"))
    with asm.when(needs_direct != 0, "all_finite"):
        yield sums
        asm.comment("replace the sums that are not finite")
        v = Vectors(asm, F32, item.pipeline.tiling.format.width)
        for offset in asm.range(0, sums - buffer, v.width, "replace"):
            fast = v.load(buffer.at(offset))
            kept = v.where(v.is_nan(fast - fast), v.load(sums.at(offset)), fast)
            v.store(buffer.at(offset), kept)


def panel_bytes(pipeline: Pipeline) -> int:
    """The size of one panel's transformed weights at one point."""
    config, tiling, _ = pipeline
    assert config.layer.toom_cook is not None
    return config.layer.toom_cook.tap_groups * tiling.depth * tiling.step_bytes


class _ToomCook:
    def __init__(self, item: Item, ahead: Prefetcher) -> None:
        self.item, self.ahead, self.asm, self.block = item, ahead, item.asm, item.block
        self.pipeline, self.tiling = item.pipeline, item.pipeline.tiling
        assert self.pipeline.config.layer.toom_cook is not None
        self.method = self.pipeline.config.layer.toom_cook
        self.v = Vectors(self.asm, F32, self.tiling.format.width)
        self.spatial = [*zip(self.block.axes[1:], self.method.transforms, strict=True)]
        self.transformed = [(axis, each) for axis, each in self.spatial if each.points > 1]

    def compute(self) -> Int:
        """Give a number that is not zero if any sum is not finite."""
        asm, v, args = self.asm, self.v, self.asm.args
        names = " x ".join(str(transform) for _, transform in self.transformed)
        asm.comment(f"Toom-Cook {names}, with {self.method.tap_groups} groups of taps")
        poison = asm.local(v.width)
        v.store(poison, v.zeros())
        phases = asm.integer(1)
        for axis in self.block.axes[1:]:
            phases *= axis["phases"]
        weights = (
            self.item.section * args["transformed_section_bytes"] + args["transformed_weights"]
        )
        for phase in asm.range(0, phases, name="phases"):
            listed = self._list_tiles(phase)
            self._transform_inputs(*listed)
            self._multiply(weights, (listed[1] - listed[0]) // ENTRY_BYTES)
            flagged = v.load(poison)
            self._transform_products(*listed, flagged)
            v.store(poison, flagged)
        found = asm.integer(poison)
        for offset in range(8, v.width, 8):
            found |= poison + offset
        return found

    def _list_tiles(self, phase: Int) -> tuple[Int, Int]:
        """List where each tile of a phase starts, among the staged pixels and in the buffer."""
        asm, block = self.asm, self.block
        (images, *extents), batch = block.extents(), block.axes[0]
        staged, sums = asm.args.scratch, block.scratch("buffer")
        loops: list[tuple[Int, Source, Source]] = []  # a count, and the two steps
        for (axis, transform), extent in reversed([*zip(self.spatial, extents, strict=True)]):
            phase, number = divmod(phase, axis.phases)
            staged += first_tap_offset(axis, phase_of(axis, number))
            sums += number * axis["sums_step"]
            count = divided_up(extent - number, axis.phases)
            steps = axis.staged_step * axis["stride"], axis.sums_step * axis["phases"]
            if transform.points > 1:
                loops.insert(0, (axis.spacing, *steps))
                covered = axis.spacing * transform.outputs
                count, steps = divided_up(count, covered), (steps[0] * covered, steps[1] * covered)
            loops.insert(0, (count, *steps))
        loops.insert(0, (images, batch["staged_step"], batch["sums_step"]))
        counts, staged_steps, sums_steps = zip(*loops, strict=True)
        first = block.scratch("pixels")
        cursors = Cursor(staged, staged_steps), Cursor(sums, sums_steps)
        return first, write_list(asm, first, counts, *cursors)

    def _transform_inputs(self, first: Int, end: Int) -> None:
        asm, depth_bytes = self.asm, 4 * self.tiling.depth
        asm.comment("transform the inputs")
        groups = self._list_tap_groups()
        passes = [_Pass(each.points, each.points, each.to_points) for _, each in self.transformed]
        steps = [axis.tap_staged_step * axis["stride"] for axis, _ in self.transformed]
        point_steps = self._point_steps("inputs_point_step")
        row = self.block.scratch("point_inputs")
        for tile in asm.range(first, end, ENTRY_BYTES, "tiles"):
            target = row.copy()
            for group in asm.range(*groups, 8, "tap_groups") if groups else [None]:
                source = Cursor(
                    asm.integer(tile.at()) + (0 if group is None else group.at()), steps
                )
                self._transform(passes, source, Cursor(target, point_steps), depth_bytes)
                target += depth_bytes
            row += self.pipeline.transformed_pitch

    def _list_tap_groups(self) -> tuple[Int, Int] | None:
        """List the offset of each group's first tap, unless there is only one."""
        if self.method.tap_groups == 1:
            return None
        counts, steps = [], []
        for axis, transform in self.spatial:
            step = axis.tap_staged_step
            counts += [axis.tap_groups, axis.input_phases]
            steps += [step * axis["input_phases"] * transform.taps, step]
        first = self.block.scratch("taps")
        return first, write_list(self.asm, first, counts, Cursor(self.asm.integer(0), steps))

    def _multiply(self, weights: Int, count: Int) -> None:
        """Multiply at every point. `weights` moves on to the next phase's."""
        asm, tiling, size = self.asm, self.tiling, panel_bytes(self.pipeline)
        asm.comment("one matrix product at each point")
        pitch, inputs = self.pipeline.transformed_pitch, self.block.scratch("point_inputs")
        products, inputs_bytes = self.block.scratch("point_products"), count * pitch
        for point in asm.range(0, self.method.points, name="points"):
            groups: Integer = self.method.tap_groups
            if groups != 1:
                groups = asm.integer(groups)
                groups.set_if(point == self.method.points - 1, asm.args["last_point_groups"])
            panel, end = weights.copy(), inputs + inputs_bytes
            for first, columns in tiles.panels(asm, tiling, self.item.columns):
                vectors, target = -(-columns // self.v.lanes), first * 4 + products
                next_panel = NextPanel(asm, panel, size)
                for row, height in tiles.row_tiles(asm, inputs, end, pitch, vectors):
                    tile = Tile(asm, tiling.format, height, vectors)
                    next_panel.start_tile()
                    self.ahead.fetch(self._chunks_per_tile(tile))
                    left, right = row.copy(), panel.copy()
                    with asm.repeat(groups, "tap_groups"):
                        rows = [left.at(index, pitch) for index in range(height)]
                        tiles.add_channels(tile, tiling, rows, left, right, next_panel)
                    for index, sums in enumerate(tile.sums):
                        for vector, total in enumerate(sums):
                            offset = index * tiling.buffer_pitch + vector * self.v.width
                            self.v.store(target.at(offset), total)
                    target += height * tiling.buffer_pitch
                panel += size
            weights += size * (tiling.section // tiling.panel)
            inputs += asm.args["inputs_point_step"]
            products += asm.args["products_point_step"]

    def _chunks_per_tile(self, tile: Tile) -> int:
        """The rate that gets through a block's arrays by the time that its products are done."""
        config, tiling, _ = self.pipeline
        outputs = len(tile.sums)
        for _, transform in self.transformed:
            outputs *= transform.outputs
        channels = tiling.depth * self.method.tap_groups
        channels += tiling.section * (1 + sum(config.post_ops.varies))
        tiles_per_row = self.method.points * tiling.section // tiling.panel
        return -(-4 * channels * outputs // (CHUNK_BYTES * tiles_per_row))

    def _transform_products(self, first: Int, end: Int, poison: Vec) -> None:
        asm, v = self.asm, self.v
        asm.comment("transform the products to sums")
        passes = [
            _Pass(each.points, each.outputs, each.from_points) for _, each in self.transformed
        ]
        steps = [axis.sums_step * axis["phases"] * axis["spacing"] for axis, _ in self.transformed]
        point_steps = self._point_steps("products_point_step")
        bias, scales = (self.item.channel * 4 + asm.args[field] for field in ("bias", "scales"))

        def finished(sums: Iterator[Vec], offset: Int) -> Iterator[Vec]:
            biases, total = v.load(bias.at(offset)), None
            for value in sums:
                total = value if total is None else total + value
                scaled = self.pipeline.config.scaled
                yield (value * v.load(scales.at(offset)) if scaled else value) + biases
            assert total is not None
            poison.set(poison | (total - total))

        row, size = self.block.scratch("point_products"), self.item.columns * 4
        for tile in asm.range(first, end, ENTRY_BYTES, "tiles"):
            target = Cursor(asm.integer(tile.at(8)), steps)
            self._transform(passes, Cursor(row, point_steps), target, size, finished)
            row += self.tiling.buffer_pitch

    def _point_steps(self, field: str) -> list[Int]:
        step = self.asm.integer(self.asm.args[field])
        return [step * each.points for _, each in self.transformed[1:]] + [step]

    def _transform(
        self,
        passes: Sequence[_Pass],
        source: Cursor,
        target: Cursor,
        size: Integer,
        finished: Callable[[Iterator[Vec], Int], Iterator[Vec]] = lambda values, _: values,
    ) -> None:
        """Apply one or two passes to a tile, for `size` bytes of channels."""
        asm, v = self.asm, self.v

        def line(each: _Pass, source: Cursor, target: Cursor, is_last: bool) -> None:
            read_step, write_step = asm.integer(source.steps[0]), asm.integer(target.steps[0])
            for offset in asm.range(0, size, v.width, "channels"):
                read, written, values = source.start + offset, target.start + offset, []
                for index in range(each.inputs):
                    read += read_step if index else 0
                    values.append(v.load(read.at()))
                results = each.apply(values)
                for index, value in enumerate(finished(results, offset) if is_last else results):
                    written += write_step if index else 0
                    v.store(written.at(), value)

        if len(passes) == 1:
            line(passes[0], source, target, True)
            return
        down, across = passes
        pitch = between_passes_pitch(self.pipeline)
        between = Cursor(self.block.scratch("strip"), [across.outputs * pitch, pitch])
        for read, written in walk(asm, [down.inputs], source, between):
            line(across, Cursor(read, source.steps[1:]), Cursor(written, [pitch]), False)
        columns = (Cursor(each.start, each.steps[1:]) for each in (between, target))
        for read, written in walk(asm, [across.outputs], *columns):
            line(down, Cursor(read, between.steps), Cursor(written, target.steps), True)


def between_passes_pitch(pipeline: Pipeline) -> int:
    """The bytes of each point of a 2-D tile that is transformed along one axis only."""
    return max(pipeline.staged_pitch, pipeline.tiling.buffer_pitch) | 64
