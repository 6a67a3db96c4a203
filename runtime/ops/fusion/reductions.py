"""Reductions of tensors, for every dtype. Each keeps the reduced axes, with length 1."""

import math

from jitgen.dtypes import BOOL, F32, F64, S8, S16, S32, S64, DType
from jitgen.expr import ops
from jitgen.expr.elements import lane_type
from jitgen.expr.graph import ordered
from jitgen.kernels.loops.reduce import reducers
from jitgen.runtime.machine.steps import c_strides
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.fusion.tensors import Graph, Tensor, mapped

_S32_LIMIT = 2**31
_SIGNED = {dtype.size: dtype for dtype in (S8, S16, S32, S64)}


def total(graph: Graph, x: Tensor, axes: Shape, dtype: DType) -> Tensor:
    """The sum as `dtype`, which holds x's values. Half types are added as float32."""
    lanes = _arithmetic_lanes(dtype)
    if lanes == S64 and x.dtype.size <= 2 and _compared_lanes(x) == S32:
        largest = 1 if x.dtype == BOOL else 256**x.dtype.size
        lanes = S32 if _count(x, axes) < _S32_LIMIT // largest else S64
    return graph.reduced(reducers.total(lanes), [x.astype(lanes)], axes).astype(dtype)


def mean(graph: Graph, x: Tensor, axes: Shape) -> Tensor:
    lanes = lane_type(x.dtype)
    summed, count = total(graph, x, axes, lanes), graph.count(x.shape, axes)
    return mapped(lambda a, n: a / n.astype(lanes), summed, count).astype(x.dtype)


def product(graph: Graph, x: Tensor, axes: Shape, dtype: DType) -> Tensor:
    lanes = _arithmetic_lanes(dtype)
    return graph.reduced(reducers.product(lanes), [x.astype(lanes)], axes).astype(dtype)


def extreme(graph: Graph, x: Tensor, axes: Shape, *, largest: bool) -> Tensor:
    if x.dtype == BOOL:
        return (any_true if largest else all_true)(graph, x, axes)
    lanes = lane_type(x.dtype)
    reducer = (reducers.maximum if largest else reducers.minimum)(lanes)
    return graph.reduced(reducer, [x.astype(lanes)], axes).astype(x.dtype)


def position(graph: Graph, x: Tensor, axes: Shape, *, largest: bool) -> Tensor:
    """The int64 index of the first extreme or NaN, counted through the axes in C order."""
    lanes = x.dtype if x.dtype.size >= 4 else F32 if x.dtype.is_float else S32
    if lanes.size == 4 and _count(x, axes) >= _S32_LIMIT:
        lanes = F64
    index = S32 if lanes.size == 4 else S64
    lengths = tuple([length if axis in axes else 1 for axis, length in enumerate(x.shape)])
    numbers = graph.counter(lengths, c_strides(lengths, 1), index)
    terms = [x.astype(lanes), Tensor(numbers.node.view(lanes), x.shape)]
    found = graph.reduced(reducers.position(lanes, largest=largest), terms, axes, word=1)
    return Tensor(found.node.view(index).astype(S64), found.shape)


def any_true(graph: Graph, x: Tensor, axes: Shape) -> Tensor:
    truths = x.astype(BOOL)
    lanes = _compared_lanes(truths, narrowest=1)
    found = graph.reduced(reducers.any_bits(lanes), [truths.astype(lanes)], axes)
    return Tensor(ops.not_equal(found.node, 0), found.shape)


def all_true(graph: Graph, x: Tensor, axes: Shape) -> Tensor:
    found = any_true(graph, Tensor(~x.node.astype(BOOL), x.shape), axes)
    return Tensor(~found.node, found.shape)


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _arithmetic_lanes(dtype: DType) -> DType:
    return lane_type(dtype) if dtype.is_float else S64 if dtype.size == 8 else S32


def _compared_lanes(x: Tensor, narrowest: int = 4) -> DType:
    """Integers as wide as the masks of these truth values, which then need no shuffle."""
    nodes = ordered([x.node], lambda node: node.dtype != BOOL)
    return _SIGNED[max(narrowest, *(lane_type(node.dtype).size for node in nodes))]
