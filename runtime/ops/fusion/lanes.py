"""Which axis the lanes lie along: a reduced one, a kept one, or none, once it is unrolled.

A row's reduction is shaped by the row alone, so that its result does not depend on the batch.
"""

from collections.abc import Sequence
from functools import reduce

from jitgen.expr.graph import Node, ordered
from jitgen.kernels.loops.nest.config import (
    BLOCK_STEPS,
    REDUCE,
    Loop,
    Role,
    instructions,
    loops_of,
    reduction,
    terms_of,
    totals_of,
)
from jitgen.kernels.loops.reduce.reducer import Reducer
from jitgen.runtime.ops.fusion.space import Space

LONGEST_UNROLLED = 4
_MOST_UNROLLED_COST = 512
_WORTH_UNROLLING = 32  # elements on the other axes


def reduced(
    space: Space, reducer: Reducer, axes: Sequence[int], terms: Sequence[Node]
) -> Sequence[Node]:
    """Each word of a reduction over these axes."""
    if not axes:
        return reducer.joined(reducer.identity, tuple(terms)) if reducer.adds_floats else terms
    axes, terms = space.merged(space.in_memory_order(axes, terms), terms)
    if len(axes) > 1:  # the loops may not meet the elements in their order
        reducer = reducer._replace(follow=())
    for axis in axes[::-1]:
        others = (space.axes(terms) | set(axes)) - {axis}
        if len(axes) == 1 and is_unrolled(space, axis, others, terms):
            return _unrolled(space, reducer, axis, terms, first=True)
        if len(axes) > 1 and is_unrolled(space, axis, set(axes) - {axis}, terms):
            terms = _unrolled(space, reducer, axis, terms, first=False)
            axes.remove(axis)
    if long := [axis for axis in axes if not is_short(space, axis)]:
        best = min(long[::-1], key=lambda axis: _gathers(space, axis, axes, terms))
        axes = [*(axis for axis in axes if axis != best), best]
    return totals_of(reduction(reducer, [*map(Loop, axes)], terms))


def is_short(space: Space, axis: int) -> bool:
    return space.lengths[axis] <= BLOCK_STEPS


def is_unrolled(
    space: Space, axis: int, others: set[int] | frozenset[int], roots: Sequence[Node]
) -> bool:
    """Whether each step along the axis is to have its own code, and another axis the lanes."""
    if space.lengths[axis] > LONGEST_UNROLLED or space.extent(others) < _WORTH_UNROLLING:
        return False
    cost = instructions(space.dependence.along(axis, roots))
    return int(space.lengths[axis]) * cost <= _MOST_UNROLLED_COST


def takes_lanes(space: Space, node: Node) -> bool:
    """Whether the lanes lie along a reduction's last loop, or along a loop inside that."""
    return _prefers_lanes(space, node) or _lanes_inside(space, loops_of(node)[-1].axis, node.args)


def loops_for(space: Space, node: Node) -> list[Loop]:
    """A reduction's loops, with all that the kernel needs to know of them."""
    *outer, last = loops_of(node)
    vector = _prefers_lanes(space, node) and not _lanes_inside(space, last.axis, node.args)
    return [*outer, last._replace(vector=vector, short=is_short(space, last.axis))]


def vector_axis(space: Space, axes: Sequence[int], roots: Sequence[Node]) -> int | None:
    """Which of a kernel's own loops has the lanes."""
    limits = [array for array in space.moving(axes, roots) if array.role is Role.LIMIT]

    def is_possible(axis: int) -> bool:
        is_limit = any(axis in limit.strides for limit in limits)
        return not is_limit and not _lanes_inside(space, axis, roots)

    if not axes or not is_possible(axes[-1]):
        return None
    if len(axes) > 1 and is_short(space, axes[-1]) and is_possible(axes[-2]):
        rows = frozenset(axes[:-1])
        if any(node.op == REDUCE and space.dependence[node] == rows for node in ordered(roots)):
            return axes[-2]
    return axes[-1]


def _lanes_inside(space: Space, axis: int, roots: Sequence[Node]) -> bool:
    nodes = space.dependence.along(axis, roots)
    return any(node.op == REDUCE and _prefers_lanes(space, node) for node in nodes)


def _prefers_lanes(space: Space, node: Node) -> bool:
    axis, terms = loops_of(node)[-1].axis, terms_of(node)
    if is_short(space, axis):
        return False
    own = _gathers(space, axis, [axis], terms)
    kept = sorted(space.dependence[node] - _limit_axes(space, node))
    return not own[0] or all(own <= _gathers(space, other, [axis], terms) for other in kept)


def _limit_axes(space: Space, node: Node) -> frozenset[int]:
    return space.axes(node.args[len(terms_of(node)) :])


def _gathers(
    space: Space, axis: int, reduced_axes: Sequence[int], terms: Sequence[Node]
) -> tuple[int, int]:
    """With lanes along this axis, how many loads of a step have gaps, and how wide those are."""
    arrays = [array for array in space.moving(reduced_axes, terms) if array.role is Role.ARRAY]
    strides = [(array.strides[axis], array.unit) for array in arrays if axis in array.strides]
    apart = [abs(stride) for stride, unit in strides if stride != unit]
    return len(apart), sum(apart)


def _unrolled(
    space: Space, reducer: Reducer, axis: int, terms: Sequence[Node], *, first: bool
) -> Sequence[Node]:
    """The steps in the order of a short loop, which gives the same bits."""
    steps = [tuple(space.reindexed(terms, axis, n, {})) for n in range(space.lengths[axis])]
    if first and reducer.adds_floats:
        steps.insert(0, reducer.identity)
    return reduce(reducer._replace(combine=reducer.follow or reducer.combine).joined, steps)
