"""Walking the nested graphs of a model."""

from collections.abc import Iterator

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

STANDARD_DOMAINS = ("", "ai.onnx")
_WITH_BODIES = {"If", "Loop", "Scan", "SequenceMap"}


def bodies(node: NodeProto) -> list[GraphProto]:
    """Its subgraphs."""
    if node.op_type not in _WITH_BODIES and node.domain in STANDARD_DOMAINS:
        return []  # without a look at the attributes, which is slow
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _possible_owners(graph: GraphProto) -> list[NodeProto]:
    """The nodes for which `bodies` may find any."""
    return [node for node in graph.node if node.op_type in _WITH_BODIES or node.domain]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph and all its subgraphs."""
    yield graph
    for node in _possible_owners(graph):
        for body in bodies(node):
            yield from graphs(body)


def nodes(owner: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Its nodes and those of its subgraphs."""
    for node in owner.node:
        for body in bodies(node):
            yield from nodes(body)
        yield node
