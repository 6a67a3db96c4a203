"""The inside of one loop of a nest: its addresses, its lanes, and the values known there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.operands import Memory
from jitgen.asm.scalars import Int, Integer
from jitgen.dtypes import F64
from jitgen.expr import elements
from jitgen.expr.elements import Elements
from jitgen.expr.graph import CONSTANT, VARIABLE, Node, ordered
from jitgen.expr.lower import Binding, Lowering
from jitgen.expr.ops import LONG_CHAIN
from jitgen.kernels.loops.nest.access import Access
from jitgen.kernels.loops.nest.config import (
    REDUCE,
    Dependence,
    Loop,
    NestConfig,
    axes_of,
    instructions,
    reducer_of,
)
from jitgen.simd.lanes import INTEGER_SUFFIX
from jitgen.simd.loops import Array, Span
from jitgen.simd.vectors import Vec, Vectors

# So many vectors are worked on at once, if they take at most so many instructions each and so many
# registers of partial results.
_UNROLLING = (4, 16, 2), (2, 256, 6)


class Nest:
    """What all of a kernel's scopes share."""

    def __init__(self, asm: Assembler, config: NestConfig) -> None:
        self.asm, self.config, self.dependence = asm, config, Dependence()
        self.operands = {operand.variable: operand for operand in config.operands}
        self._numbers = {variable: n for n, variable in enumerate(self.operands)}

    def outermost(self) -> Scope:
        asm = self.asm
        addresses = {x: asm.integer(asm.args[f"address_{n}"]) for x, n in self._numbers.items()}
        one_lane = Span(Vectors(asm, F64, 16).first(1), 0)
        return Scope(self, frozenset(), addresses, None, [one_lane], [{}])

    def length(self, loop: Loop) -> Int:
        return self.asm.integer(self.asm.args[f"length_{loop.axis}"])

    def stride(self, variable: Node, axis: int) -> Memory:
        return self.asm.args[f"stride_{self._numbers[variable]}_{axis}"]


class Scope(NamedTuple):
    """Outside a vector loop there is one span, of one lane."""

    nest: Nest
    axes: frozenset[int]  # that have a value here
    addresses: dict[Node, Int]
    vector_axis: int | None
    spans: list[Span]
    values: list[dict[Node, Any]]  # for each span

    def needed(self, roots: Sequence[Node]) -> list[Node]:
        """What it takes to compute the roots, down to the values that are known here."""
        return ordered(roots, self.values[0].__contains__)

    def invariants(self, roots: Sequence[Node]) -> list[Node]:
        """The largest parts of the roots that no inner loop changes, and that are not yet known."""

        def is_invariant(node: Node) -> bool:
            return self.nest.dependence[node] <= self.axes

        found = filter(is_invariant, ordered(roots, is_invariant))
        return [node for node in found if node.op != CONSTANT and node not in self.values[0]]

    def access(self, variable: Node) -> Access:
        nest, axis = self.nest, self.vector_axis
        operand, stride = nest.operands[variable], None
        if axis is not None and axis in axes_of(variable) and axis not in operand.contiguous:
            stride = nest.stride(variable, axis)
        return Access(nest.asm, operand, self.addresses[variable], stride)

    def lowered(self, roots: Sequence[Node]) -> Iterator[tuple[int, Lowering]]:
        """A `for` body for each span. The roots' reductions must be known."""
        known, nodes = self.values[0], self.needed(roots)
        loaded = [node for node in nodes if node.op == VARIABLE and node not in known]
        moving = [node for node in loaded if self.vector_axis in axes_of(node)]
        shared = {x: self.access(x).broadcast(self.spans[0].v) for x in loaded if x not in moving}
        packs = self._packs(moving)
        packed = {variable for pack in packs for variable in pack}
        loads = {x: self.access(x).loads(self.spans) for x in moving if x not in packed}
        # The CPU overlaps short chains by itself, and they then need fewer registers.
        is_long = any(instructions([node]) >= LONG_CHAIN for node in nodes if node not in known)
        turns = range(len(self.spans))
        for n in self.nest.asm.interleaved(turns) if is_long else turns:
            bindings: dict[Node, Binding] = {x: each[n] for x, each in loads.items()}
            for pack in packs:
                bindings.update(zip(pack, self.access(pack[0]).load_pack(self.spans[n], len(pack))))
            yield n, Lowering(self.spans[n].v, self.values[n] | shared | bindings)

    def store(self, span: int, values: Mapping[Node, Elements]) -> None:
        """Each target's value."""
        left = dict(values)
        for pack in self._packs(values):
            self.access(pack[0]).store_pack(self.spans[span], [*map(left.pop, pack)])
        for target, value in left.items():
            self.access(target).store(self.spans[span], value)

    def _packs(self, variables: Iterable[Node]) -> list[tuple[Node, ...]]:
        """Those that lie whole among these variables, and that whole vectors can move."""
        given, packs = set(variables), () if self.spans[0].v.tail else self.nest.config.packs
        return [each for axis, each in packs if axis == self.vector_axis and given >= set(each)]


class Walk:
    """One loop over the roots, in as many stretches as its caller likes."""

    def __init__(self, scope: Scope, loop: Loop, roots: Sequence[Node], lanes: Lanes | None):
        self._scope, self._axis, self._lanes = scope, loop.axis, lanes
        self._asm, known, needed = scope.nest.asm, scope.values[0], scope.needed(roots)
        if lanes:
            given = [node for node in needed if node in known]
            self._values = {node: self._in_all_lanes(lanes.v, node) for node in given}
        else:
            moving = (x for x in scope.nest.dependence.along(loop.axis, roots) if x.op == VARIABLE)
            self._addresses = {variable: scope.addresses[variable].copy() for variable in moving}

    def over(self, start: Integer, stop: Int, upcoming: Sequence[Array] = ()) -> Iterator[Scope]:
        """Each stretch must start where the last one stopped, after a whole number of steps.

        A vector loop prefetches the `upcoming` arrays as it goes.
        """
        scope, name = self._scope, f"axis_{self._axis}"
        axes = scope.axes | {self._axis}
        if self._lanes:
            for spans in self._groups(self._lanes, start, stop, name):
                for span, array in product(() if spans[0].v.tail else spans, upcoming):
                    span.prefetch(array)
                values = [dict(self._values) for _ in spans]
                yield Scope(scope.nest, axes, scope.addresses, self._axis, spans, values)
            return
        with self._asm.repeat(stop - start, name):
            addresses, values = scope.addresses | self._addresses, [*map(dict, scope.values)]
            yield scope._replace(axes=axes, addresses=addresses, values=values)
            for variable, address in self._addresses.items():
                address += scope.nest.stride(variable, self._axis)

    def _groups(self, lanes: Lanes, start: Integer, stop: Int, name: str) -> Iterator[list[Span]]:
        asm, (v, unroll) = self._asm, lanes
        if unroll > 1:
            grouped = stop & -lanes.step
            for index in asm.range(start, grouped, lanes.step, name):
                yield [Span(v, index, ahead) for ahead in range(0, lanes.step, v.lanes)]
            start = grouped
        whole = stop & -v.lanes
        for index in asm.range(start, whole, v.lanes, f"{name}_vectors"):
            yield [Span(v, index)]
        with asm.when(stop > whole, "no_tail"):
            yield [Span(v.first(stop - whole), whole)]

    def _in_all_lanes(self, v: Vectors, node: Node) -> Any:
        scope, value = self._scope, self._scope.values[0][node]
        if node.op == VARIABLE:
            return scope.access(node).broadcast(v)
        if v.isa.avx2 and isinstance(value, Vec):
            lanes = v.holding(value.v.dtype)
            broadcast = "VPBROADCAST" + INTEGER_SUFFIX[lanes.dtype.size]
            self._asm.emit(broadcast, spread := lanes.new(), value.register.resized(16))
            return spread
        elements.store(scope.spans[0].v, slot := self._asm.local(8), value, node.dtype)
        return elements.broadcast(v, slot, node.dtype)


class Lanes(NamedTuple):
    """How a vector loop steps."""

    v: Vectors
    unroll: int

    @property
    def step(self) -> int:
        return self.v.lanes * self.unroll


def lanes_for(
    nest: Nest, outer: frozenset[int], loop: Loop, roots: Sequence[Node], words: int = 0
) -> Lanes | None:
    """For a loop inside the `outer` axes that holds so many words of partial results."""
    if not loop.vector:
        return None
    nodes = ordered(roots, lambda node: nest.dependence[node] <= outer)
    inside = [node for node in nodes if not nest.dependence[node] <= outer]
    types = [elements.lane_type(node.dtype) for node in nodes]
    v = Vectors(nest.asm, max(types, key=lambda dtype: dtype.size))
    words += sum(reducer_of(node).words for node in inside if node.op == REDUCE)
    cost = instructions(inside)
    fitting = (n for n, most, registers in _UNROLLING if cost <= most and words <= registers)
    return Lanes(v, next(fitting, 1))
