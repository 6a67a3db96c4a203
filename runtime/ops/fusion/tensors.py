"""A graph of array operations, which computes nothing until it is stored.

An element-wise operation is just a node. Its variables stand for *sources*, which broadcast as in
NumPy: arrays in memory, views of other tensors, reductions, and tensors that are made of pieces.
"""

import math
from collections.abc import Callable, Container, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jitgen.dtypes import BF16, BOOL, F64, S64, DType, dtype_named
from jitgen.expr.graph import VARIABLE, Node, constant, ordered, substitute, variable, variables
from jitgen.kernels.loops.nest.config import Role, instructions
from jitgen.kernels.loops.reduce.reducer import Reducer
from jitgen.runtime.machine.arrays import NUMPY_TYPES
from jitgen.runtime.machine.steps import Steps, View, c_strides
from jitgen.runtime.ops.axes import Shape, broadcast_shape
from jitgen.runtime.ops.fusion import lanes
from jitgen.runtime.ops.fusion.nests import Nest, Stores
from jitgen.runtime.ops.fusion.pieces import Piece, passes
from jitgen.runtime.ops.fusion.schedule import Schedule
from jitgen.runtime.ops.fusion.space import Space, Strided

MOST_NODES = 4096  # of a computation, once its views have been followed to the arrays
MOST_INSTRUCTIONS = 8192  # which take some seconds to generate
MOST_DEPTH = 64  # of views and reductions inside one another
MOST_PIECES = 256

_TYPES: dict[np.dtype[Any], DType] = {np.dtype(bool): BOOL}


class TooLargeError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"this expression has {what}; split it into several functions")


class Tensor(NamedTuple):
    node: Node
    shape: Shape  # which may be larger than its sources'

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def astype(self, dtype: DType) -> "Tensor":
        # A wide integer would be rounded twice on its way through float32.
        is_wide = dtype == BF16 and self.dtype.kind in "iu" and self.dtype.size >= 4
        return Tensor((self.node.astype(F64) if is_wide else self.node).astype(dtype), self.shape)


class Position(NamedTuple):
    """An index into one axis: `start`, plus the index on each of some other axes times a step."""

    start: int = 0
    steps: tuple[tuple[int, int], ...] = ()

    def at(self, index: Sequence["Position"]) -> "Position":
        """With those axes' own positions put in."""
        start, steps = self.start, dict[int, int]()
        for axis, step in self.steps:
            start += step * index[axis].start
            for other, inner_step in index[axis].steps:
                steps[other] = steps.get(other, 0) + step * inner_step
        return Position(start, tuple([(axis, steps[axis]) for axis in sorted(steps)]))


Index = tuple[Position, ...]


class _Source(NamedTuple):
    shape: Shape
    element: Callable[[Index], Node]
    depth: int
    known: list[tuple[Index, Node]]


def along(axis: int, start: int = 0, step: int = 1) -> Position:
    return Position(start, ((axis, step),))


def element_type(dtype: np.dtype[Any]) -> DType:
    if dtype not in _TYPES:  # NumPy takes microseconds to spell a dtype's name
        _TYPES[dtype] = dtype_named(dtype.name)
    return _TYPES[dtype]


def mapped(function: Callable[..., Node], *tensors: Tensor) -> Tensor:
    """An element-wise function, from its graph."""
    if (shape := broadcast_shape([tensor.shape for tensor in tensors])) is None:
        shapes = " ".join(str(tensor.shape) for tensor in tensors)
        raise ValueError(f"operands could not be broadcast together with shapes {shapes}")
    return Tensor(function(*(tensor.node for tensor in tensors)), shape)


class Graph:
    """Makes tensors, and adds the steps that store them. Its kernels have this `name`."""

    def __init__(self, steps: Steps, name: str) -> None:
        self._steps, self._space = steps, Space()
        self._schedule = Schedule(steps, self._space, name)
        self._sources: dict[Node, _Source] = {}
        self._pieces: dict[Node, Sequence[Piece]] = {}
        self._originals: dict[Node, Tensor] = {}  # of the copies that a reshape takes
        self._counts: list[tuple[object, Tensor]] = []
        self._operations = 0
        self.is_element_wise = True  # so far, there has been no view and no reduction

    @property
    def nests(self) -> list[Nest]:
        return self._schedule.nests

    def count_operation(self, count: int = 1) -> None:
        """Refuse a graph that is too large while it is being built, before it takes long."""
        self._operations += count
        if self._operations > 8 * MOST_NODES:
            raise TooLargeError(f"more than {MOST_NODES} operations")

    def load(self, view: View, label: str = "input", dtype: DType | None = None) -> Tensor:
        """A `dtype` other than the array's is converted to as by `Vectors.load`."""
        stored = element_type(view.dtype)
        return self._strided(Strided(label, stored, view.address, {}), view, dtype or stored)

    def integer(self, value: int, label: str) -> Tensor:
        """An int64 that is no part of the code."""
        return self.counter((), (), S64, value, label)

    def count(self, shape: Shape, axes: Shape) -> Tensor:
        """How many elements lie along these axes."""
        key = axes, math.prod(shape[axis] for axis in axes)
        if (known := next((x for other, x in self._counts if other == key), None)) is None:
            self._counts.append((key, known := self.integer(key[1], "count")))
        return known

    def counter(
        self, shape: Shape, steps: Shape, dtype: DType, start: int = 0, label: str = "index"
    ) -> Tensor:
        """Integers that go up by a step along each axis."""
        view = View(start, shape, steps, np.dtype(np.int64))
        return self._strided(Strided(label, dtype, start, {}, Role.COUNTER), view, dtype)

    def reindexed(self, tensor: Tensor, shape: Shape, positions: Sequence[Position]) -> Tensor:
        """A view with this shape. Each of the tensor's axes has a position on the view's axes."""
        self.is_element_wise = False

        def element(index: Index) -> Node:
            return self._elements([tensor.node], tuple([each.at(index) for each in positions]))[0]

        return self._source(tensor.dtype, shape, element, [tensor.node])

    def transposed(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple([tensor.shape[axis] for axis in order])
        return self.reindexed(tensor, shape, [along(order.index(n)) for n in range(len(order))])

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        """As in NumPy, this takes a copy if it merges axes that do not follow one another."""
        if not math.prod(shape):
            return Tensor(constant(0, tensor.dtype), shape)
        axes, index = self._loops(tensor.shape)
        roots = self._elements([tensor.node], index)
        positions = [Position()] * len(tensor.shape)
        for old, new in matching_axes(tensor.shape, shape):
            if not all(self._space.can_merge(axes[a], axes[b], roots) for a, b in pairwise(old)):
                copy = self._in_scratch(shape, tensor.dtype, [tensor])
                self._originals[copy.node] = tensor
                return copy
            # The index runs past the end of the last axis, into the next step of the one before.
            steps = c_strides([shape[axis] for axis in new], 1)
            positions[old[-1]] = Position(0, tuple(zip(new, steps)))
        return self.reindexed(tensor, shape, positions)

    def reduced(
        self, reducer: Reducer, terms: Sequence[Tensor], axes: Shape, word: int = 0
    ) -> Tensor:
        """One word of the total. The terms have one shape, whose reduced axes become length 1."""
        self.is_element_wise = False
        whole, nodes = terms[0].shape, [term.node for term in terms]
        shape = tuple([1 if axis in axes else length for axis, length in enumerate(whole)])
        if not math.prod(whole[axis] for axis in axes):
            return Tensor(reducer.identity[word], shape)

        def element(index: Index) -> Node:
            inner, bound = list(index), list[int]()
            taken = [axis for position in index for axis, _ in position.steps]
            for axis in sorted(axes):
                if whole[axis] != 1:
                    bound.append(self._space.shared_axis(whole[axis], taken + bound))
                    inner[axis] = along(bound[-1])
            words = self._elements(nodes, tuple(inner))
            return lanes.reduced(self._space, reducer, bound, words)[word]

        return self._source(reducer.lanes, shape, element, nodes)

    def assembled(self, shape: Shape, dtype: DType, pieces: Sequence[Piece]) -> Tensor:
        """The pieces are stored straight into a result, or else into scratch when one is read."""
        if len(pieces) > MOST_PIECES:
            raise TooLargeError(f"more than {MOST_PIECES} pieces in one array")
        whole = self._in_scratch(shape, dtype, [piece.tensor for piece in pieces])
        self._pieces[whole.node] = pieces
        return whole

    def updated(self, tensor: Tensor, positions: Sequence[Position], values: Tensor) -> Tensor:
        """With the values in place of a view, each of whose axes lies along at most one."""
        steps = [each.steps[0] if each.steps else None for each in positions]
        shape = tuple([values.shape[step[0]] if step else 1 for step in steps])
        own = {step[0]: along(axis) for axis, step in enumerate(steps) if step}
        index = [own.get(axis, Position()) for axis in range(len(values.shape))]
        if index != [*map(along, range(len(shape)))]:
            values = self.reindexed(values, shape, index)
        places = tuple([(x.start, step[1] if step else 1) for x, step in zip(positions, steps)])
        everywhere = ((0, 1),) * len(shape)
        if (places, shape) == (everywhere, tensor.shape):
            return values
        pieces = self._pieces_of(tensor)
        pieces = [Piece(everywhere, tensor)] if pieces is None else pieces
        return self.assembled(tensor.shape, tensor.dtype, [*pieces, Piece(places, values)])

    def memory_order(self, tensors: Sequence[Tensor]) -> list[int]:
        """How the axes of tensors of one shape lie in their arrays, innermost first."""
        shape = tensors[0].shape
        pieces = self._pieces_of(tensors[0])
        tensors = [
            tensor
            for tensor in tensors
            if self._pieces_of(tensor) is None and not self._original_of(tensor)
        ]
        if not tensors and (
            filled := [x.tensor for x in pieces or () if math.prod(x.tensor.shape)]
        ):
            return self.memory_order(filled[:1])
        if not tensors or len(shape) < 2 or not math.prod(shape):
            return list(range(len(shape)))[::-1]
        axes, index = self._loops(shape)
        roots = self._elements([tensor.node for tensor in tensors], index)
        own = {axis: position for position, axis in axes.items()}
        ordered_axes = iter(self._space.in_memory_order(list(own), roots))
        return [own[next(ordered_axes)] if n in axes else n for n in range(len(shape))][::-1]

    def store(self, tensors: Sequence[Tensor], views: Sequence[View]) -> None:
        """Tensors of one shape, in as few passes as will do.

        A view may be what an element-wise graph loads, but must not otherwise overlap itself
        or any other array.
        """
        if not math.prod(views[0].shape):
            return
        plain = []
        for tensor, view in zip(tensors, views):
            if (pieces := self._pieces_of(tensor)) is not None:
                for each in passes(pieces):
                    self.store([x.tensor for x in each], [x.inside(view) for x in each])
            elif (original := self._original_of(tensor)) and view.is_dense:
                strides = c_strides(original.shape, view.dtype.itemsize)
                self.store([original], [View(view.address, original.shape, strides, view.dtype)])
            else:
                plain.append((tensor, view))
        if plain:
            self._store_together(*zip(*plain))

    def _pieces_of(self, tensor: Tensor) -> Sequence[Piece] | None:
        return self._pieces[tensor.node] if self._is_among(tensor, self._pieces) else None

    def _original_of(self, tensor: Tensor) -> Tensor | None:
        return self._originals[tensor.node] if self._is_among(tensor, self._originals) else None

    def _is_among(self, tensor: Tensor, sources: Container[Node]) -> bool:
        """As it is, and not broadcast."""
        return tensor.node in sources and self._sources[tensor.node].shape == tensor.shape

    def _store_together(self, tensors: Sequence[Tensor], views: Sequence[View]) -> None:
        axes, index = self._loops(views[0].shape)
        outputs = [self.load(view, "out", tensor.dtype) for view, tensor in zip(views, tensors)]
        roots = self._elements([tensor.node for tensor in (*outputs, *tensors)], index)
        if len(nodes := ordered(roots)) > MOST_NODES:
            raise TooLargeError(f"more than {MOST_NODES} operations")
        if instructions(nodes) > MOST_INSTRUCTIONS:
            raise TooLargeError(f"more than {MOST_INSTRUCTIONS} instructions for each element")
        loops = self._space.in_memory_order(list(axes.values()), roots)
        self._schedule.store(Stores(loops, roots[: len(views)], roots[len(views) :]))

    def _in_scratch(self, shape: Shape, dtype: DType, parts: Sequence[Tensor]) -> Tensor:
        """A tensor that `store` knows how to make. It is stored when it is first read."""
        self.is_element_wise = False

        @cache
        def stored() -> Node:
            address = self._steps.scratch(math.prod(shape) * dtype.size)
            view = View(address, shape, c_strides(shape, dtype.size), NUMPY_TYPES[dtype])
            self.store([whole], [view])
            return self.load(view, "copy").node

        def element(index: Index) -> Node:
            return self._elements([stored()], index)[0]

        whole = self._source(dtype, shape, element, [part.node for part in parts])
        return whole

    def _loops(self, shape: Shape) -> tuple[dict[int, int], Index]:
        """A loop for each position in the shape that needs one, and the index inside them."""
        axes: dict[int, int] = {}
        for position, length in enumerate(shape):
            if length != 1:
                axes[position] = self._space.shared_axis(length, axes.values())
        return axes, tuple([along(axes[n]) if n in axes else Position() for n in range(len(shape))])

    def _strided(self, array: Strided, view: View, dtype: DType) -> Tensor:
        offset = Position(view.address, tuple(enumerate(view.strides)))

        def element(index: Index) -> Node:
            address, steps = offset.at(index)
            strides = {axis: stride for axis, stride in steps if stride != 0}
            return self._space.variable(array._replace(address=address, strides=strides), dtype)

        return self._source(dtype, view.shape, element, [])

    def _source(
        self, dtype: DType, shape: Shape, element: Callable[[Index], Node], nodes: Sequence[Node]
    ) -> Tensor:
        depth = 1 + max((self._sources[each].depth for each in variables(nodes)), default=0)
        if depth > MOST_DEPTH:
            raise TooLargeError(f"more than {MOST_DEPTH} views and reductions inside one another")
        node = variable(str(len(self._sources)), dtype)
        self._sources[node] = _Source(shape, element, depth, [])
        return Tensor(node, shape)

    def _elements(self, nodes: Sequence[Node], index: Index) -> list[Node]:
        """The nodes at an index, with each source followed to the arrays."""
        needed = ordered(nodes)
        self.count_operation(len(needed))
        found = {x: self._element(self._sources[x], index) for x in needed if x.op == VARIABLE}
        return substitute(nodes, found)

    def _element(self, source: _Source, index: Index) -> Node:
        aligned = zip(source.shape, index[len(index) - len(source.shape) :])
        index = tuple([Position() if length == 1 else position for length, position in aligned])
        if (node := next((node for known, node in source.known if known == index), None)) is None:
            source.known.append((index, node := source.element(index)))
        return node


def matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that have as many elements in both shapes."""
    left, right = ([n for n, length in enumerate(each) if length != 1] for each in (old, new))
    runs = []
    while left:
        a, b = [left.pop(0)], [right.pop(0)]
        while (size := math.prod(old[n] for n in a)) != (other := math.prod(new[n] for n in b)):
            (a if size < other else b).append((left if size < other else right).pop(0))
        runs.append((a, b))
    return runs
