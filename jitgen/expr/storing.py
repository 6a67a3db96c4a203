"""Graphs as plain values, for pickles. Stored graphs fix the names of the operations in them."""

from collections.abc import Sequence
from typing import Any

from jitgen.dtypes import BOOL, dtype_named
from jitgen.expr.graph import VARIABLE, Node, ordered
from jitgen.expr.ops import OPS


def to_plain(roots: Sequence[Node]) -> dict[str, Any]:
    """Each node after its arguments, to which it refers by position."""
    positions = {node: position for position, node in enumerate(ordered(roots))}
    nodes = [
        (node.op, node.dtype.name, [positions[arg] for arg in node.args], node.attributes)
        for node in positions
    ]
    return {"nodes": nodes, "roots": [positions[root] for root in roots]}


def from_plain(stored: dict[str, Any]) -> list[Node]:
    nodes: list[Node] = []
    for op, type_name, args, attributes in stored["nodes"]:
        if op != VARIABLE and op not in OPS:
            raise ValueError(f"this graph has the unknown operation {op!r}; upgrade jitgen")
        dtype = BOOL if type_name == BOOL.name else dtype_named(type_name)
        nodes.append(Node(op, dtype, tuple(nodes[arg] for arg in args), tuple(attributes)))
    return [nodes[root] for root in stored["roots"]]
