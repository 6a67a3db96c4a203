"""Each attribute and input of the nodes, with random weights, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.interop.onnx.models import (
    GATES,
    assert_same,
    assert_taken_and_right,
    model_of,
    normal,
    on_onnxruntime,
    recurrent,
    session_of,
    traced_run,
)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("given", ["", "B h", "c", "B lengths h c P"])
def test_recurrent_inputs(kind, direction, given):
    node, feeds, weights = recurrent(kind, given, direction=direction)
    assert_taken_and_right(model_of([node], feeds, weights), feeds)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"clip": 0.5}),
        ("GRU", {"clip": 0.5}),
        ("LSTM", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
        ("RNN", {"activations": ["Relu"]}),
        ("RNN", {"activations": ["Sigmoid"] * 2, "direction": "bidirectional"}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.2]}),
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Tanh"], "input_forget": 0}),
    ],
)
def test_recurrent_attributes(kind, attributes):
    node, feeds, weights = recurrent(kind, "B h c P", **attributes)
    assert_taken_and_right(model_of([node], feeds, weights), feeds)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("opset", [7, 14, 22])
def test_recurrent_opsets_with_weights_as_inputs(kind, opset):
    node, feeds, weights = recurrent(kind, "B h c P")
    model = model_of([node], feeds | weights, {}, opset=opset)
    session = assert_taken_and_right(model, feeds | weights)
    for factor in (0.5, -1, 0.25):
        changed = feeds | {name: factor * array for name, array in weights.items()}
        assert_same(session.run(None, changed), on_onnxruntime(model, changed))


def test_float16_stays_float16():
    node, feeds, weights = recurrent("LSTM")
    feeds, weights = ({k: a.astype(np.float16) for k, a in d.items()} for d in (feeds, weights))
    assert_taken_and_right(model_of([node], feeds, weights), feeds, tolerance=2e-3)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_layout_puts_the_batch_first(kind, direction):
    node, feeds, weights = recurrent(kind, shape=(3, 2, 6, 3), direction=direction)
    y, *states = on_onnxruntime(model_of([node], feeds, weights), feeds)
    node.attribute.append(helper.make_attribute("layout", 1))
    feeds = {name: array.swapaxes(0, 1) for name, array in feeds.items()}
    session = session_of(model_of([node], feeds, weights))
    assert traced_run(session, feeds)[0].shape == (2, 3, 1 + (direction != "forward"), 3)
    for _ in range(3):
        expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
        assert_same(session.run(None, feeds), expected)


@pytest.mark.parametrize(
    ("kind", "attributes", "reason"),
    [
        ("LSTM", {"input_forget": 2}, "input_forget=2"),
        ("GRU", {"activations": ["Sigmoid", "ThresholdedRelu"]}, "finite activation_alpha"),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.5]}, "finite activation_beta"),
    ],
)
def test_an_attribute_that_jitgen_lacks_keeps_the_node_on_onnxruntime(kind, attributes, reason):
    node, feeds, weights = recurrent(kind, **attributes)
    model = model_of([node], feeds, weights)
    session = session_of(model)
    assert session.jitgen_nodes == []
    assert reason in session.declined_nodes["node"]
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), tolerance=0)


def convolution(x, weight, bias=None, opset=21, **attributes):
    weights = {"W": weight} | ({} if bias is None else {"B": bias})
    node = helper.make_node("ConvTranspose", ["X", *weights], ["Y"], "node", **attributes)
    return model_of([node], {"X": x}, weights, opset=opset)


@pytest.mark.parametrize(
    ("auto_pad", "expected"), [("SAME_UPPER", [1, 2, 5, 4]), ("SAME_LOWER", [2, 5, 4, 6])]
)
@pytest.mark.parametrize("opset", [10, 11, 22])
def test_same_padding_takes_the_right_side(auto_pad, expected, opset):
    x, weight = np.float32([[[1, 2]]]), np.float32([[[1, 2, 3]]])
    session = session_of(convolution(x, weight, opset=opset, strides=[2], auto_pad=auto_pad))
    assert traced_run(session, {"X": x})[0].tolist() == [[expected]]


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ([4], {"strides": [2], "pads": [1, 2], "kernel_shape": [4]}),
        ([3], {"strides": [3], "output_padding": [2], "dilations": [2], "group": 2}),
        ([3], {"strides": [2], "output_padding": [1], "auto_pad": "SAME_UPPER"}),
        ([2], {"strides": [3], "auto_pad": "SAME_LOWER"}),
        ([3], {"strides": [2], "auto_pad": "VALID"}),
        ([3], {"strides": [2], "output_shape": [8]}),
        ([3], {"strides": [2], "output_shape": [8], "auto_pad": "SAME_UPPER"}),
        ([3], {"strides": [2], "output_shape": [12]}),
        ([3, 2], {"strides": [2, 1], "pads": [0, 1, 2, 0], "group": 4}),
        ([3, 3], {"strides": [3, 2], "output_shape": [16, 10]}),
        ([2, 3, 2], {"strides": [2, 1, 2], "pads": [0, 1, 0, 1, 1, 0]}),
    ],
)
def test_convolution_attributes(kernel, attributes):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 4, *[5] * len(kernel)), normal(rng, 4, 3, *kernel)
    bias = normal(rng, 3 * attributes.get("group", 1))
    assert_taken_and_right(convolution(x, weight, bias, **attributes), {"X": x})


def test_output_shape_follows_the_input_size():
    rng = np.random.default_rng(0)
    model = convolution(normal(rng, 1, 4, 5), normal(rng, 4, 3, 3), strides=[2], output_shape=[10])
    session = session_of(model)
    for batch, size in (1, 5), (2, 6), (1, 5), (0, 5):
        feeds = {"X": normal(rng, batch, 4, size)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_float16_convolution():
    rng = np.random.default_rng(0)
    x, weight, bias = (normal(rng, *s).astype(np.float16) for s in ((1, 4, 5), (4, 3, 3), (3,)))
    assert_taken_and_right(convolution(x, weight, bias, strides=[2]), {"X": x}, tolerance=2e-3)


def reduction(op_type, data, axes, opset=21, **attributes):
    as_input = axes is not None and opset >= (13 if op_type == "ReduceSum" else 18)
    constants = {"axes": np.int64(axes)} if as_input else {}
    attributes |= {} if as_input or axes is None else {"axes": axes}
    node = helper.make_node(op_type, ["X", *constants], ["Y"], "node", **attributes)
    return model_of([node], {"X": data}, constants, opset=opset)


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2"])
@pytest.mark.parametrize(
    ("opset", "axes", "attributes"),
    [
        (11, [0, -1], {"keepdims": 0}),
        (13, None, {"keepdims": 0}),
        (18, [1], {}),
        (18, [], {"noop_with_empty_axes": 1}),
    ],
)
def test_reductions(name, opset, axes, attributes):
    data = normal(np.random.default_rng(0), 3, 4, 5)
    assert_taken_and_right(reduction(f"Reduce{name}", data, axes, opset, **attributes), {"X": data})


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("name", ["Sum", "Max"])
def test_reductions_keep_their_type(name, dtype):
    data = np.arange(-7, 8).reshape(3, 5).astype(dtype)
    assert_taken_and_right(reduction(f"Reduce{name}", data, [0]), {"X": data}, tolerance=0)


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [("Max", [2, np.nan], np.nan), ("Mean", [3e38, 3e38], 3e38), ("L2", [3e20, 4e20], 5e20)],
)
def test_reductions_are_right_at_the_edges(name, data, expected):
    session = session_of(reduction(f"Reduce{name}", np.float32(data), None))
    assert_same(traced_run(session, {"X": np.float32(data)}), [np.float32([expected])], 1e-6)


def test_a_type_that_jitgen_lacks_keeps_the_node_on_onnxruntime():
    data = np.int32([1, 2, 4])
    session = session_of(reduction("ReduceMean", data, None))
    assert session.declined_nodes == {"node": "unsupported: element type INT32"}
    assert session.run(None, {"X": data})[0].tolist() == [2]


def taken_by_default(model, shape):
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("X", TensorProto.FLOAT, shape))
    session = session_of(model, "auto")
    assert session.jitgen_nodes or session.declined_nodes == {"node": "not worth the hand-over"}
    return session.jitgen_nodes == ["node"]


@pytest.mark.parametrize(
    ("name", "shape", "axes", "taken"),
    [
        ("Max", ["batch", 1024, 1024], [1], True),
        ("Max", ["batch", 1024, 1024], [-1], False),
        ("Sum", ["batch", 1024, 1024], [1], False),
        ("Sum", [2**18, 3], [0], True),
        ("Mean", [64, 512, 7, 7], [2, 3], False),
        ("L2", [1024, 1024], [1], True),
        ("L2", ["batch", 16, 16], [1], False),
    ],
)
def test_which_reductions_are_taken_by_default(name, shape, axes, taken):
    assert taken_by_default(reduction(f"Reduce{name}", np.float32(0), axes), shape) == taken


@pytest.mark.parametrize(("shape", "taken"), [([1, 64, 8], False), (["n", 64, "time"], True)])
def test_which_convolutions_are_taken_by_default(shape, taken):
    model = convolution(np.float32(0), np.ones((64, 64, 4), np.float32))
    assert taken_by_default(model, shape) == taken


@pytest.mark.parametrize(
    ("given", "steps", "taken"), [("B", 1, True), ("lengths", 1, False), ("lengths", 1000, True)]
)
def test_which_recurrent_nodes_are_taken_by_default(given, steps, taken):
    node, feeds, weights = recurrent("GRU", given, (1, 1, 64, 64), direction="bidirectional")
    assert taken_by_default(model_of([node], feeds, weights), [steps, 1, 64]) == taken


@pytest.mark.parametrize("kind", ["GRU", "ConvTranspose", "ReduceSum"])
def test_bfloat16_between_casts(kind):
    node, feeds, weights = recurrent("GRU", "B", outputs="Y")
    if kind != "GRU":
        weights = {"W": weights["W"].reshape(3, 7, 6)} if kind == "ConvTranspose" else {}
        node = helper.make_node(kind, ["X", *weights], ["Y"], "node")
    expected = on_onnxruntime(model_of([node], feeds, weights), feeds)
    node.input[0], node.output[0] = "narrow", "result"
    nodes = [
        helper.make_node("Cast", ["X"], ["narrow"], to=TensorProto.BFLOAT16),
        node,
        helper.make_node("Cast", ["result"], ["Y"], to=TensorProto.FLOAT),
    ]
    narrow = {name: array.astype(ml_dtypes.bfloat16) for name, array in weights.items()}
    session = session_of(model_of(nodes, feeds, narrow, opset=22))
    assert_same(traced_run(session, feeds), expected, tolerance=0.03)
