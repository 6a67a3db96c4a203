"""Keeping memory and arithmetic busy at once, in the passes over a row."""

from collections.abc import Callable, Iterator, Sequence

from jitgen.expr import elements
from jitgen.expr.graph import VARIABLE, Node, ordered
from jitgen.kernels.loops.nest.config import REDUCE, Loop, Role
from jitgen.kernels.loops.nest.scopes import Nest, Scope, Walk
from jitgen.kernels.loops.reduce.config import PREFETCH_BYTES
from jitgen.simd.loops import Array

# Longer rows would push each other out of the L1 cache.
_LONGEST_DELAYED_BYTES, _LONGEST_PREFETCHED_BYTES = 2**12, 2**14


def earlier_passes(nest: Nest, roots: Sequence[Node], rows: int, columns: Loop) -> int:
    """How many passes over a row must come before the roots, one after another."""
    passes: dict[Node, int] = {}
    for node in nest.dependence.along(rows, roots):
        before = max((passes.get(arg, 0) for arg in node.args), default=0)
        passes[node] = before + _is_pass(nest, node, columns)
    return max(passes.values(), default=0)


def further_on(scope: Scope, columns: Loop, terms: Sequence[Node]) -> list[Array]:
    """What a row's first reduction prefetches: its own arrays, unless their rows have gaps."""
    nest, rows, arrays = scope.nest, _row_axis(scope), list[Array]()
    if columns.short or any(node.op == REDUCE for node in ordered(terms)):
        return arrays
    for variable, row in _contiguous(scope, columns, terms):
        length, ahead = nest.length(columns) * row.dtype.size, nest.asm.integer(PREFETCH_BYTES)
        if rows is not None:
            ahead.set_if(length != nest.stride(variable, rows), 0)
        arrays.append(Array(row.address + ahead, row.dtype))
    return arrays


def next_rows(scope: Scope, columns: Loop, roots: Sequence[Node]) -> list[Array]:
    """What a row's second pass prefetches, since it reads nothing else from memory."""
    nest, rows, arrays = scope.nest, _row_axis(scope), list[Array]()
    if rows is None or earlier_passes(nest, roots, rows, columns) != 1:
        return arrays
    first_pass = [x for x in nest.dependence.along(rows, roots) if _is_pass(nest, x, columns)]
    for variable, row in _contiguous(scope, columns, first_pass):
        ahead = nest.asm.integer(nest.stride(variable, rows))
        ahead.set_if(nest.length(columns) > _LONGEST_PREFETCHED_BYTES // row.dtype.size, 0)
        arrays.append(Array(row.address + ahead, row.dtype))
    return arrays


def delayed_rows(
    scope: Scope,
    rows: Loop,
    columns: Loop,
    used: Sequence[Node],
    reduce_row: Callable[[Scope], None],
) -> Iterator[Scope]:
    """A `for` body for each row, which knows what `reduce_row` has computed for it.

    A short row's body comes after the next row's reductions, and so hides their latency.
    """
    nest, asm, v = scope.nest, scope.nest.asm, scope.spans[0].v
    moving = [node for node in nest.dependence.along(rows.axis, used) if node.op == VARIABLE]
    longest = _LONGEST_DELAYED_BYTES // max(node.dtype.size for node in moving)
    count, index, delay = nest.length(rows), asm.integer(0), asm.integer(0)
    delay.set_if(nest.length(columns) <= longest, asm.integer(1))
    for row in Walk(scope, rows, used, None).over(0, count + delay):
        known = dict(row.values[0])
        # The newest row's value, and then that of the row before.
        slots = {x: asm.local(16) for x in row.invariants(used) if x.op != VARIABLE}
        for node, slot in slots.items():
            elements.store(v, slot + 8, elements.load(v, slot, node.dtype), node.dtype)
        with asm.when(index < count, "no_next_row"):
            reduce_row(row)
            for node, slot in slots.items():
                elements.store(v, slot, row.values[0][node], node.dtype)
        with asm.when(index >= delay, "no_row_yet"):
            for node, slot in slots.items():
                known[node] = elements.load(v, asm.address_of(slot).at(delay, 8), node.dtype)
            back = {x: row.addresses[x] - delay * nest.stride(x, rows.axis) for x in moving}
            yield row._replace(addresses=row.addresses | back, values=[known])
        index += 1


def _is_pass(nest: Nest, node: Node, columns: Loop) -> bool:
    return node.op == REDUCE and columns.axis not in nest.dependence[node]


def _row_axis(scope: Scope) -> int | None:
    """That of the innermost loop around the stores that has begun."""
    return next((x.axis for x in reversed(scope.nest.config.loops) if x.axis in scope.axes), None)


def _contiguous(scope: Scope, columns: Loop, roots: Sequence[Node]) -> Iterator[tuple[Node, Array]]:
    """The arrays that the roots read anew in each row, without gaps under the lanes."""
    nest, rows = scope.nest, _row_axis(scope)
    for node in ordered(roots) if rows is None else nest.dependence.along(rows, roots):
        operand = nest.operands.get(node)
        if operand and operand.role is Role.ARRAY and columns.axis in operand.contiguous:
            yield node, Array(scope.addresses[node], operand.stored)
