"""Choosing the nodes that jitgen takes, and rewriting them as its custom operators."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from jitgen.interop.onnx import gains, members, protos, rewriting, shapes
from jitgen.interop.onnx.convolution import ConvTransposeOperator
from jitgen.interop.onnx.downstream import downstream_of
from jitgen.interop.onnx.graph import Scope, scoped_graphs
from jitgen.interop.onnx.nodes import NOT_WORTH_IT, NodeInfo, NodeOperator, Unsupported
from jitgen.interop.onnx.partition import Partition, Region
from jitgen.interop.onnx.recurrent import RecurrentOperator
from jitgen.interop.onnx.reduction import REDUCTIONS, ReduceOperator
from jitgen.interop.onnx.rewriting import Handover
from jitgen.interop.onnx.stock import StockNodes, WithFallback
from jitgen.runtime.ops.ort import custom_op
from jitgen.runtime.ops.ort.node import CustomNode
from jitgen.runtime.ops.ort.operators.calls import RegionNode
from jitgen.runtime.ops.ort.operators.table import RECURRENT
from jitgen.runtime.ops.ort.region import RegionOperator

# Those that also run outside a region, on more types.
OPERATORS: dict[str, type[NodeOperator]] = {
    **dict.fromkeys(RECURRENT, RecurrentOperator),
    "ConvTranspose": ConvTransposeOperator,
    **dict.fromkeys(REDUCTIONS, ReduceOperator),
}

# Types that a user may expect jitgen to take, such as ConvInteger and DynamicQuantizeLSTM.
_RELATED = re.compile("^Reduce|RNN|GRU|LSTM|Conv")
_OTHER_PROVIDER = "another provider may run it"
_CONSTANT = "its inputs are all constant"
_DURATIONS = "it sets the durations of speech, where little time is spent and rounding matters"


class NodeSelection:
    """The `handovers` of a model, and by name, the `reasons` for nodes that are left."""

    def __init__(
        self, model: ModelProto, take: str, precision: str, options: Any, only_cpu: bool
    ) -> None:
        self.handovers: list[Handover] = []
        self.reasons: dict[str, str] = {}
        self._model, self._precision, self._options = model, precision, options
        self._takes_all, self._only_cpu = take == "all", only_cpu
        self._facts, self._names, self._related = GraphProto(), set[str](), set[str]()
        self._orders: list[tuple[GraphProto, list[int]]] = []
        versions = (x.version for x in model.opset_import if x.domain in protos.STANDARD_DOMAINS)
        self._opset = next(versions, 0)
        multiplies = ("MatMul", "Gemm") if precision == "high" else ()
        if self._takes_all or any(
            _is_related(proto) or proto.op_type in multiplies for proto in protos.nodes(model.graph)
        ):
            self._facts = shapes.proven(model)
            for graph, scope in scoped_graphs(model, self._facts):
                self._choose(graph, scope)
        for function in model.functions:
            reason = f"unsupported: inside the local function {function.name}"
            for proto in filter(_is_related, protos.nodes(function)):
                self.reasons[self._name(proto)] = reason

    @property
    def taken(self) -> list[str]:
        return [name for each in self.handovers for name in each.members]

    @property
    def declined(self) -> dict[str, str]:
        """The reasons for the nodes of related types."""
        return {name: why for name, why in self.reasons.items() if name in self._related}

    def decline_all(self, reason: str) -> None:
        self.reasons |= dict.fromkeys(self.taken, reason)
        self.handovers = []

    def rewrite(self, threads: int) -> tuple[list[CustomNode], list[TensorProto]]:
        """Turn the model's taken nodes into custom operators.

        Returns what runs them, and the large tensors that nothing needs once they are packed.
        """
        outputs = {name for each in self.handovers for name in each.outputs if name}
        shapes.redeclare(self._model, self._facts, outputs)
        self._facts = GraphProto()  # so that ONNX Runtime can reuse the memory
        return rewriting.rewrite(self._model, self.handovers, self._orders, threads)

    def _choose(self, graph: GraphProto, scope: Scope) -> None:
        nodes = list(graph.node)
        names = {
            n: self._name(x) for n, x in enumerate(nodes) if _is_related(x) or members.is_listed(x)
        }
        partition, found = Partition(graph, self._members(nodes, names, scope)), {}
        for places in partition.connected():
            region = partition.region(places)
            if reason := self._reason_to_leave_region(region, partition, scope):
                self.reasons |= {node.name: reason for node in region.nodes.values()}
            else:
                found[min(region.nodes)] = self._region_handover(region, graph, nodes, scope)
                names = {n: name for n, name in names.items() if n not in region.nodes}
        if found:
            self._orders.append((graph, partition.order()))
        for place, name in names.items():
            proto = nodes[place]
            is_alone = proto.op_type in OPERATORS or not members.is_listed(proto)
            if is_alone and (handover := self._single_handover(proto, name, graph, scope)):
                found[place] = handover
        for place in sorted(found):
            self.handovers.append(found[place])
            for name in found[place].members:
                self.reasons.pop(name, None)

    def _members(
        self, nodes: Sequence[NodeProto], names: dict[int, str], scope: Scope
    ) -> dict[int, RegionNode]:
        """The nodes that a region may hold."""
        result, sizes, downstream = {}, set[str](), downstream_of(nodes)
        for place, name in names.items():
            if not members.is_listed(proto := nodes[place]):
                continue
            if downstream[place].sets_durations and not self._takes_all:
                self.reasons[name] = _DURATIONS
                continue
            if all(map(scope.is_constant, filter(None, proto.input))):
                self.reasons[name] = _CONSTANT
                continue
            if on_sizes := members.gives_sizes(proto, scope, sizes):
                sizes.update(proto.output)
            try:
                node = members.member(proto, name, scope, self._opset, on_sizes=on_sizes)
                if proto.op_type in RECURRENT:
                    operator = RecurrentOperator(scope.describe(proto, self._precision))
                    node = node._replace(layers=operator.in_region())
            except Unsupported as error:
                self.reasons[name] = f"unsupported: {error}"
                continue
            if not self._takes_all and (reason := gains.reason_to_leave_node(node, scope)):
                self.reasons[name] = reason
            else:
                result[place] = node._replace(is_amplified=downstream[place].amplifies_errors)
        return result

    def _reason_to_leave_region(
        self, region: Region, partition: Partition, scope: Scope
    ) -> str | None:
        nodes = list(region.nodes.values())
        if not partition.is_ordered:
            return "unsupported: the graph's nodes are out of order"
        if not region.outputs:
            return "nothing reads its output"
        if all(node.on_sizes for node in nodes) or (
            len(nodes) == 1 and nodes[0].op_type in OPERATORS
        ):
            return NOT_WORTH_IT
        if self._takes_all:
            return None
        if not self._only_cpu:
            return _OTHER_PROVIDER
        return gains.reason_to_leave(region, scope, self._precision)

    def _region_handover(
        self, region: Region, graph: GraphProto, nodes: Sequence[NodeProto], scope: Scope
    ) -> Handover:
        own, (_, inputs, outputs) = list(region.nodes.values()), region
        originals = [nodes[place] for place in region.nodes]
        constants = set(filter(scope.is_constant, inputs))
        operator = RegionOperator(own, inputs, constants, outputs, self._opset, self._precision)
        stock = StockNodes(self._model, originals, inputs, outputs, self._options)
        name = own[0].name if len(own) == 1 else f"{own[0].name} to {own[-1].name}"
        return Handover(
            name,
            [node.name for node in own],
            graph,
            originals,
            custom_op.REGION,
            inputs,
            outputs,
            [scope.tensor(each).element for each in outputs],
            WithFallback(name, operator, stock),
        )

    def _single_handover(
        self, proto: NodeProto, name: str, graph: GraphProto, scope: Scope
    ) -> Handover | None:
        node, inputs, outputs = (
            scope.describe(proto, self._precision),
            proto.input[:],
            proto.output[:],
        )
        try:
            operator = _operator(proto, node)
        except Unsupported as error:
            self.reasons[name] = f"unsupported: {error}"
            return None
        stock = StockNodes(self._model, [proto], inputs, outputs, self._options)
        if reason := self._reason_to_leave(node, operator, stock):
            self.reasons[name] = reason
            return None
        op_type, elements = custom_op.op_type(node.element), [custom_op.computed_type(node.element)]
        run = WithFallback(name, operator, stock)
        return Handover(
            name, [name], graph, [proto], op_type, inputs, outputs, elements * len(outputs), run
        )

    def _reason_to_leave(
        self, node: NodeInfo, operator: NodeOperator, stock: StockNodes
    ) -> str | None:
        if self._takes_all:
            return None
        if not self._only_cpu:
            return _OTHER_PROVIDER
        folded = node.constant(*range(len(node.inputs)))
        reason = _CONSTANT if folded else operator.reason_to_leave
        return reason if reason and not operator.only_on_jitgen and stock.loads(node) else None

    def _name(self, proto: NodeProto) -> str:
        """Unique, although nodes of different subgraphs may share theirs."""
        name = proto.name or next(filter(None, proto.output), proto.op_type)
        numbered = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        self._names.add(name := next(n for n in numbered if n not in self._names))
        if _is_related(proto):
            self._related.add(name)
        return name


def _is_related(proto: NodeProto) -> bool:
    return bool(_RELATED.search(proto.op_type))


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
