"""Cutting a computation into loop nests.

Everything stays in one nest, but for two kinds of node. One that its loops would compute again and
again, such as a column's mean, is computed once, by an earlier nest. And a long reduction is cut
into parts that threads can share, by its shape alone; the nest that uses it combines them.
"""

from collections.abc import Iterator, Sequence

from jitgen.dtypes import S32, S64
from jitgen.expr import ops
from jitgen.expr.graph import Node, ordered, substitute
from jitgen.expr.ops import LONG_CHAIN
from jitgen.expr.rewrite import quotient_by_reciprocal
from jitgen.kernels.loops.nest.config import (
    BLOCK_STEPS,
    REDUCE,
    Loop,
    Role,
    instructions,
    loops_of,
    may_stop_early,
    reducer_of,
    reduction,
    totals_of,
)
from jitgen.runtime.machine import dispatch
from jitgen.runtime.machine.steps import Steps
from jitgen.runtime.machine.symbols import larger
from jitgen.runtime.ops.axes import dense_strides
from jitgen.runtime.ops.fusion import lanes, nests
from jitgen.runtime.ops.fusion.nests import Nest, Stores
from jitgen.runtime.ops.fusion.space import Space, Strided

_WORTH_STORING = 4  # instructions, and repetitions of them
_WORTH_SAVING = 12  # instructions that take longer than a store and a load
_LARGE = 2**17  # elements of a reduction that is worth cutting
_PART_ELEMENTS, _MOST_PARTS = 2**15, 256
_PART_ALIGNMENT = 64
_FEW_RESULTS = 64


class Schedule:
    def __init__(self, steps: Steps, space: Space, name: str) -> None:
        self._steps, self._space, self._name = steps, space, name
        self._replaced: dict[Node, Node] = {}  # by what earlier nests have stored
        self.nests: list[Nest] = []

    def store(self, stores: Stores) -> None:
        """The loops may be merged and unrolled."""
        space, count = self._space, len(stores.targets)
        axes, roots = space.merged(stores.axes, [*stores.targets, *self._updated(stores.values)])
        targets, values = roots[:count], roots[count:]
        while axes and lanes.is_unrolled(space, axes[-1], self._other_lanes(axes, values), values):
            axis = axes.pop()
            targets, values = (
                [x for n in range(space.lengths[axis]) for x in space.reindexed(xs, axis, n, {})]
                for xs in (targets, values)
            )
        self._run(Stores(axes, targets, self._without_divisions(axes, values)))

    def temporary(self, axes: Sequence[int], like: Node) -> Node:
        """Dense scratch, with its axes in this order in memory."""
        lengths, size = [self._space.lengths[axis] for axis in axes], like.dtype.size
        strides = dense_strides(lengths, range(len(axes))[::-1], size)
        address = self._steps.scratch(self._space.extent(axes) * size)
        label = f"scratch{len(self._space.arrays)}"
        return self._space.variable(Strided(label, like.dtype, address, dict(zip(axes, strides))))

    def _without_divisions(self, axes: Sequence[int], values: Sequence[Node]) -> Sequence[Node]:
        """Dividing by a norm or a deviation would take longer than all the rest of a loop."""
        space, rebuilt = self._space, dict[Node, Node]()
        if not axes or lanes.is_short(space, axes[-1]) or not dispatch.target().isa.avx2:
            return values
        for node in ordered(values, lambda node: node.op == REDUCE):
            rebuilt[node] = new = (
                node if node.op == REDUCE else node.with_args(map(rebuilt.__getitem__, node.args))
            )
            if (
                node.op == "divide"
                and (root := new.args[1]).op == "sqrt"
                and not node.dtype.is_half
            ):
                is_shared = space.dependence[root] < space.dependence[node]
                if is_shared and any(each.op == REDUCE for each in ordered([root])):
                    rebuilt[node] = quotient_by_reciprocal(*new.args)
        return [rebuilt[value] for value in values]

    def _other_lanes(self, axes: Sequence[int], values: Sequence[Node]) -> set[int]:
        """The axes that could have the lanes in place of the last."""
        nodes = self._space.dependence.along(axes[-1], values)
        columns = (x for x in nodes if x.op == REDUCE and not lanes.takes_lanes(self._space, x))
        return set(axes[:-1]).union(*map(_axes, columns))

    def _run(self, stores: Stores) -> None:
        values = stores.values
        while True:
            values = self._updated(values)
            if misplaced := dict(self._misplaced(values, stores.axes, set())):
                self._store_ahead(misplaced)
            elif long := self._long_reductions(values):
                self._cut(long)
            elif totals := self._shared_by_all(stores.axes, values):
                self._store_ahead({total: [] for total in totals})
            elif totals := self._costly_to_finish(stores.axes, values):
                self._store_ahead({total: list(stores.axes) for total in totals})
            else:
                break
        stores = self._with_narrow_indices(self._with_saved_row(stores._replace(values=values)))
        self.nests.append(nests.nest_for(self._space, self._name, stores))
        nests.run(self._steps, self.nests[-1])

    def _updated(self, roots: Sequence[Node]) -> Sequence[Node]:
        # One replacement may make a node that has a replacement too.
        while self._replaced and (new := substitute(roots, self._replaced)) != list(roots):
            roots = new
        return roots

    def _misplaced(
        self, roots: Sequence[Node], loops: Sequence[int], seen: set[object]
    ) -> Iterator[tuple[Node, list[int]]]:
        """The largest nodes that these loops would repeat at a cost, each with its own loops."""
        space, levels = self._space, [frozenset(loops[:n]) for n in range(len(loops) + 1)]

        def is_repeated(node: Node) -> bool:
            axes = space.dependence[node]
            if axes in levels or not node.args:
                return False
            around = next(level for level in levels if axes <= level)
            if _is_total(node):
                return True
            return (
                instructions(ordered([node], lambda n: space.dependence[n] != axes))
                >= _WORTH_STORING
                and space.extent(around - axes) > _WORTH_STORING
            )

        for node in ordered(roots, lambda node: node.op == REDUCE or is_repeated(node)):
            own = [axis for axis in loops if axis in space.dependence[node]]
            if is_repeated(node):
                yield node, own
            elif node.op == REDUCE and (node, *own) not in seen:
                seen.add((node, *own))
                yield from self._misplaced(node.args, own + _axes(node), seen)

    def _store_ahead(self, misplaced: dict[Node, list[int]]) -> None:
        """Those with the same axes as the first, in one nest."""
        axes = next(iter(misplaced.values()))
        nodes = [node for node, own in misplaced.items() if own == axes]
        targets = [self.temporary(axes, node) for node in nodes]
        self.store(Stores(axes, targets, nodes))
        self._replaced.update(zip(nodes, targets))

    def _shared_by_all(self, axes: Sequence[int], values: Sequence[Node]) -> list[Node]:
        """The totals that every task of a large nest would compute again."""
        space = self._space
        if not axes or space.work(values, axes) < _LARGE:
            return []
        return [node for node in ordered(values) if _is_total(node) and not space.dependence[node]]

    def _costly_to_finish(self, axes: Sequence[int], values: Sequence[Node]) -> list[Node]:
        """The totals of many rows, if what follows is better done a vector of rows at a time."""
        space, nodes = self._space, ordered(values, lambda node: node.op == REDUCE)
        if not axes or lanes.vector_axis(space, axes, values) is not None:
            return []
        own = [node for node in nodes if space.dependence[node] == set(axes) and node.op != REDUCE]
        if instructions(own) < LONG_CHAIN or space.extent(axes) < _FEW_RESULTS:
            return []
        return [node for node in own if _is_total(node)]

    def _with_narrow_indices(self, stores: Stores) -> Stores:
        """Positions and counts are widened as they are stored, or they would halve the lanes."""
        space, targets, values = self._space, list(stores.targets), list(stores.values)
        needed = ordered(values)
        for n, (target, value) in enumerate(zip(targets, values)):
            is_widened = value.op == "astype" and (value.args[0].dtype, value.dtype) == (S32, S64)
            if is_widened and space.arrays[target].stored == S64 and target not in needed:
                targets[n], values[n] = space.variable(space.arrays[target], S32), value.args[0]
        return stores._replace(targets=targets, values=values)

    def _with_saved_row(self, stores: Stores) -> Stores:
        """A costly row that is reduced and then stored, as in softmax, waits in a target."""
        space, axes = self._space, frozenset(stores.axes)
        outside = ordered(stores.values, lambda node: node.op == REDUCE)
        for row in outside if axes else ():
            if row.op != REDUCE or space.dependence[row] != axes - {stores.axes[-1]}:
                continue
            whole_row = [Loop(stores.axes[-1], vector=True)]
            if lanes.loops_for(space, row) != whole_row or may_stop_early(row):
                continue
            inside = space.dependence.along(stores.axes[-1], row.args)
            for node in reversed([node for node in inside if node in outside]):
                targets = [
                    x for x in stores.targets if x.dtype == space.arrays[x].stored == node.dtype
                ]
                cost = instructions(space.dependence.along(stores.axes[-1], [node]))
                if targets and space.dependence[node] == axes and cost >= _WORTH_SAVING:
                    kept = {each: each for each in outside if each.op == REDUCE}
                    values = substitute(stores.values, kept | {node: targets[0]})
                    return stores._replace(values=values, saved=[(targets[0], node)])
        return stores

    def _long_reductions(self, roots: Sequence[Node]) -> list[Node]:
        """Some that are worth cutting and can share a pass."""
        long = [node for node in ordered(roots) if node.op == REDUCE and self._is_long(node)]
        dependence = self._space.dependence
        return [
            node
            for node in long
            if (loops_of(node), dependence[node]) == (loops_of(long[0]), dependence[long[0]])
            and set(long).isdisjoint(ordered(node.args))
        ]

    def _is_long(self, node: Node) -> bool:
        space, axes, kept = self._space, _axes(node), self._space.dependence[node]
        if any(loop.limited for loop in loops_of(node)) or space.work([node], kept) < _LARGE:
            return False
        if self._reads_columns(node):
            return space.lengths[self._longest(axes)] > 2 * BLOCK_STEPS
        is_worth_memory = self._streams(node) or space.extent(kept) < _FEW_RESULTS
        return space.work([node], kept) >= _LARGE * space.extent(kept) and is_worth_memory

    def _streams(self, node: Node) -> bool:
        """Whether it reads an array that is as large as its loops."""
        axes = self._space.dependence[node].union(_axes(node))
        arrays = self._space.moving(_axes(node), node.args)
        return any(array.role is Role.ARRAY and axes <= array.strides.keys() for array in arrays)

    def _reads_columns(self, node: Node) -> bool:
        has_columns = bool(self._space.dependence[node])
        return has_columns and not lanes.takes_lanes(self._space, node) and self._streams(node)

    def _longest(self, axes: Sequence[int]) -> int:
        return max(axes, key=self._space.lengths.__getitem__)

    def _cut(self, group: list[Node]) -> None:
        """Store each part's partial results, and replace the reductions by those of the parts.

        To read columns in the order of memory, a part is swept a block of rows at a time.
        """
        space, first = self._space, group[0]
        kept = space.in_memory_order(sorted(space.dependence[first]), first.args)
        whole = self._longest(_axes(first))
        length, is_swept = space.lengths[whole], self._reads_columns(first)
        if is_swept:
            blocks = _ceiling(length, BLOCK_STEPS * _ceiling(length, BLOCK_STEPS**2))
            piece, part_length = BLOCK_STEPS, blocks * BLOCK_STEPS
        else:
            step_work = space.work([first], kept) // space.extent(kept) // length
            piece = larger(_ceiling(_PART_ELEMENTS, step_work), _ceiling(length, _MOST_PARTS))
            if piece > _PART_ALIGNMENT:
                piece = _ceiling(piece, _PART_ALIGNMENT) * _PART_ALIGNMENT
            part_length = piece
        part, step = space.new_axis(_ceiling(length, part_length)), space.new_axis(piece)
        outer = {part: part_length}
        if is_swept:
            outer[block := space.new_axis(blocks)] = piece
        left = Strided("left", S64, length, {axis: -n for axis, n in outer.items()}, Role.LIMIT)
        controls = [space.variable(left, reducer_of(first).lanes)]
        if not kept and len(group) == 1 and may_stop_early(first):
            flag = Strided("found", S64, self._steps.table([0]), {}, Role.FLAG)
            controls.append(space.variable(flag, reducer_of(first).lanes))
        loops = [Loop(step, limited=True) if x.axis == whole else x for x in loops_of(first)]
        place = len(kept) - (bool(kept) and not lanes.takes_lanes(space, first))
        axes = [*kept[:place], *outer, *kept[place:]]
        stored_axes = [*kept[:place], part, *kept[place:]]
        if is_swept:
            counter = Strided("block", S64, 0, {block: 1}, Role.COUNTER)
            is_first = ops.equal(space.variable(counter), 0)

        targets, values, wholes = list[Node](), list[Node](), {}
        for node in group:
            reducer = reducer_of(node)
            terms = space.reindexed(node.args, whole, 0, outer | {step: 1})
            totals = tuple(totals_of(reduction(reducer, loops, [*terms, *controls])))
            stored = tuple([self.temporary(stored_axes, total) for total in totals])
            if is_swept:
                before = (ops.where(is_first, *pair) for pair in zip(reducer.identity, stored))
                totals = reducer.joined(tuple(before), totals)
            targets += stored
            values += totals
            wholes[node] = reduction(reducer, [Loop(part)], stored)
        self._run(Stores(axes, targets, values))
        self._replaced.update(wholes)


def _is_total(node: Node) -> bool:
    return node.op == "result" and node.args[0].op == REDUCE


def _axes(node: Node) -> list[int]:
    return [loop.axis for loop in loops_of(node)]


def _ceiling(a: int, b: int) -> int:
    return (a + b - 1) // b
