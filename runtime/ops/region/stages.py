"""The stages of a region: each is one pass over memory, and is planned apart from the others.

A stage's `planner` takes `Steps` and a view for each of its `arrays`. It holds no size and no
address, so equal planners can share their traces.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from jitgen.dtypes import F32, U8
from jitgen.expr.graph import Node, substitute, variables
from jitgen.expr.post_ops import NO_POST_OPS, VALUE, PostOpGraph, compose
from jitgen.expr.rewrite import fuse_multiply_adds
from jitgen.runtime.machine import dispatch
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.conv import core
from jitgen.runtime.ops.conv.planning import ConvPlanner
from jitgen.runtime.ops.conv.specs import ConvSpec
from jitgen.runtime.ops.fusion import reductions
from jitgen.runtime.ops.fusion.tensors import Graph, Tensor
from jitgen.runtime.ops.region.values import Access, Buffer, Value, source

REDUCTIONS: dict[str, Callable[[Graph, Tensor, Shape], Tensor]] = {
    "sum": partial(reductions.total, dtype=F32),
    "mean": reductions.mean,
    "prod": partial(reductions.product, dtype=F32),
    "max": partial(reductions.extreme, largest=True),
    "min": partial(reductions.extreme, largest=False),
    "argmax": partial(reductions.position, largest=True),
    "argmin": partial(reductions.position, largest=False),
}

_FLOAT32 = np.dtype(np.float32)


class StagePlanner(Hashable, Protocol):
    def __call__(self, steps: Steps, *views: View) -> None: ...


class StageCall(NamedTuple):
    planner: StagePlanner
    arrays: Sequence[tuple[Access, Shape]]


@dataclass(frozen=True)
class NestPlanner:
    """Stores an element-wise graph of the other views in the first, or a reduction of it."""

    node: Node
    reduction: str | None
    axes: Shape

    def __call__(self, steps: Steps, *views: View) -> None:
        graph, (target, *others) = Graph(steps, "region"), views
        loaded = [graph.load(view) for view in others]
        names = {source(n, each.dtype): each.node for n, each in enumerate(loaded)}
        nodes = fuse_multiply_adds(substitute([self.node], names))
        result = Tensor(nodes[0], (others or [target])[0].shape)
        if self.reduction:
            result = REDUCTIONS[self.reduction](graph, result, self.axes)
        graph.store([result], [target])


class Store(NamedTuple):
    value: Value
    target: Access
    reduction: str | None = None  # a key of `REDUCTIONS`
    axes: Shape = ()

    @property
    def sources(self) -> Sequence[Access]:
        return self.value.sources

    @property
    def targets(self) -> Sequence[Access]:
        return (self.target,)

    def call(self, _steps: Steps) -> StageCall:
        node, shape, sources, _ = self.value
        kept = tuple([1 if axis in self.axes else n for axis, n in enumerate(shape)])
        views = [(self.target, kept), *((each, shape) for each in sources)]
        return StageCall(NestPlanner(node, self.reduction, self.axes), views)


@dataclass(frozen=True)
class ConvolutionPlanner:
    """Its first view is the packed weights. The others have their channels on the second axis."""

    planner: ConvPlanner

    def __call__(self, steps: Steps, *views: View) -> None:
        order = [0, *range(2, views[1].ndim), 1]
        self.planner.run(steps, [view.transposed(order) for view in views[1:]], views[0].address)


class Fused(NamedTuple):
    """What a convolution applies to its input or to its sums."""

    graph: PostOpGraph = NO_POST_OPS
    operands: tuple[Access, ...] = ()

    @staticmethod
    def of(value: Value, main: Access) -> "Fused":
        """The value as a function of one of its sources."""
        graph, places = _function_of(value.node, value.sources.index(main), len(value.sources))
        return Fused(graph, tuple([value.sources[place] for place in places]))


class Convolution(NamedTuple):
    spec: ConvSpec
    packer: Callable[[Steps, ConvPlanner, bool], int]
    input: Access
    input_shape: Shape
    target: Access
    shape: Shape
    before: Fused = Fused()
    after: Fused = Fused()

    @property
    def sources(self) -> Sequence[Access]:
        return (self.input, *self.before.operands, *self.after.operands)

    @property
    def targets(self) -> Sequence[Access]:
        return (self.target,)

    def call(self, steps: Steps) -> StageCall:
        before, after = self.before.operands, self.after.operands
        first = inner_axis(self.input, self.input_shape, before)
        second = inner_axis(self.target, self.shape, after)
        assert first and second
        planner = core.planner_for(
            self.spec._replace(pre_ops=self.before.graph, post_ops=self.after.graph),
            *(_FLOAT32, _FLOAT32, first == 1, second == 1),
            tuple([each.strides[first] != 0 for each in before]),
            tuple([each.strides[second] != 0 for each in after]),
            dispatch.target(),
        )
        packed = self.packer(steps, planner, planner.transforms(self.input_shape[2:]))
        views = [
            (Access(Buffer(0, packed), U8, 0, ()), ()),
            *((each, self.input_shape) for each in (self.input, *before)),
            *((each, self.shape) for each in (self.target, *after)),
        ]
        return StageCall(ConvolutionPlanner(planner), views)


class Opaque(NamedTuple):
    """A stage with which nothing merges. Its planner takes the results, and then the operands."""

    planner: StagePlanner
    results: Sequence[Value]  # views, as the operands are
    operands: Sequence[Value]

    @property
    def sources(self) -> Sequence[Access]:
        return [each.sources[0] for each in self.operands]

    @property
    def targets(self) -> Sequence[Access]:
        return [each.sources[0] for each in self.results]

    def call(self, _steps: Steps) -> StageCall:
        arrays = [(each.sources[0], each.shape) for each in (*self.results, *self.operands)]
        return StageCall(self.planner, arrays)


Stage = Store | Convolution | Opaque


def inner_axis(main: Access, shape: Shape, operands: Sequence[Access] = ()) -> int | None:
    """The axis, 1 or -1, along which a convolution can read or write these, if there is one."""
    if any(each.dtype != F32 for each in (main, *operands)):
        return None
    axes = [axis for axis in (1, -1) if main.strides[axis] == F32.size]
    axes = axes or [axis for axis in (1, -1) if shape[axis] == 1]
    fits = (a for a in axes if all(each.strides[a] in (0, F32.size) for each in operands))
    return next(fits, None)


@lru_cache(maxsize=1024)
def _function_of(node: Node, main: int, count: int) -> tuple[PostOpGraph, list[int]]:
    """Also which source each of its operands is."""
    places = {source(place): place for place in range(count)}
    (result,) = fuse_multiply_adds(substitute([node], {source(main): VALUE}))
    operands = [places[each] for each in variables([result]) if each != VALUE]
    return NO_POST_OPS if result == VALUE else compose(result), operands
