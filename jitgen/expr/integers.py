"""NumPy's shifts, and its comparison of signed with unsigned integers."""

from jitgen.dtypes import BOOL, S64, U64
from jitgen.expr import ops
from jitgen.expr.graph import CONSTANT, Node, Term, alike, apply


def left_shift(a: Term, count: Term) -> Node:
    """A count that is negative, or of a whole element or more, shifts every bit out."""
    a, count = _integers("left_shift", a, count)
    return a << _known(count) if count.op == CONSTANT else ops.shift_each_left(a, count)


def right_shift(a: Term, count: Term) -> Node:
    """Like `left_shift`. A signed integer keeps its sign."""
    a, count = _integers("right_shift", a, count)

    def shifted(x: Node) -> Node:
        return x >> _known(count) if count.op == CONSTANT else ops.shift_each_right(x, count)

    if a.dtype.kind == "u":
        return shifted(a)
    sign = -(a >> 8 * a.dtype.size - 1)
    return shifted(a ^ sign) ^ sign


def compare(name: str, a: Node, b: Node) -> Node:
    """A comparison's row, which also takes int64 beside uint64, though no type holds both."""
    if {a.dtype, b.dtype} != {S64, U64}:
        return apply(name, a, b, dtype=BOOL)
    negative = (a if a.dtype == S64 else b) < 0
    holds = apply(name, a.view(U64), b.view(U64), dtype=BOOL)
    holds_if_negative = name == "not_equal" or (name != "equal" and a.dtype == S64)
    return holds | negative if holds_if_negative else holds & ~negative


def _integers(name: str, *terms: Term) -> tuple[Node, ...]:
    nodes = alike(*terms)
    if nodes[0].dtype.kind not in "iu":
        raise TypeError(f"{name} does not take {nodes[0].dtype}")
    return nodes


def _known(count: Node) -> int:
    return int(count.attributes[0] % 256**count.dtype.size)
