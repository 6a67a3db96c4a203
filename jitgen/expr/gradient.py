"""Reverse-mode derivatives: a graph in, the graphs of its gradients out."""

from collections.abc import Iterable, Sequence

from jitgen.expr.graph import Node, ordered
from jitgen.expr.ops import OPS


def gradients(seeds: Iterable[tuple[Node, Node]], inputs: Sequence[Node]) -> list[Node | None]:
    """The gradient of each input, given pairs of a result and its gradient. None stands for zero.

    An input may be any node; what lies below it is not differentiated. The gradients refer to the
    forward nodes, so a caller chooses which of those to keep and which to compute again.
    """
    totals: dict[Node, Node] = {}

    def add(node: Node, term: Node) -> None:
        totals[node] = _sum(totals[node], term) if node in totals else term

    for result, gradient in seeds:
        add(result, gradient)
    wanted = set(inputs)
    nodes = ordered(totals, wanted.__contains__)
    varying = set(wanted)
    for node in nodes:
        if node.dtype.is_float and not varying.isdisjoint(node.args):
            varying.add(node)
    for node in reversed(nodes):
        if node in totals and node in varying and node not in wanted:
            derivative = OPS[node.op].derivative
            if derivative is None:
                raise TypeError(f"{node.op} has no derivative")
            terms = derivative(totals[node], node, *node.args, *node.attributes)
            for arg, term in zip(node.args, terms, strict=True):
                if term is not None and arg in varying:
                    add(arg, term)
    return [totals.get(node) for node in inputs]


def _sum(a: Node, b: Node) -> Node:
    if b.op == "negative":
        return a - b.args[0]
    return b - a.args[0] if a.op == "negative" else a + b
