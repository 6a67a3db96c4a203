"""Rewriting the nodes that jitgen takes as its custom operators."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from jitgen.interop.onnx import protos
from jitgen.runtime.ops.ort import custom_op
from jitgen.runtime.ops.ort.node import CustomNode
from jitgen.runtime.ops.ort.tensors import NodePorts, NodeTensors

_LARGE_WEIGHT = 2**14  # elements


class Handover(NamedTuple):
    """A region or a single node, and the custom operator that it becomes."""

    name: str
    members: Sequence[str]  # the nodes' names
    graph: GraphProto
    nodes: Sequence[NodeProto]
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    elements: Sequence[int]  # of the outputs
    operator: Callable[[NodeTensors], None]


def rewrite(
    model: ModelProto,
    handovers: Sequence[Handover],
    orders: Iterable[tuple[GraphProto, Sequence[int]]],
    threads: int,
) -> tuple[list[CustomNode], list[TensorProto]]:
    """`orders` has each graph with a region, after its subgraphs, and its nodes' new order."""
    model.opset_import.add(domain=custom_op.DOMAIN, version=custom_op.DOMAIN_VERSION)
    for handover in handovers:
        for node in handover.nodes:
            node.Clear()
        node.name, node.domain, node.op_type = handover.name, custom_op.DOMAIN, handover.op_type
        node.input[:], node.output[:] = handover.inputs, handover.outputs
    packed, custom_nodes = _packed_weights(model.graph, handovers), []
    for handover in handovers:
        inputs, outputs = handover.inputs, zip(handover.outputs, handover.elements)
        ports = NodePorts(
            inputs=[i for i, name in enumerate(inputs) if name],
            outputs={i: element for i, (name, element) in enumerate(outputs) if name},
            packed={i for i, name in enumerate(inputs) if name in packed},
        )
        custom_nodes.append(CustomNode(handover.operator, ports, threads))
        key = onnx.helper.make_attribute(custom_op.KEY, custom_nodes[-1].key)
        handover.nodes[-1].attribute.append(key)
    for graph, order in orders:
        own = (x for x in handovers if x.graph is graph and x.op_type == custom_op.REGION)
        _declare(
            graph, {name: element for x in own for name, element in zip(x.outputs, x.elements)}
        )
        nodes = list(graph.node)
        del graph.node[:]
        graph.node.extend(nodes[place] for place in order if nodes[place].op_type)
    return custom_nodes, list(packed.values())


def _declare(graph: GraphProto, elements: dict[str, int]) -> None:
    """ONNX Runtime learns the types of a region's outputs only from the model."""
    declared = {info.name for info in (*graph.value_info, *graph.output)}
    for name in sorted(elements.keys() - declared):
        graph.value_info.add(name=name)
    for info in (*graph.value_info, *graph.output):
        if info.name in elements:
            info.type.tensor_type.elem_type = elements[info.name]


def _packed_weights(main: GraphProto, handovers: Iterable[Handover]) -> dict[str, TensorProto]:
    """The large stored tensors that only the rewritten nodes read, by name."""
    names = {name for each in handovers for name in each.inputs}
    stored: dict[str, TensorProto] = {}
    for body in protos.graphs(main):
        names -= {each.name for each in (*body.input, *body.output)}
        stored |= {tensor.name: tensor for tensor in body.initializer}
        for node in body.node:
            if node.op_type == "Constant" and not names.isdisjoint(node.output[:]):
                stored |= {name: each.t for name, each in zip(node.output, node.attribute)}
            elif node.domain != custom_op.DOMAIN:
                names.difference_update(node.input[:])
    return {n: t for n, t in stored.items() if n in names and math.prod(t.dims) >= _LARGE_WEIGHT}
