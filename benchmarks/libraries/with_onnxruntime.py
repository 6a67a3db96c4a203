"""ONNX Runtime's ways to run each case: a graph of one node, with constant weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from jitgen.benchmarks.cases import (
    PARAMETERS,
    Array,
    Arrays,
    Case,
    Convolution,
    Model,
    Recurrent,
    Reduction,
    aligned_copy,
)
from jitgen.benchmarks.libraries import Job

_PROVIDERS = ["CPUExecutionProvider"]
# ONNX's gates, as positions among PyTorch's.
_GATE_ORDER = {"GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def version() -> str:
    return str(onnxruntime.__version__)


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    match case:
        case Reduction():
            operator = f"Reduce{case.operation.title()}"
            node = helper.make_node(operator, ["x", "axes"], ["y"], keepdims=0)
            yield from _node_jobs(node, data, {"axes": np.array(case.axes, np.int64)}, threads)
        case Recurrent(cell="GRU" | "LSTM", task="inference"):
            yield from _recurrent(case, data, threads)
        case Convolution(
            weight_gradient=False
        ):  # It has no channels-last form, so both layouts time this one.
            node = helper.make_node(
                "ConvTranspose" if case.transposed else "Conv",
                ["x", "weight"],
                ["y"],
                group=case.groups,
                strides=[case.stride] * len(case.size),
                dilations=[case.dilation] * len(case.size),
                pads=[case.padding] * 2 * len(case.size),
            )
            yield from _node_jobs(node, {"x": data["x"]}, {"weight": data["weight"]}, threads)
        case Model():
            session = onnxruntime.InferenceSession(case.path, session_options(threads), _PROVIDERS)
            yield model_job("run", session, data)


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return options


def model_job(variant: str, session: Any, feeds: Arrays) -> Job:
    names = [node.name for node in session.get_outputs()]
    call = partial(session.run, names, feeds)
    return Job(variant, call, lambda outputs: dict(zip(names, outputs, strict=True)))


def _node_jobs(
    node: Any,
    feeds: Arrays,
    constants: Arrays,
    threads: int,
    finish: Callable[[Array], Array] = np.asarray,
) -> Iterator[Job]:
    """Run a node plainly, and with its inputs and outputs bound in advance."""
    element = helper.np_dtype_to_tensor_dtype(feeds["x"].dtype)
    graph = helper.make_graph(
        [node],
        "case",
        [helper.make_tensor_value_info(name, element, a.shape) for name, a in feeds.items()],
        [helper.make_tensor_value_info(name, element, None) for name in node.output],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    session = onnxruntime.InferenceSession(model, session_options(threads), _PROVIDERS)
    names = list(node.output)
    run = partial(session.run, names, feeds)
    yield Job("run", run, lambda outputs: {"y": finish(outputs[0])})

    binding = session.io_binding()
    outputs = [aligned_copy(np.zeros_like(output)) for output in run()]
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for name, array in zip(names, outputs, strict=True):
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    bound = partial(session.run_with_iobinding, binding)
    yield Job("I/O binding", bound, lambda _: {"y": finish(outputs[0])})


def _recurrent(case: Recurrent, data: Arrays, threads: int) -> Iterator[Job]:
    quantised = case.dtype == "int8"
    if case.dtype == "bfloat16" or (quantised and case.cell != "LSTM"):
        return
    dtype = np.float16 if case.dtype == "float16" else np.float32
    w, r, b_w, b_r = (
        np.concatenate(
            [np.split(data[name], case.gates)[g] for g in _GATE_ORDER[case.cell]]
        ).astype(dtype)[None]
        for name in PARAMETERS
    )
    constants = {"w": w, "r": r, "b": np.hstack([b_w, b_r])}
    inputs = ["x", "w", "r", "b", "", *case.states]
    outputs = ["y", *(f"{name}_n" for name in case.states)]
    attributes: dict[str, Any] = {"hidden_size": case.units}
    operator: str = case.cell
    if case.cell == "GRU":
        attributes["linear_before_reset"] = 1
    if quantised:  # The node that ONNX Runtime's `quantize_dynamic` writes.
        operator, attributes["domain"] = "DynamicQuantizeLSTM", "com.microsoft"
        inputs.append("")
        for name in ("w", "r"):
            # Seven bits, as its guide advises, so that sums cannot saturate without VNNI.
            scale = np.abs(constants[name]).max(axis=2) / 63
            constants[name] = np.rint(constants[name].swapaxes(1, 2) / scale).astype(np.int8)
            constants[f"{name}_scale"] = scale
            constants[f"{name}_zero"] = np.zeros(scale.shape, np.int8)
            inputs += [f"{name}_scale", f"{name}_zero"]
    node = helper.make_node(operator, inputs, outputs, **attributes)
    feeds = {name: aligned_copy(data[name], dtype) for name in ("x", *case.states)}
    yield from _node_jobs(node, feeds, constants, threads, lambda y: y[:, 0])
