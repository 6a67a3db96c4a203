"""The loop nest's outline: loops, what is computed ahead of each, reductions and stores."""

from collections.abc import Iterator, Sequence

from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.operands import Label
from jitgen.asm.scalars import Int, Integer
from jitgen.expr.graph import VARIABLE, Node
from jitgen.isa import Isa
from jitgen.kernels.loops.nest.config import (
    BLOCK_STEPS,
    REDUCE,
    Loop,
    NestConfig,
    Role,
    arguments,
    axes_of,
    loops_of,
    may_stop_early,
    reducer_of,
    terms_of,
)
from jitgen.kernels.loops.nest.rows import delayed_rows, earlier_passes, further_on, next_rows
from jitgen.kernels.loops.nest.scopes import Nest, Scope, Walk, lanes_for
from jitgen.kernels.loops.nest.totals import Totals
from jitgen.kernels.loops.reduce.states import State
from jitgen.simd.inner_loops import tighten
from jitgen.simd.vectors import Vec


def generate(config: NestConfig, isa: Isa) -> Kernel:
    moving = tuple(axes_of(operand.variable) for operand in config.operands)
    asm = Assembler(config.name, isa, arguments(config.axes, moving))
    targets, values = zip(*config.stores)
    for scope in _inside(Nest(asm, config).outermost(), config.loops, values, targets):
        _run_reductions(scope, values)
        for n, lowering in scope.lowered(values):
            # Every load comes before any store, so a target may be an input too.
            scope.store(n, {target: lowering.value(value) for target, value in config.stores})
    tighten(asm)
    return asm.finish()


def _inside(
    scope: Scope,
    loops: Sequence[Loop],
    roots: Sequence[Node],
    targets: Sequence[Node] = (),
    limit: Int | None = None,
) -> Iterator[Scope]:
    """The body of the innermost of these loops."""
    if not loops:
        yield scope
        return
    _hoist(scope, roots)
    loop, used = loops[0], (*roots, *targets)
    stores_rows = bool(targets) and len(loops) == 2 and loops[1].vector
    if stores_rows and earlier_passes(scope.nest, roots, loop.axis, loops[1]) > 1:
        bodies = delayed_rows(scope, loop, loops[1], used, lambda row: _hoist(row, roots))
    else:
        walk = Walk(scope, loop, used, lanes_for(scope.nest, scope.axes, loop, used))
        upcoming = next_rows(scope, loop, roots) if targets and len(loops) == 1 else []
        bodies = walk.over(0, _length(scope, loop, limit), upcoming)
    for inner in bodies:
        yield from _inside(inner, loops[1:], roots, targets, limit)


def _hoist(scope: Scope, roots: Sequence[Node]) -> None:
    """Compute as much of the roots as does not change in the loops to come."""
    invariants = scope.invariants(roots)
    _run_reductions(scope, invariants)
    for n, lowering in scope.lowered(invariants):
        scope.values[n].update({node: lowering.value(node) for node in invariants})


def _run_reductions(scope: Scope, roots: Sequence[Node]) -> None:
    """Those that the roots need. Reductions that are ready together share their loops."""
    while pending := _own_reductions(scope, roots):
        ready = [node for node in pending if not _own_reductions(scope, node.args)]
        group = [node for node in ready if loops_of(node) == loops_of(ready[0])]
        _reduce(scope, group)


def _own_reductions(scope: Scope, roots: Sequence[Node]) -> list[Node]:
    """Those that belong in this scope, and have not been run."""
    known, dependence = scope.values[0], scope.nest.dependence
    nodes = scope.needed(roots)
    return [n for n in nodes if n.op == REDUCE and n not in known and dependence[n] <= scope.axes]


def _reduce(scope: Scope, group: Sequence[Node]) -> None:
    asm, (*outer, last) = scope.nest.asm, loops_of(group[0])
    terms = [term for node in group for term in terms_of(node)]
    reducers, done = [*map(reducer_of, group)], Label("found")
    asm.comment(", ".join(reducer.name for reducer in reducers))
    _hoist(scope, terms)
    around = scope.axes | {loop.axis for loop in outer}
    lanes = lanes_for(scope.nest, around, last, terms, len(terms))
    is_long = bool(outer) or not last.short
    stops_early = bool(lanes) and len(group) == 1 and may_stop_early(group[0])
    is_blocked = stops_early or (is_long and any(reducer.adds_floats for reducer in reducers))
    shapes = [lanes] if lanes else [(span.v.first(span.v.lanes), 1) for span in scope.spans]
    totals = [
        [Totals(each, *shape, blocked=is_long and each.adds_floats) for each in reducers]
        for shape in shapes
    ]

    config = scope.nest.config
    is_row = bool(lanes) and config.loops[-1:] == (last,) and not outer
    saved = [pair for pair in config.saved if is_row and pair[1] in scope.needed(terms)]
    controls = group[0].args[reducers[0].words :]
    roles = {scope.nest.operands[variable].role: scope.addresses[variable] for variable in controls}
    limit, flag = roles.get(Role.LIMIT), roles.get(Role.FLAG) if stops_early else None
    if flag is not None:
        (asm.integer(flag.at()) != 0).jump_to(done)
    for around_last in _inside(scope, outer, terms, limit=limit):
        _hoist(around_last, terms)
        walk, length = Walk(around_last, last, terms, lanes), _length(scope, last, limit)
        upcoming = [] if outer else next_rows(scope, last, terms) or further_on(scope, last, terms)
        # The errors of many lanes average out, so those may run twice as far.
        block = BLOCK_STEPS * (2 * lanes.step if lanes else 1) if is_blocked else 0
        for start, stop in _blocks(asm, length, block):
            for body in walk.over(start, stop, upcoming):
                _add_terms(body, group, totals, saved, has_lanes=bool(lanes))
            for each in (each for row in totals for each in row):
                each.end_block()
            if stops_early:
                with totals[0][0].when_any():
                    if flag is not None:
                        asm.MOV(flag.at().sized(8), 1)
                    asm.JMP(done)
    if stops_early:
        asm.place(done)

    for span, known, row in zip(scope.spans, scope.values, totals):
        for node, each in zip(group, row):
            v = span.v.holding(node.dtype)
            words = each.result(across_lanes=bool(lanes))
            known[node] = tuple(Vec(v, word.register.resized(v.width)) for word in words)


def _add_terms(
    body: Scope,
    group: Sequence[Node],
    totals: Sequence[Sequence[Totals]],
    saved: Sequence[tuple[Node, Node]],
    *,
    has_lanes: bool,
) -> None:
    """The spans are chains of one result if the loop has the lanes, and otherwise results."""
    terms = [term for node in group for term in terms_of(node)]
    _run_reductions(body, terms)
    tail = body.spans[0].v if has_lanes and body.spans[0].v.tail else None
    in_order = {node: list[State]() for node in group if has_lanes and reducer_of(node).follow}
    indices = {terms_of(node)[-1]: None for node in in_order}
    firsts = {index: _count_from_zero(body, index) for index in indices}
    for n, lowering in body.lowered(terms):
        body.store(n, {target: lowering.value(node) for target, node in saved})
        chain = n if has_lanes else 0
        for node, each in zip(group, totals[0 if has_lanes else n]):
            term = node.args[0]
            is_product = term.op == "multiply" and term not in body.values[n]
            if has_lanes and not tail and is_product and reducer_of(node).adds_floats:
                each.add_product(chain, *map(lowering.value, term.args))
            elif node in in_order:
                in_order[node].append(tuple(map(lowering.value, terms_of(node))))
            else:
                each.add(chain, tuple(map(lowering.value, terms_of(node))), tail)
    for node, each in zip(group, totals[0]):
        if node in in_order:
            each.add_in_order(in_order[node], firsts[terms_of(node)[-1]], tail)


def _count_from_zero(body: Scope, index: Node) -> Vec | None:
    """Let an index that counts the lanes start at zero in each step. Returns its true start.

    Only the index of the step's best element then needs an addition.
    """
    counter = index.args[0] if index.op == "view" else index
    if counter.op != VARIABLE or body.vector_axis not in axes_of(counter):
        return None
    if not (access := body.access(counter)).counts_lanes:
        return None
    first, numbers = access.lane_numbers(body.spans)
    for known, each in zip(body.values, numbers):
        known[index] = each.view(index.dtype)
    return first


def _length(scope: Scope, loop: Loop, limit: Int | None) -> Int:
    length = scope.nest.length(loop)
    return length.at_most(limit).at_least(0) if limit is not None and loop.limited else length


def _blocks(asm: Assembler, length: Int, block: int) -> Iterator[tuple[Integer, Int]]:
    if not block:
        yield 0, length
        return
    for start in asm.range(0, length, block, "blocks"):
        yield start, (start + block).at_most(length)
