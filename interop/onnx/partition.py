"""Cutting a graph into regions, each of which can become one node without making a cycle."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from jitgen.interop.onnx import protos
from jitgen.interop.onnx.members import letter
from jitgen.runtime.ops.ort.operators.calls import RegionNode
from jitgen.runtime.ops.ort.operators.table import row_of


class Region(NamedTuple):
    nodes: dict[int, RegionNode]  # by their places in the graph, in order
    inputs: list[str]
    outputs: list[str]


class Partition:
    """A node's *level* counts the times that a path to it leaves the members.

    No path between two members of one level passes through any other node. So the regions are the
    connected members of each level.
    """

    def __init__(self, graph: GraphProto, members: Mapping[int, RegionNode]) -> None:
        self._members, self._ends = members, {each.name for each in graph.output}
        self._writer: dict[str, int] = {}
        self._readers: dict[str, list[int]] = defaultdict(list)
        self._levels: list[int] = []
        self._parents = {place: place for place in members}
        self.is_ordered = True
        for place, proto in enumerate(graph.node):
            self._add(place, proto)

    def connected(self) -> list[list[int]]:
        groups: dict[int, list[int]] = defaultdict(list)
        for place in self._members:
            groups[self._root(place)].append(place)
        return list(groups.values())

    def region(self, places: Collection[int]) -> Region:
        nodes = {place: self._members[place] for place in sorted(places)}
        read = (name for node in nodes.values() for name in node.inputs if name)
        written = (name for node in nodes.values() for name in node.outputs if name)
        return Region(
            nodes,
            [name for name in dict.fromkeys(read) if self._writer.get(name) not in nodes],
            [name for name in written if self._leaves(name, nodes)],
        )

    def order(self) -> list[int]:
        """The places in an order that stays right when a region runs at any of its members'."""
        return sorted(range(len(self._levels)), key=lambda n: (self._levels[n], n in self._members))

    def _leaves(self, name: str, places: Collection[int]) -> bool:
        return name in self._ends or any(reader not in places for reader in self._readers[name])

    def _add(self, place: int, proto: NodeProto) -> None:
        level, joinable, node = 0, [], self._members.get(place)
        for position, name in enumerate(_reads(proto)):
            self._readers[name].append(place)
            if not name or (writer := self._writer.get(name)) is None:
                continue
            stays = node is not None and _can_read(node, position, self._members.get(writer))
            level = max(level, self._levels[writer] + (writer in self._members and not stays))
            if node and writer in self._members:
                joinable.append(writer)
        self._levels.append(level)
        for writer in joinable:
            if self._levels[writer] == level:
                self._parents[self._root(writer)] = self._root(place)
        for name in filter(None, proto.output[:]):
            self._writer[name] = place
            self.is_ordered &= name not in self._readers

    def _root(self, place: int) -> int:
        while (parent := self._parents[place]) != place:
            self._parents[place], place = self._parents[parent], parent
        return place


def _can_read(node: RegionNode, position: int, writer: RegionNode | None) -> bool:
    """Planning needs weights and integers, and so cannot wait for the region's own kernels."""
    kind = letter(row_of(node), position)
    return kind != "w" and (kind != "i" or bool(writer and writer.on_sizes))


def _reads(proto: NodeProto) -> Sequence[str]:
    """Its inputs, and then every name that its subgraphs read."""
    names: list[str] = proto.input[:]
    for body in protos.bodies(proto):
        for graph in protos.graphs(body):
            names += [name for node in graph.node for name in node.input]
            names += [each.name for each in graph.output]
    return names
