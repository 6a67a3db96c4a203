"""Nodes on ONNX Runtime's own kernels: whether it has them, and running them in jitgen's place."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import onnxruntime
from onnx import ModelProto, NodeProto, helper

from jitgen.interop.onnx.nodes import NodeInfo
from jitgen.interop.onnx.protos import STANDARD_DOMAINS
from jitgen.runtime.ops.ort.tensors import NodeTensors


class StockNodes:
    """A copy of some nodes, as a model of its own. Its inputs and outputs are known by position."""

    def __init__(
        self,
        model: ModelProto,
        nodes: Iterable[NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        options: Any,
    ) -> None:
        self._inputs = [i for i, name in enumerate(inputs) if name]
        self._outputs = [i for i, name in enumerate(outputs) if name]
        self._own_threads = getattr(options, "use_per_session_threads", True)
        self._session: Any = None
        self._model = ModelProto(
            ir_version=model.ir_version,
            opset_import=[each for each in model.opset_import if each.domain in STANDARD_DOMAINS],
        )
        graph, names = self._model.graph, {name: f"input{i}" for i, name in enumerate(inputs)}
        names[""] = ""
        for node in nodes:
            names |= {name: f"value{len(names)}_{i}" for i, name in enumerate(node.output) if name}
            graph.node.add(
                op_type=node.op_type,
                input=map(names.get, node.input),
                output=map(names.get, node.output),
                attribute=node.attribute,
            )
        graph.output.extend(helper.make_empty_tensor_value_info(names[n]) for n in outputs if n)

    def loads(self, node: NodeInfo) -> bool:
        """Whether the installed ONNX Runtime has a kernel for the node's types and attributes."""
        elements = {i: each.element or node.element for i, each in enumerate(node.inputs) if each}
        return _loads(self._serialized(elements), self._own_threads)

    def run(self, tensors: NodeTensors) -> None:
        arrays = {i: tensors.input(i) for i in self._inputs}
        if self._session is None:
            elements = {i: helper.np_dtype_to_tensor_dtype(a.dtype) for i, a in arrays.items()}
            self._session = _open(self._serialized(elements), self._own_threads)
        results = self._session.run(None, {f"input{i}": array for i, array in arrays.items()})
        for position, result in zip(self._outputs, results, strict=True):
            tensors.output(position, result.shape)[...] = result

    def _serialized(self, elements: Mapping[int, int]) -> bytes:
        model = ModelProto()
        model.CopyFrom(self._model)
        for position, element in elements.items():
            model.graph.input.append(
                helper.make_tensor_value_info(f"input{position}", element, None)
            )
        return bytes(model.SerializeToString())


class WithFallback:
    """Runs a node on jitgen, or on ONNX Runtime when jitgen refuses the tensors of some run."""

    def __init__(
        self, name: str, operator: Callable[[NodeTensors], None], stock: StockNodes
    ) -> None:
        self._name, self._operator, self._stock = name, operator, stock
        self._warned = self._denied = False

    def __call__(self, tensors: NodeTensors) -> None:
        if self._denied:
            self._stock.run(tensors)
            return
        try:
            self._operator(tensors)
        except (ValueError, PermissionError) as refusal:
            try:
                self._stock.run(tensors)
            except Exception:  # then the input is at fault, and jitgen's message names it
                raise refusal from None
            self._denied = isinstance(refusal, PermissionError)  # executable memory, for good
            if not self._warned:
                self._warned = True
                message = f"node {self._name!r} ran on ONNX Runtime, as jitgen refused: {refusal}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)


@lru_cache(maxsize=256)
def _loads(model: bytes, own_threads: bool) -> bool:
    try:
        _open(model, own_threads)
    except Exception:  # ONNX Runtime's errors have no narrower base class
        return False
    return True


def _open(model: bytes, own_threads: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not own_threads:  # a process that has a global pool must use it
        options.use_per_session_threads = False
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)
