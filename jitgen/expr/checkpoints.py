"""Which values a forward pass should store for its backward pass, and which to compute again."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable

from jitgen.expr.graph import Node, ordered

# A node is an edge from its upper end, which faces its readers, to its lower end.
_Vertex = tuple[Node | None, bool]
_READERS: _Vertex = None, False
_SOURCES: _Vertex = None, True


def checkpoints(
    needed: Iterable[Node], available: Container[Node], recomputable: Callable[[Node], bool]
) -> list[Node]:
    """The fewest float nodes that, with those available anyway, give the needed ones.

    This is a minimum cut. Of several, it is the one that leaves the least to compute.
    """
    needed = [*needed]
    nodes = ordered(needed, lambda node: node in available or not recomputable(node))
    capacity: dict[_Vertex, dict[_Vertex, float]] = defaultdict(lambda: defaultdict(float))
    for node in needed:
        capacity[_READERS][node, False] = math.inf
    for node in nodes:
        if node not in available:
            capacity[node, False][node, True] = 1 if node.dtype.is_float else math.inf
            below = [(arg, False) for arg in node.args] if recomputable(node) else [_SOURCES]
            capacity[node, True].update(dict.fromkeys(below, math.inf))

    while _SOURCES in (came_from := _reachable(capacity)):
        vertex = _SOURCES
        while vertex != _READERS:
            capacity[came_from[vertex]][vertex] -= 1
            capacity[vertex][came_from[vertex]] += 1
            vertex = came_from[vertex]
    cut = [node for node in nodes if (node, False) in came_from and (node, True) not in came_from]
    return [node for node in cut if node not in available]


def _reachable(capacity: dict[_Vertex, dict[_Vertex, float]]) -> dict[_Vertex, _Vertex]:
    """Each vertex that more flow can reach, and the vertex before it."""
    came_from, pending = {_READERS: _READERS}, [_READERS]
    for vertex in pending:
        for following, room in capacity[vertex].items():
            if room and following not in came_from:
                came_from[following] = vertex
                pending.append(following)
    return came_from
