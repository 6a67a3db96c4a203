"""A region's tensors. Element-wise operations and views only describe a value, and run nothing."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from jitgen.dtypes import F32, DType
from jitgen.expr import ops
from jitgen.expr.graph import VARIABLE, Node, constant, substitute, variable
from jitgen.runtime.ops.axes import Shape, broadcast_shape, dense_strides
from jitgen.runtime.ops.fusion.tensors import matching_axes


class Buffer:
    """Memory that one stage or several write once. Those without an address go in the arena."""

    __slots__ = ("address", "has_one_reader", "nbytes")

    def __init__(self, nbytes: int, address: int | None = None) -> None:
        self.nbytes, self.address = nbytes, address
        self.has_one_reader = False  # it is a convolution's result, which may need no memory


class Access(NamedTuple):
    """Where each element of some shape lies in a buffer. An axis of length 1 has stride 0."""

    buffer: Buffer
    dtype: DType
    offset: int
    strides: Shape

    def covers(self, shape: Shape) -> bool:
        """Whether it is broadcast along no axis."""
        return all(stride != 0 or n == 1 for stride, n in zip(self.strides, shape))


class Value(NamedTuple):
    """An element-wise graph, whose variables are `source(0)`, `source(1)` and so on."""

    node: Node
    shape: Shape
    sources: tuple[Access, ...]
    order: Shape  # the axes, from the innermost, as they would best lie in memory

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether it needs no arithmetic."""
        return self.node.op == VARIABLE

    @property
    def cost(self) -> int:
        return cost_of(self.node)

    @property
    def streams(self) -> list[Access]:
        """The sources that are as large as the value."""
        return [each for each in self.sources if each.covers(self.shape)]


@lru_cache(maxsize=256)
def source(index: int, dtype: DType = F32) -> Node:
    return variable(f"source{index}", dtype)


@lru_cache(maxsize=1024)
def cost_of(node: Node) -> int:
    return ops.cost([node])


def c_order(rank: int) -> Shape:
    return tuple(range(rank))[::-1]


def channels_last(rank: int) -> Shape:
    return (1, *range(rank - 1, 1, -1), 0)


def number(value: float, dtype: DType = F32, shape: Shape = ()) -> Value:
    return Value(constant(value, dtype), shape, (), c_order(len(shape)))


def dense(shape: Shape, dtype: DType, order: Shape, address: int | None = None) -> Value:
    """The whole of a new buffer."""
    buffer = Buffer(math.prod(shape) * dtype.size, address)
    strides = _unit_axes_zeroed(shape, dense_strides(shape, order, dtype.size))
    return Value(source(0, dtype), shape, (Access(buffer, dtype, 0, strides),), order)


def combined(function: Callable[..., Node], operands: Sequence[Value]) -> Value:
    """An element-wise function of values that broadcast."""
    if (shape := broadcast_shape([each.shape for each in operands])) is None:
        shapes = " and ".join(str(each.shape) for each in operands)
        raise ValueError(f"shapes {shapes} do not broadcast")
    operands, sources, nodes = [expanded(each, shape) for each in operands], list[Access](), []
    for operand in operands:
        sources += [each for each in operand.sources if each not in sources]
        places = tuple([(sources.index(each), each.dtype) for each in operand.sources])
        nodes.append(_renumbered(operand.node, places))
    return Value(function(*nodes), shape, tuple(sources), best_order(operands))


def best_order(operands: Sequence[Value]) -> Shape:
    """A layout that is not C's came from a convolution, and the next will want it too."""
    orders = [each.order for each in operands if each.streams] or [operands[0].order]
    return next((each for each in orders if each != c_order(len(each))), orders[0])


def expanded(x: Value, shape: Shape) -> Value:
    """Broadcast to a shape that allows it."""
    new = len(shape) - x.rank
    order = *(axis + new for axis in x.order), *c_order(new)
    return _viewed(x, shape, order, lambda strides: (0, (0,) * new + strides))


def transposed(x: Value, axes: Sequence[int]) -> Value:
    shape, order = tuple([x.shape[n] for n in axes]), tuple(map(axes.index, x.order))
    return _viewed(x, shape, order, lambda strides: (0, [strides[n] for n in axes]))


def sliced(x: Value, axis: int, start: int, count: int, step: int = 1) -> Value:
    def move(strides: Shape) -> tuple[int, Shape]:
        return start * strides[axis], replaced(strides, axis, step * strides[axis])

    return _viewed(x, replaced(x.shape, axis, count), x.order, move)


def windows(x: Value, axis: int, count: int, step: int, taps: int, spacing: int) -> Value:
    """`count` windows along an axis. Their taps lie along a new last axis."""

    def move(strides: Shape) -> tuple[int, Shape]:
        return 0, (*replaced(strides, axis, step * strides[axis]), spacing * strides[axis])

    return _viewed(x, (*replaced(x.shape, axis, count), taps), (*x.order, x.rank), move)


def reshaped(x: Value, shape: Shape) -> Value | None:
    """None if that merges axes which do not follow one another in memory."""
    runs = matching_axes(x.shape, shape)
    for old, _ in runs:
        for outer, inner in pairwise(old):
            if any(s.strides[outer] != s.strides[inner] * x.shape[inner] for s in x.sources):
                return None

    def move(strides: Shape) -> tuple[int, list[int]]:
        result = [0] * len(shape)
        for old, new in runs:
            stride = strides[old[-1]]
            for axis in reversed(new):
                result[axis], stride = stride, stride * shape[axis]
        return 0, result

    inner_first = sorted(runs, key=lambda run: x.order.index(run[0][-1]))
    order = [axis for _, new in inner_first for axis in reversed(new)]
    order += [axis for axis in c_order(len(shape)) if axis not in order]
    return _viewed(x, shape, tuple(order), move)


def replaced(items: Shape, axis: int, item: int) -> Shape:
    return (*items[:axis], item, *items[axis + 1 :])


def _viewed(
    x: Value, shape: Shape, order: Shape, move: Callable[[Shape], tuple[int, Sequence[int]]]
) -> Value:
    """From a source's strides, `move` gives how far its start moves, and its new strides."""
    sources = []
    for buffer, dtype, offset, strides in x.sources:
        shift, moved = move(strides)
        sources.append(Access(buffer, dtype, offset + shift, _unit_axes_zeroed(shape, moved)))
    return Value(x.node, shape, tuple(sources), order)


def _unit_axes_zeroed(shape: Shape, strides: Sequence[int]) -> Shape:
    return tuple([0 if length == 1 else stride for length, stride in zip(shape, strides)])


@lru_cache(maxsize=1024)
def _renumbered(node: Node, places: tuple[tuple[int, DType], ...]) -> Node:
    names = {source(old, dtype): source(new, dtype) for old, (new, dtype) in enumerate(places)}
    return substitute([node], names)[0]
