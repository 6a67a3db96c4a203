"""Choosing the nodes that jitgen takes, and rewriting them as its custom operators."""

import itertools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from jitgen.interop.onnx import graph, protos, shapes
from jitgen.interop.onnx.convolution import ConvTransposeOperator
from jitgen.interop.onnx.nodes import NodeInfo, NodeOperator, Unsupported
from jitgen.interop.onnx.recurrent import RecurrentOperator
from jitgen.interop.onnx.reduction import REDUCTIONS, ReduceOperator
from jitgen.interop.onnx.stock import StockNode, WithFallback
from jitgen.runtime.ops.ort import custom_op
from jitgen.runtime.ops.ort.node import CustomNode
from jitgen.runtime.ops.ort.tensors import NodePorts

OPERATORS: dict[str, type[NodeOperator]] = {
    **dict.fromkeys(("RNN", "GRU", "LSTM"), RecurrentOperator),
    "ConvTranspose": ConvTransposeOperator,
    **dict.fromkeys(REDUCTIONS, ReduceOperator),
}

# Types that a user may expect jitgen to take, such as ReduceLogSum and DynamicQuantizeLSTM.
_RELATED = re.compile("^Reduce|RNN|GRU|LSTM|ConvTranspose")
_LARGE_WEIGHT = 2**16  # elements


class TakenNode(NamedTuple):
    proto: NodeProto
    element: int
    operator: WithFallback


class NodeSelection:
    """A model's nodes of related types, by name: those `taken`, and why each other is left."""

    def __init__(self, model: ModelProto, take: str, options: Any, only_cpu: bool) -> None:
        self.taken: dict[str, TakenNode] = {}
        self.declined: dict[str, str] = {}
        self._model, self._take, self._only_cpu = model, take, only_cpu
        self._facts = GraphProto()
        if any(map(_is_related, protos.nodes(model.graph))):
            self._facts = shapes.proven(model)
            for proto, node in graph.described_nodes(model, self._facts, _is_related):
                self._consider(proto, node, StockNode(model, proto, options))
        for function in model.functions:
            reason = f"unsupported: inside the local function {function.name}"
            for proto in filter(_is_related, protos.nodes(function)):
                self.declined[self._name(proto)] = reason

    def decline_all(self, reason: str) -> None:
        self.declined |= dict.fromkeys(self.taken, reason)
        self.taken = {}

    def rewrite(self, threads: int) -> tuple[list[CustomNode], list[TensorProto]]:
        """Turn the model's taken nodes into custom operators.

        Returns what runs them, and the large tensors that nothing needs once they are packed.
        """
        model, custom_nodes = self._model, []
        shapes.redeclare(model, self._facts, [each.proto for each in self.taken.values()])
        self._facts = GraphProto()  # so that ONNX Runtime can reuse the memory
        model.opset_import.add(domain=custom_op.DOMAIN, version=custom_op.DOMAIN_VERSION)
        for proto, element, _ in self.taken.values():
            proto.domain, proto.op_type = custom_op.DOMAIN, custom_op.op_type(element)
        packed = _packed_weights(model.graph, self.taken.values())
        for proto, element, operator in self.taken.values():
            ports = NodePorts(
                custom_op.computed_type(element),
                inputs=[i for i, name in enumerate(proto.input) if name],
                outputs=[i for i, name in enumerate(proto.output) if name],
                packed=[i for i, name in enumerate(proto.input) if name in packed],
            )
            custom_nodes.append(CustomNode(operator, ports, threads))
            del proto.attribute[:]
            proto.attribute.append(onnx.helper.make_attribute(custom_op.KEY, custom_nodes[-1].key))
        return custom_nodes, list(packed.values())

    def _consider(self, proto: NodeProto, node: NodeInfo, stock: StockNode) -> None:
        name = self._name(proto)
        try:
            operator = _operator(proto, node)
        except Unsupported as error:
            self.declined[name] = f"unsupported: {error}"
            return
        if reason := self._reason_to_leave(node, operator, stock):
            self.declined[name] = reason
        else:
            self.taken[name] = TakenNode(proto, node.element, WithFallback(name, operator, stock))

    def _reason_to_leave(
        self, node: NodeInfo, operator: NodeOperator, stock: StockNode
    ) -> str | None:
        if self._take == "all":
            return None
        if not self._only_cpu:
            return "another provider may run it"
        folded = node.constant(*range(len(node.inputs)))
        reason = "its inputs are all constant" if folded else operator.reason_to_leave
        return reason if reason and not operator.only_on_jitgen and stock.loads(node) else None

    def _name(self, proto: NodeProto) -> str:
        """Unique, although nodes of different subgraphs may share theirs."""
        name = proto.name or next(filter(None, proto.output), proto.op_type)
        numbered = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        return next(n for n in numbered if n not in self.taken and n not in self.declined)


def _is_related(proto: NodeProto) -> bool:
    return bool(_RELATED.search(proto.op_type))


def _packed_weights(main: GraphProto, taken: Iterable[TakenNode]) -> dict[str, TensorProto]:
    """The large stored tensors that only the rewritten nodes read, by name."""
    names = {name for each in taken for name in each.proto.input}
    stored: dict[str, TensorProto] = {}
    for body in protos.graphs(main):
        names -= {each.name for each in (*body.input, *body.output)}
        stored |= {tensor.name: tensor for tensor in body.initializer}
        for node in body.node:
            if node.op_type == "Constant" and not names.isdisjoint(node.output):
                stored |= {name: each.t for name, each in zip(node.output, node.attribute)}
            elif node.domain != custom_op.DOMAIN:
                names.difference_update(node.input)
    return {n: t for n, t in stored.items() if n in names and math.prod(t.dims) >= _LARGE_WEIGHT}


def _operator(proto: NodeProto, node: NodeInfo) -> NodeOperator:
    if proto.domain not in protos.STANDARD_DOMAINS:
        raise Unsupported(f"operator {proto.domain}.{proto.op_type}")
    if proto.op_type not in OPERATORS:
        raise Unsupported(f"operator {proto.op_type}")
    inputs, outputs = len(proto.input), len(proto.output)
    if not node.inputs[0] or inputs > custom_op.MOST_INPUTS or outputs > custom_op.MOST_OUTPUTS:
        raise Unsupported(f"{inputs} inputs and {outputs} outputs")
    if not any(proto.output):
        raise Unsupported("no output")
    return OPERATORS[proto.op_type](node)
