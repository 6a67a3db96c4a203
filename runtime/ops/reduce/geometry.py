"""A reduction as loops over strided memory, and the rules that cut one into easier ones."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jitgen.kernels.loops.reduce.config import SOURCE, TARGET
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.axes import Axis, by_distance, dense_strides, merged

_SLICE_ELEMENTS = 2**17  # enough work to be worth a task
_MOST_ELEMENTS = 2**22  # of one tile, so that a call returns to Python soon
_ENOUGH_TILES = 64
_FEWEST_SLICES = 4  # to make up for the second pass
_WIDE_BYTES = 1024  # a stretch of memory that is read at full speed


class Problem(NamedTuple):
    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]  # with only the source's stride
    origins: tuple[int, ...]  # the address of each array's first element

    @property
    def outputs(self) -> int:
        return math.prod(axis.length for axis in self.kept)

    @property
    def terms(self) -> int:
        """How many elements make one output."""
        return math.prod(axis.length for axis in self.reduced)

    @property
    def reduces_innermost(self) -> bool:
        if not (self.kept and self.reduced):
            return bool(self.reduced)
        return self.reduced[0].distance < self.kept[0].distance


class Cut(NamedTuple):
    """One reduced axis becomes `parts` outputs of a first pass, which a second combines."""

    axis: int
    parts: int
    terms: int  # of each part; what is left over becomes one more
    interleaved: bool = False  # whether the parts take turns, rather than follow one another


def simplified(problem: Problem) -> Problem:
    """The same work on the fewest axes, innermost first, with no negative stride in the source."""
    origins = list(problem.origins)

    def forward(axes: Iterable[Axis]) -> Iterable[Axis]:
        for axis in axes:
            if axis.stride < 0:
                for array, stride in enumerate(axis.strides):
                    origins[array] += stride * (axis.length - 1)
                axis = Axis(axis.length, tuple(-stride for stride in axis.strides))
            yield axis

    kept = _merged(forward(problem.kept))
    reduced = _merged(forward(problem.reduced)) if problem.terms else (Axis(0, (0,)),)
    return Problem(kept, reduced, tuple(origins))


def choose_cut(problem: Problem, size: int) -> Cut | None:
    """A cut that makes the loops longer or gives threads more to share. Only shape decides."""
    if problem.outputs * problem.terms < 2048 or not problem.reduced:
        return None
    if problem.reduces_innermost:
        return (
            _keep_short_runs(problem, size) or _keep_outermost(problem, size) or _slice(problem, 1)
        )
    width = smaller(problem.kept[0].length, 4 * _WIDE_BYTES // size)
    return _widen_columns(problem, size) or _slice(problem, width)


def apply_cut(
    problem: Problem, cut: Cut, allocate: Callable[[int], int], size: int
) -> tuple[list[Problem], Problem]:
    """The problems that write partial results, and the one that combines them.

    The partial results take `size` bytes each, and lie in the same order as the source.
    """
    axis = problem.reduced[cut.axis]
    others = problem.reduced[: cut.axis] + problem.reduced[cut.axis + 1 :]
    part_stride = axis.stride * (1 if cut.interleaved else cut.terms)
    term_stride = axis.stride * (cut.parts if cut.interleaved else 1)
    left_over = axis.length - cut.parts * cut.terms
    slots = Axis(cut.parts + bool(left_over), (part_stride,))
    stored = *problem.kept, slots
    lengths = [axis.length for axis in stored]
    *places, slot_stride = dense_strides(lengths, by_distance(stored), size)
    partials = allocate(problem.outputs * slots.length * size)

    kept = tuple(Axis(old.length, (old.stride, new)) for old, new in zip(problem.kept, places))
    origin = problem.origins[SOURCE]
    parts = Axis(cut.parts, (part_stride, slot_stride))
    firsts = [
        Problem((*kept, parts), (*others, Axis(cut.terms, (term_stride,))), (origin, partials))
    ]
    if left_over:
        origins = origin + cut.parts * cut.terms * axis.stride, partials + cut.parts * slot_stride
        firsts.append(Problem(kept, (*others, Axis(left_over, (axis.stride,))), origins))
    second = Problem(
        tuple(
            Axis(old.length, (new, *old.strides[TARGET:])) for old, new in zip(problem.kept, places)
        ),
        (Axis(slots.length, (slot_stride,)),),
        (partials, *problem.origins[TARGET:]),
    )
    return firsts, second


def _merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    moving = [axis for axis in axes if axis.length != 1]
    return merged(sorted(moving, key=lambda axis: axis.distance) if len(moving) > 1 else moving)


def _keep_short_runs(problem: Problem, size: int) -> Cut | None:
    """Many short runs are better added to one another, lane by lane, than each reduced alone."""
    run = problem.reduced[0].length
    runs = problem.terms // run
    few_partials = runs >= 32 or (runs >= 4 and problem.outputs * run <= _SLICE_ELEMENTS)
    return Cut(0, run, 1) if run * size < _WIDE_BYTES and few_partials else None


def _keep_outermost(problem: Problem, size: int) -> Cut | None:
    """Long runs are read in the order of memory, rather than output by output."""
    run, outermost = problem.reduced[0], problem.reduced[-1]
    jumps = problem.kept and problem.kept[0].distance < outermost.distance < math.inf
    large = problem.outputs * problem.terms >= _FEWEST_SLICES * _SLICE_ELEMENTS
    if jumps and large and run.length * size >= _WIDE_BYTES // 4:
        return Cut(len(problem.reduced) - 1, outermost.length, 1)
    return None


def _widen_columns(problem: Problem, size: int) -> Cut | None:
    """Narrow rows that follow one another without a gap are read several at a time, as one."""
    columns, rows = problem.kept[0], problem.reduced[0]
    row_bytes = columns.length * size
    if rows.stride != columns.length * columns.stride or row_bytes >= _WIDE_BYTES // 2:
        return None
    parts = 1 << smaller(2 * _WIDE_BYTES // row_bytes, rows.length // 16 or 1).bit_length() - 1
    return Cut(0, parts, rows.length // parts, interleaved=True) if parts >= 8 else None


def _slice(problem: Problem, width: int) -> Cut | None:
    """Slice the outermost reduced axis if tiles of `width` outputs would be too few or too long."""
    elements = width * problem.terms
    wanted = larger(
        _ENOUGH_TILES * width // problem.outputs, _FEWEST_SLICES * elements // _MOST_ELEMENTS
    )
    parts = smaller(wanted, elements // _SLICE_ELEMENTS)
    if parts < _FEWEST_SLICES:
        return None
    index = len(problem.reduced) - 1
    length = problem.reduced[index].length
    if length <= parts:
        return Cut(index, length, 1)
    if problem.reduces_innermost and index == 0:
        return Cut(index, parts, length // parts // 64 * 64)  # each starts as aligned as the first
    terms = -(-length // parts)  # so that what is left over is less than one part
    return Cut(index, length // terms, terms)
