"""The numbered axes of a computation, the arrays that move along them, and changes of axes.

Every length and stride may be a launch's symbol, so they are compared but never hashed.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jitgen.dtypes import DType
from jitgen.expr.graph import VARIABLE, Node, ordered, substitute
from jitgen.kernels.loops.nest.config import REDUCE, Dependence, Role, element, loops_of
from jitgen.runtime.machine.symbols import larger
from jitgen.runtime.ops.axes import Axis, memory_order


class Strided(NamedTuple):
    """What a variable stands for."""

    label: str  # for people
    stored: DType
    address: int
    strides: Mapping[int, int]  # on the axes along which it moves
    role: Role = Role.ARRAY

    @property
    def unit(self) -> int:
        """The stride of neighbouring elements."""
        return self.stored.size if self.role is Role.ARRAY else 1


class Space:
    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.arrays: dict[Node, Strided] = {}
        self.dependence = Dependence()
        self._shared: list[int] = []
        self._merged: dict[tuple[int, int], int] = {}

    def new_axis(self, length: int) -> int:
        self.lengths.append(length)
        return len(self.lengths) - 1

    def shared_axis(self, length: int, taken: Iterable[int]) -> int:
        """The first axis of this length that is free, so that like loops get the same axis."""
        taken = set(taken)
        for axis in self._shared:
            if axis not in taken and self.lengths[axis] == length:
                return axis
        self._shared.append(self.new_axis(length))
        return self._shared[-1]

    def variable(self, array: Strided, dtype: DType | None = None, name: str = "") -> Node:
        """Variables with the same `name` and axes are one. Without it, this is like no other."""
        node = element(name or str(len(self.arrays)), dtype or array.stored, array.strides)
        self.arrays[node] = array
        return node

    def extent(self, axes: Iterable[int]) -> int:
        return math.prod(self.lengths[axis] for axis in sorted(axes))

    def axes(self, roots: Iterable[Node]) -> frozenset[int]:
        return frozenset[int]().union(*(self.dependence[root] for root in roots))

    def moving(self, axes: Iterable[int], roots: Sequence[Node]) -> list[Strided]:
        """The arrays of the roots that move along any of these axes."""
        nodes = (node for axis in axes for node in self.dependence.along(axis, roots))
        return [self.arrays[node] for node in dict.fromkeys(nodes) if node.op == VARIABLE]

    def work(self, roots: Sequence[Node], axes: Iterable[int]) -> int:
        """The most steps that any loop takes in all, if the roots are computed along these axes."""
        most = self.extent(axes)
        for node in ordered(roots):
            if node.op == REDUCE:
                own = self.dependence[node].union(loop.axis for loop in loops_of(node))
                most = larger(most, self.extent(own))
        return most

    def in_memory_order(self, axes: Sequence[int], roots: Sequence[Node]) -> list[int]:
        """Outermost first. The arrays that move along the most axes decide."""
        arrays = [array for array in self.moving(axes, roots) if array.role is Role.ARRAY]
        arrays.sort(key=lambda array: -len(array.strides))
        loops = [
            Axis(self.lengths[axis], tuple([array.strides.get(axis, 0) for array in arrays]))
            for axis in axes
        ]
        return [axes[position] for position in reversed(memory_order(loops))]

    def can_merge(self, outer: int, inner: int, roots: Sequence[Node]) -> bool:
        both = outer, inner
        nodes = (node for axis in both for node in self.dependence.along(axis, roots))
        if any(node.op == REDUCE and not self.dependence[node] >= {*both} for node in nodes):
            return False
        return all(
            array.strides.get(outer, 0) == array.strides.get(inner, 0) * self.lengths[inner]
            for array in self.moving(both, roots)
        )

    def merged(self, axes: Sequence[int], roots: Sequence[Node]) -> tuple[list[int], list[Node]]:
        """The same loops on the fewest axes."""
        result, roots = list(axes[:1]), list(roots)
        for inner in axes[1:]:
            if not self.can_merge(outer := result[-1], inner, roots):
                result.append(inner)
                continue
            if (outer, inner) not in self._merged:
                self._merged[outer, inner] = self.new_axis(self.extent((outer, inner)))
            result[-1] = self._merged[outer, inner]
            roots = self.reindexed(roots, inner, 0, {result[-1]: 1})
            roots = self.reindexed(roots, outer, 0, {})
        return result, roots

    def reindexed(
        self, roots: Sequence[Node], axis: int, start: int, steps: Mapping[int, int]
    ) -> list[Node]:
        """The roots where an axis's index is `start` plus each new axis's index times its step."""

        def moved(variable: Node) -> Node:
            array = self.arrays[variable]
            strides = dict(array.strides)
            stride = strides.pop(axis)
            strides.update({new: stride * step for new, step in steps.items()})
            label = array.label if steps or not start else f"{array.label}+{start}"
            array = array._replace(label=label, address=array.address + start * stride)
            name = f"{variable.attributes[0]} {axis}={start}"
            return self.variable(array._replace(strides=strides), variable.dtype, name)

        return self._rewritten(roots, axis, moved)

    def _rewritten(
        self, roots: Sequence[Node], axis: int, rule: Callable[[Node], Node]
    ) -> list[Node]:
        nodes = ordered(roots, lambda node: axis not in self.dependence[node])
        # A reduction over this axis does not vary along it, and so stays as it is.
        kept = {node: node for node in nodes if axis not in self.dependence[node]}
        changed = {x: rule(x) for x in nodes if x.op == VARIABLE and x not in kept}
        return substitute(roots, kept | changed)
