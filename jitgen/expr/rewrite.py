"""Rewrites that make a graph cheaper, and may change the last bit of its results."""

from collections import Counter
from collections.abc import Callable, Iterable

from jitgen.expr import ops
from jitgen.expr.graph import Node, ordered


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
        fused[node] = node if keep(node) else rebuilt(node)
    return [fused[root] for root in roots]
