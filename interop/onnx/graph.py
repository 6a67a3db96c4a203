"""What is known of each node and tensor of a graph and its subgraphs when the model loads."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from jitgen.interop.onnx import shapes
from jitgen.interop.onnx.nodes import NodeInfo, PartialShape, TensorInfo
from jitgen.interop.onnx.protos import STANDARD_DOMAINS, bodies
from jitgen.runtime.ops.ort.custom_op import MOST_INPUTS

_UNKNOWN = ValueInfoProto()
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Scope:
    """The tensors that the nodes of a graph can read. Each is described only when asked for."""

    def __init__(
        self, proven: GraphProto, claimed: GraphProto, ir_version: int, outer: "Scope | None"
    ) -> None:
        self._outer, self._proven, self._claimed = outer, _infos(proven), _infos(claimed)
        self._sources: dict[str, NodeProto | TensorProto] = {
            tensor.name: tensor for tensor in shapes.constant_initializers(proven, ir_version)
        }
        self._constant = {each.name: False for each in proven.input}
        self._constant |= dict.fromkeys(self._sources, True)
        self._described: dict[str, TensorInfo] = {}

    def define(self, node: NodeProto) -> None:
        """Add the outputs of the graph's next node."""
        constant = (
            all(map(self.is_constant, filter(None, node.input[:])))
            and node.domain in STANDARD_DOMAINS
            and not (node.op_type.startswith(_RANDOM) or bodies(node))
        )
        for name in node.output[:]:  # a list is far quicker to walk
            self._sources[name], self._constant[name] = node, constant

    def tensor(self, name: str) -> TensorInfo:
        if name not in self._constant:
            return self._outer.tensor(name) if self._outer else TensorInfo()
        if name not in self._described:
            self._described[name] = self._describe_tensor(name)
        return self._described[name]

    def _describe_tensor(self, name: str) -> TensorInfo:
        source, constant = self._sources.get(name), self._constant[name]
        if isinstance(source, TensorProto):
            return _stored(source)
        if constant and source and source.op_type == "Constant":
            for attribute in source.attribute:
                if attribute.name == "value":
                    return _stored(attribute.t)
                if attribute.name == "value_ints":
                    return _stored(onnx.numpy_helper.from_array(np.array(attribute.ints, np.int64)))
        info, claim = self._proven.get(name, _UNKNOWN), self._claimed.get(name)
        return _typed(info, claim and shapes.shape_of(claim.type), constant=constant)

    def describe(self, node: NodeProto, precision: str) -> NodeInfo:
        inputs = [self.tensor(name) if name else None for name in node.input]
        inputs += [None] * (MOST_INPUTS - len(inputs))
        # After an operator that ONNX cannot infer, the weights or the outputs may still tell.
        alike = [*node.input[: 1 if node.op_type.startswith("Reduce") else 2], *node.output]
        elements = (self.tensor(name).element for name in alike if name)
        element = next(filter(None, elements), 0)
        return NodeInfo(node.op_type, attributes_of(node), inputs, element, precision)

    def is_dequantized(self, name: str) -> bool:
        source = self._sources.get(name)
        return isinstance(source, NodeProto) and source.op_type == "DequantizeLinear"

    def is_constant(self, name: str) -> bool:
        if name in self._constant:
            return self._constant[name]
        return self._outer is not None and self._outer.is_constant(name)


def scoped_graphs(model: ModelProto, facts: GraphProto) -> Iterator[tuple[GraphProto, Scope]]:
    """Each graph, after its subgraphs. `facts` is what `shapes.proven` returned for this model."""

    def visit(
        graph: GraphProto, proven: GraphProto, claimed: GraphProto, outer: Scope | None
    ) -> Iterator[tuple[GraphProto, Scope]]:
        scope = Scope(proven, claimed, model.ir_version, outer)
        for index, node in enumerate(graph.node):
            if own := bodies(node):
                twins = bodies(proven.node[index]), bodies(claimed.node[index])
                for body, proven_body, claimed_body in zip(own, *twins, strict=True):
                    yield from visit(body, proven_body, claimed_body, scope)
            scope.define(node)
        yield graph, scope

    return visit(model.graph, facts, shapes.declared(model), None)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: _decoded(onnx.helper.get_attribute_value(each)) for each in node.attribute}


def _infos(graph: GraphProto) -> dict[str, ValueInfoProto]:
    infos = {info.name: info for info in graph.value_info}
    ends = (*graph.output, *graph.input)
    return infos | {info.name: info for info in ends if info.type.WhichOneof("value")}


def _typed(info: ValueInfoProto, claim: PartialShape | None, *, constant: bool) -> TensorInfo:
    shape = likely = shapes.shape_of(info.type)
    if shape is None:
        likely = claim
    elif claim is not None and len(claim) == len(shape):
        likely = tuple(guess if size is None else size for size, guess in zip(shape, claim))
    return TensorInfo(info.type.tensor_type.elem_type, shape, likely, constant)


def _stored(tensor: TensorProto) -> TensorInfo:
    shape, small = tuple(tensor.dims), tensor if shapes.is_small(tensor) else None
    return TensorInfo(tensor.data_type, shape, shape, True, small)


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(each) for each in value]
    if isinstance(value, TensorProto) and shapes.is_small(value):
        return onnx.numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
