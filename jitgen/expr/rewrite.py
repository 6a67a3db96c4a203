"""Rewrites that make a graph cheaper or more stable. They may change the last bits of results."""

from collections import Counter
from collections.abc import Callable, Iterable

from jitgen.expr import ops
from jitgen.expr.graph import Node, ordered
from jitgen.expr.numpy_functions import known_value, softplus


def rebuild(roots: Iterable[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Replace each node by `rule(node)`, after its arguments have been replaced."""
    roots, rebuilt = [*roots], dict[Node, Node]()
    for node in ordered(roots):
        rebuilt[node] = rule(node.with_args(rebuilt[arg] for arg in node.args)).replacing(node)
    return [rebuilt[root] for root in roots]


def stabilize_sigmoids(roots: Iterable[Node]) -> list[Node]:
    """Find the sigmoids and softplus functions that are spelled with `exp`.

    As they are written, `exp` overflows where they saturate, and their gradients become NaN.
    """
    return rebuild(roots, _stabilized)


def _stabilized(node: Node) -> Node:
    if node.op == "divide" and (power := _exp_plus_one(node.args[1])) is not None:
        numerator, (x,) = node.args[0], power.args
        if numerator == power:
            return ops.sigmoid(x)
        return ops.sigmoid(-x) if known_value(numerator) == 1 else numerator * ops.sigmoid(-x)
    if node.op == "log" and (power := _exp_plus_one(node.args[0])) is not None:
        return softplus(*power.args)
    if node.op == "log1p" and node.args[0].op == "exp":
        return softplus(*node.args[0].args)
    if node.op == "log" and node.args[0].op == "sigmoid":
        return -softplus(-node.args[0].args[0])
    return node


def _exp_plus_one(node: Node) -> Node | None:
    """The `exp(x)` of `1 + exp(x)`."""
    for power, one in (node.args, node.args[::-1]) if node.op == "add" else ():
        if power.op == "exp" and known_value(one) == 1:
            return power
    return None


def quotient_by_reciprocal(x: Node, divisor: Node) -> Node:
    """`x / divisor`, for a divisor far from both ends of the range, as a square root is.

    With fused multiply-adds, it is rounded correctly in all but about one case in a million. The
    reciprocal has two parts of one sign, so that infinities and zeros keep theirs.
    """
    reciprocal = 1 / divisor
    high = reciprocal * (1 - 2.0 ** (-22 if x.dtype.size == 4 else -51))
    low = ops.multiply_subtract(high, divisor, 1) * reciprocal
    return ops.multiply_add(x, high, x * ops.where(ops.isnan(low), high, low))


def fuse_multiply_adds(
    roots: Iterable[Node], keep: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """Fold each float product that only one sum reads into that sum, the right one if both are.

    Nodes at which `keep` holds stay as they are, with everything below them.
    """
    roots = [*roots]
    nodes = ordered(roots, keep)
    uses = Counter([*roots, *(arg for node in nodes if not keep(node) for arg in node.args)])
    fused: dict[Node, Node] = {}

    def factors(node: Node) -> tuple[Node, ...]:
        foldable = node.op == "multiply" and node.dtype.is_float and uses[node] == 1
        return fused[node].args if foldable and not keep(node) else ()

    def rebuilt(node: Node) -> Node:
        if node.op in ("add", "subtract"):
            left, right = node.args
            if factors(right):
                fma = ops.multiply_add if node.op == "add" else ops.multiply_subtract
                return fma(*factors(right), fused[left])
            if factors(left) and node.op == "add":
                return ops.multiply_add(*factors(left), fused[right])
        return node.with_args(fused[arg] for arg in node.args)

    for node in nodes:
        fused[node] = node if keep(node) else rebuilt(node).replacing(node)
    return [fused[root] for root in roots]
