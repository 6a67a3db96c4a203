"""Small ONNX models, and running them on jitgen and on ONNX Runtime alone."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import jitgen
from jitgen.interop.onnx import InferenceSession

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def normal(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def declared(name, array):
    """With its type and rank, and no size."""
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, [None] * array.ndim)


def graph_of(nodes, feeds, constants, outputs):
    return helper.make_graph(
        nodes,
        "graph",
        [declared(name, array) for name, array in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )


def model_of(nodes, feeds, constants, outputs=None, opset=21):
    outputs = outputs or [name for name in nodes[-1].output if name]
    graph = graph_of(nodes, feeds, constants, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def recurrent(kind, given="B h c", shape=(5, 3, 6, 7), outputs="Y Y_h Y_c", **attributes):
    """A node named "node" with the `given` optional inputs, its feeds, and its random weights."""
    rng, (steps, rows, width, units) = np.random.default_rng(0), shape
    sweeps, gates = 1 + (attributes.get("direction") == "bidirectional"), GATES[kind] * units
    arrays = {
        "X": normal(rng, steps, rows, width),
        "W": normal(rng, sweeps, gates, width, scale=width**-0.5),
        "R": normal(rng, sweeps, gates, units, scale=units**-0.5),
        "B": normal(rng, sweeps, 2 * gates, scale=0.5),
        "lengths": np.resize(np.int32([2, steps, 0, 1]), rows),
        "h": normal(rng, sweeps, rows, units),
    }
    if kind == "LSTM":
        arrays |= {"c": normal(rng, sweeps, rows, units), "P": normal(rng, sweeps, 3 * units)}
    inputs = [name if name in f"X W R {given}".split() else "" for name in arrays]
    results = [name if name in outputs.split() else "" for name in ("Y", "Y_h", "Y_c")]
    results = results[: 2 + (kind == "LSTM")]
    node = helper.make_node(kind, inputs, results, "node", hidden_size=units, **attributes)
    feeds = {name: arrays[name] for name in inputs if name.strip("WRBP")}
    return node, feeds, {name: arrays[name] for name in inputs if name and name not in feeds}


def options(threads=1):
    chosen = onnxruntime.SessionOptions()
    chosen.intra_op_num_threads, chosen.log_severity_level = threads, 4
    return chosen


def on_onnxruntime(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString(), options()).run(None, feeds)


def session_of(model, take="all", threads=1):
    return InferenceSession(model.SerializeToString(), options(threads), take=take)


def traced_run(session, feeds):
    """The outputs, having checked that generated code had a part in them."""
    with jitgen.trace() as kernels:
        outputs = session.run(None, feeds)
    assert kernels
    return outputs


def assert_same(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, strict=True)


def assert_taken_and_right(model, feeds, taken=("node",), tolerance=1e-5):
    session = session_of(model)
    assert session.jitgen_nodes == list(taken), session.declined_nodes
    assert_same(traced_run(session, feeds), on_onnxruntime(model, feeds), tolerance)
    return session
