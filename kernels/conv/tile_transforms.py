"""Moving a block's Toom-Cook tiles between its pixels and the points.

Each phase is a convolution of its own. Its taps are split into groups, each of which a `Transform`
covers: first by their remainder under the stride, and then into runs. The groups' inputs are
transformed separately and laid end to end, so at each point there is one matrix, whose rows are
the tiles. Under a dilation, tiles interleave.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.scalars import Int, Integer, Source
from jitgen.dtypes import F32
from jitgen.kernels.conv.blocks import first_tap_offset, phase_of
from jitgen.kernels.conv.cursors import ENTRY_BYTES, Cursor, divided_up, walk, write_list
from jitgen.kernels.conv.items import Item
from jitgen.kernels.gemm.scaling import scale_row
from jitgen.simd.loops import Array
from jitgen.simd.vectors import Vec, Vectors

# Takes a line of results and their channels' offset, and gives what to store.
Finisher = Callable[[Iterator[Vec], Int], Iterator[Vec]]


class _Pass(NamedTuple):
    """A matrix that is applied along one axis."""

    inputs: int
    outputs: int
    apply: Callable[[Sequence[Vec]], Iterator[Vec]]


class TileTransforms:
    """The tiles of one phase of an item."""

    def __init__(self, item: Item, phase: Int) -> None:
        self.item, self.asm, self.block = item, item.asm, item.block
        self.pipeline, self.method = item.pipeline, item.pipeline.toom_cook
        self.v = Vectors(self.asm, F32, self.pipeline.tiling.format.width)
        self._spatial = [*zip(self.block.axes[1:], self.method.transforms, strict=True)]
        self._transformed = [(axis, each) for axis, each in self._spatial if each.points > 1]
        self._first = self.block.scratch("pixels")
        self._end = self._list_tiles(phase)

    def count(self) -> Int:
        return (self._end - self._first) // ENTRY_BYTES

    def each_tile(self) -> Iterator[tuple[Int, Int]]:
        """Generate a `for` body for where each tile starts: (its inputs, its sums)."""
        for entry in self.asm.range(self._first, self._end, ENTRY_BYTES, "tiles"):
            yield self.asm.integer(entry.at()), self.asm.integer(entry.at(FIELD_BYTES))

    def list_tap_groups(self) -> tuple[Int, Int]:
        """List the offset of each group's first tap. Adjacent groups count as one."""
        counts: list[Integer] = []
        steps = []
        for axis, transform in self._spatial:
            step = axis.tap_staged_step
            counts += [axis.tap_groups, axis.input_phases]
            steps += [step * axis["input_phases"] * transform.taps, step]
        if self.pipeline.adjacent_groups > 1:
            counts[-1] = 1
        first = self.block.scratch("taps")
        return first, write_list(self.asm, first, counts, Cursor(self.asm.integer(0), steps))

    def inputs_to_points(self) -> None:
        asm, pipeline = self.asm, self.pipeline
        asm.comment("transform the inputs")
        size = 4 * pipeline.tiling.depth * pipeline.adjacent_groups
        is_one = self.method.tap_groups == pipeline.adjacent_groups
        groups = None if is_one else self.list_tap_groups()
        passes = [_Pass(each.points, each.points, each.to_points) for _, each in self._transformed]
        steps = [axis.tap_staged_step * axis["stride"] for axis, _ in self._transformed]
        row, point_step = self.block.scratch("point_inputs"), asm.args["inputs_point_step"]
        floats = self.block.scratch("unscaled_tile") if self.method.in_int16 else row
        point_steps = self._point_steps(
            pipeline.transformed_pitch if self.method.in_int16 else point_step
        )
        for inputs, _ in self.each_tile():
            target = floats.copy()
            for group in asm.range(*groups, FIELD_BYTES, "tap_groups") if groups else [None]:
                source = Cursor(inputs if group is None else inputs + group.at(), steps)
                self._transform(passes, source, Cursor(target, point_steps), size)
                target += size
            if self.method.in_int16:
                self._scale(floats, row)
            row += pipeline.left_pitch

    def _scale(self, floats: Int, row: Int) -> None:
        """Store a tile's inputs as int16, with a step for each run of each point."""
        asm, pipeline = self.asm, self.pipeline
        asm.comment("scale them to int16")
        sources = Cursor(floats, [pipeline.transformed_pitch, 4 * pipeline.loop_depth])
        targets = Cursor(row, [asm.args["inputs_point_step"], pipeline.scaled_run_pitch])
        for source, target in walk(
            asm, "scaled_runs", [self.method.points, pipeline.runs], sources, targets
        ):
            scale_row(asm, pipeline.scaled_run, Array(source), target)

    def points_to_sums(self, finished: Finisher) -> None:
        self.asm.comment("transform the products to sums")
        passes = [
            _Pass(each.points, each.outputs, each.from_points) for _, each in self._transformed
        ]
        size = self.item.columns * 4
        for sums, products in self._each_output_tile():
            self._transform(passes, products, sums, size, finished)

    def gradients_to_points(self) -> None:
        """The transpose of `points_to_sums`."""
        self.asm.comment("transform the output's gradients")
        passes = [
            _Pass(each.outputs, each.points, each.gradients_to_points)
            for _, each in self._transformed
        ]
        size = self.item.columns * 4
        for gradients, products in self._each_output_tile():
            self._transform(passes, gradients, products, size)

    def _each_output_tile(self) -> Iterator[tuple[Cursor, Cursor]]:
        """Generate a `for` body for each tile's place in the buffer, and among the products."""
        steps = [axis.sums_step * axis["phases"] * axis["spacing"] for axis, _ in self._transformed]
        point_steps = self._point_steps(self.asm.args["products_point_step"])
        row = self.block.scratch("point_products")
        for _, sums in self.each_tile():
            yield Cursor(sums, steps), Cursor(row, point_steps)
            row += self.pipeline.products_pitch

    def _list_tiles(self, phase: Int) -> Int:
        asm, block = self.asm, self.block
        (images, *extents), batch = block.extents(), block.axes[0]
        staged, sums = asm.args.scratch, block.scratch("buffer")
        loops: list[tuple[Int, Source, Source]] = []  # a count, and the two steps
        for (axis, transform), extent in reversed([*zip(self._spatial, extents, strict=True)]):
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
        cursors = Cursor(staged, staged_steps), Cursor(sums, sums_steps)
        return write_list(asm, self._first, counts, *cursors)

    def _point_steps(self, innermost: Source) -> list[Int]:
        step = self.asm.integer(innermost)
        return [step * each.points for _, each in self._transformed[1:]] + [step]

    def _transform(
        self,
        passes: Sequence[_Pass],
        source: Cursor,
        target: Cursor,
        size: Integer,
        finished: Finisher = lambda values, _: values,
    ) -> None:
        """Apply up to two passes to a tile, for `size` bytes of channels."""
        asm, v = self.asm, self.v

        def line(each: _Pass, source: Cursor, target: Cursor, is_last: bool = True) -> None:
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

        if not passes:
            line(_Pass(1, 1, iter), Cursor(source.start, [0]), Cursor(target.start, [0]))
        elif len(passes) == 1:
            line(passes[0], source, target)
        else:
            (down, across), pitch = passes, self.pipeline.between_passes_pitch
            between = Cursor(self.block.scratch("strip"), [across.outputs * pitch, pitch])
            for read, written in walk(asm, "transformed_rows", [down.inputs], source, between):
                line(across, Cursor(read, source.steps[1:]), Cursor(written, [pitch]), False)
            columns = (Cursor(each.start, each.steps[1:]) for each in (between, target))
            for read, written in walk(asm, "transformed_columns", [across.outputs], *columns):
                line(down, Cursor(read, between.steps), Cursor(written, target.steps))
