"""A session gives ONNX Runtime's answer, runs whatever that runs, and says why it leaves a node."""

import re
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper

from jitgen.interop.onnx import InferenceSession
from jitgen.runtime.ops.ort import custom_op
from tests.interop.onnx.models import (
    assert_same,
    graph_of,
    model_of,
    normal,
    on_onnxruntime,
    options,
    recurrent,
    session_of,
    traced_run,
)
from tests.processes import run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 17, "local": 1]>' + text)


def single(op_type, data, **attributes):
    return model_of(
        [helper.make_node(op_type, ["X"], ["Y"], **attributes)], {"X": data}, {}, opset=11
    )


@pytest.mark.parametrize("take", ["auto", "all"])
@pytest.mark.parametrize("value", [300, 1e-4])
def test_float16_is_not_rounded_between_nodes(value, take):
    model = parsed("""
        normalise (float16[32768, 8] x) => (float16[32768, 8] y) {
            squares = Mul(x, x)
            mean = ReduceMean <axes = [1]> (squares)
            root = Sqrt(mean)
            y = Div(x, root)
        }
    """)
    session, x = session_of(model, take), np.full((32768, 8), value, np.float16)
    assert session.jitgen_nodes == ["mean"]
    assert_same(traced_run(session, {"x": x}), [np.ones_like(x)], tolerance=0)


@pytest.mark.parametrize("take", ["auto", "all"])
@pytest.mark.parametrize("batch", [2, "batch"])
def test_stale_shapes_are_not_believed(batch, take):
    node, feeds, weights = recurrent("LSTM", "", (5, 2, 3, 4), outputs="Y")
    nodes = [
        node,
        helper.make_node("Shape", ["Y"], ["sizes"]),
        helper.make_node("Gather", ["sizes", "axes"], ["kept"]),
        helper.make_node("Concat", ["kept", "rest"], ["shape"], axis=0),
        helper.make_node("Reshape", ["Y", "shape"], ["result"]),
    ]
    model = model_of(nodes, feeds, weights | {"axes": np.int64([0, 2]), "rest": np.int64([-1])})
    expected = on_onnxruntime(model, feeds)

    def with_batch(size):
        return helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, [5, size, 3])

    model.graph.input[0].CopyFrom(with_batch(1))
    model.graph.value_info.extend(onnx.shape_inference.infer_shapes(model).graph.value_info)
    model.graph.input[0].CopyFrom(with_batch(batch))
    found = traced_run(session_of(model, take), feeds)
    assert found[0].shape == (5, 2, 4)
    assert_same(found, expected)


def test_axes_that_a_run_overrides_decide_the_shape():
    model = parsed("""
        total (float[2, 3] x, int64[1] axes) => (int64[2] shape) <int64[1] axes = {0}> {
            sum = ReduceSum(x, axes)
            shape = Shape(sum)
        }
    """)
    session, x = session_of(model), np.ones((2, 3), np.float32)
    assert session.jitgen_nodes == ["sum", "shape"]
    assert session.run(None, {"x": x})[0].tolist() == [1, 3]
    assert session.run(None, {"x": x, "axes": np.int64([1])})[0].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("op_type", "data"),
    [
        ("ReduceSum", np.int32([2**31 - 1, 5])),
        ("ReduceSum", np.int32([-(2**31), -5])),
        ("ReduceSum", np.int64([2**62, 2**62, 2**62])),
        ("ReduceProd", np.int32([-70_000] * 5)),
        ("ReduceProd", np.int64([2**40, 2**40])),
        ("ReduceProd", np.int64([3, -5, 7])),
        ("ReduceMean", np.float32([])),
        ("ReduceMax", np.float32([])),
    ],
)
def test_overflow_and_empty_reductions(op_type, data):
    model = single(op_type, data)
    session = session_of(model)
    assert session.jitgen_nodes == ["Y"]
    np.testing.assert_equal(session.run(None, {"X": data}), on_onnxruntime(model, {"X": data}))


def test_auto_takes_a_layout_that_only_jitgen_has():
    node, feeds, weights = recurrent("GRU", "B", (3, 2, 4, 3), "Y", direction="bidirectional")
    (y,) = on_onnxruntime(model_of([node], feeds, weights), feeds)
    node.attribute.append(helper.make_attribute("layout", 1))
    feeds = {"X": feeds["X"].swapaxes(0, 1)}
    session = session_of(model_of([node], feeds, weights), "auto")
    assert_same(traced_run(session, feeds), [y.transpose(2, 0, 1, 3)])


def test_auto_takes_a_type_that_only_jitgen_has():
    data = np.uint32([1, 2, 4])
    assert traced_run(session_of(single("ReduceProd", data), "auto"), {"X": data})[0] == [8]


def test_auto_takes_an_output_shape_that_only_jitgen_has():
    model = parsed("""
        upsample (float[1, 1, 2] x) => (float[1, 1, 7] y) <float[1, 1, 2] w = {1, 2}> {
            y = ConvTranspose <strides = [2], output_shape = [7]> (x, w)
        }
    """)
    (y,) = traced_run(session_of(model, "auto"), {"x": np.float32([[[1, 3]]])})
    assert y.tolist() == [[[1, 2, 3, 6, 0, 0, 0]]]


def with_inputs(kind, width):
    node, feeds, weights = recurrent(kind, "B", (2, 1, max(width, 1), 2))
    return node, {"X": feeds["X"][..., :width]}, weights | {"W": weights["W"][..., :width]}


@pytest.mark.parametrize("take", ["auto", "all"])
def test_a_size_past_jitgens_limits_is_declined(take):
    node, feeds, weights = with_inputs("RNN", 70_000)
    model = model_of([node], feeds, weights)
    session = session_of(model, take)
    assert session.jitgen_nodes == []
    assert re.match("unsupported: input_size .* got 70000$", session.declined_nodes["node"])
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), tolerance=0)


@pytest.mark.parametrize("take", ["auto", "all"])
def test_a_layer_without_inputs_is_declined(take):
    node, feeds, weights = with_inputs("LSTM", 0)
    session = session_of(model_of([node], feeds, weights), take)
    assert session.jitgen_nodes == []
    assert re.match("unsupported: input_size .* got 0$", session.declined_nodes["node"])
    # ONNX Runtime leaves the empty product unwritten, so its values change from run to run.
    assert [y.shape for y in session.run(None, feeds)] == [(2, 1, 1, 2), (1, 1, 2), (1, 1, 2)]


def test_a_size_that_only_the_run_shows_goes_back_to_onnxruntime():
    node, feeds, weights = with_inputs("RNN", 70_000)
    model = model_of([node], feeds := feeds | weights, {})
    session, expected = session_of(model), on_onnxruntime(model, feeds)
    with pytest.warns(RuntimeWarning, match="'node' ran on ONNX Runtime.*70000"):
        assert_same(session.run(None, feeds), expected, tolerance=0)
    assert_same(session.run(None, feeds), expected, tolerance=0)  # and warns only once


def test_every_related_node_that_is_left_has_its_reason():
    model = parsed("""
        reasons (float[2, 1, 1] x, float[1, 1, 1] w, int64[1] axes) => (float[1, 1, 1] y)
            <float[2] two = {1, 2}, uint8[1, 1, 1] bytes = {1}>
        {
            small = ReduceMax <axes = [0]> (x)
            other = ConvInteger(bytes, bytes)
            folded = ReduceMin(two)
            open = ReduceSum(x, axes)
            changing = RNN <hidden_size = 1> (x, w, w)
            y = local.total(x)
        }
        <domain: "local", opset_import: ["": 17]>
        total (a) => (inner) { inner = ReduceSum(a) }
    """)
    assert session_of(model, "auto").declined_nodes == {
        "small": "not worth the hand-over",
        "other": "unsupported: operator ConvInteger",
        "folded": "its inputs are all constant",
        "open": "its shape or its axes are not known when the model loads",
        "changing": "its weights may change, so they would be packed in every run",
        "inner": "unsupported: inside the local function total",
    }


def test_nodes_of_one_name_are_listed_apart():
    branches = {
        f"{name}_branch": graph_of(
            [helper.make_node(op_type, ["X"], [name], "same")], {}, {}, [name]
        )
        for name, op_type in (("else", "ReduceMax"), ("then", "ReduceLogSum"))
    }
    feeds = {"flag": np.array(True), "X": normal(np.random.default_rng(0), 3)}
    session = session_of(model_of([helper.make_node("If", ["flag"], ["Y"], **branches)], feeds, {}))
    assert session.jitgen_nodes == ["same", "same (2)"]


def test_nodes_are_chosen_again_for_other_providers(monkeypatch):
    node, feeds, weights = recurrent("GRU")
    session = session_of(model_of([node], feeds, weights), "auto")
    monkeypatch.setattr("jitgen.interop.onnx.session._CPU_PROVIDERS", set())  # as if a device's
    session.set_providers(["CPUExecutionProvider"])
    assert session.jitgen_nodes == []
    assert session.declined_nodes == {"node": "another provider may run it"}


@pytest.mark.parametrize(
    ("owner", "name", "value", "reason"),
    [
        (sys, "platform", "darwin", "needs Linux"),
        (custom_op, "op_type", lambda _: "Missing", "does not load with jitgen's nodes"),
    ],
)
def test_an_obstacle_warns_and_leaves_everything(owner, name, value, reason, monkeypatch):
    node, feeds, weights = recurrent("LSTM")
    model = model_of([node], feeds, weights)
    session_of(model)  # registers the real operators
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match=reason) as warned:
        patch.setattr(owner, name, value)
        session = InferenceSession(model.SerializeToString(), options())
    assert warned[0].filename == __file__
    assert session.jitgen_nodes == []
    assert reason in session.declined_nodes["node"]
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), tolerance=0)


def test_no_page_is_writable_and_executable_and_no_memfd_create_is_needed():
    source = """
        import os
        vars(os).pop("memfd_create", None)
        from tests.interop.onnx.models import *

        node, feeds, weights = recurrent("GRU")
        session = assert_taken_and_right(model_of([node], feeds, weights), feeds)
        for _ in range(3):
            session.run(None, feeds)
        print([line for line in open("/proc/self/maps") if "wx" in line.split()[1]])
    """
    assert run_python(source) == "[]"


@pytest.mark.parametrize("when", ["import", "run"])
def test_a_process_that_is_denied_executable_memory(when):
    source = f"""
        import ctypes, warnings

        def deny_before(step):
            PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1
            arguments = map(ctypes.c_ulong, (PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0))
            if step == {when!r} and ctypes.CDLL(None).prctl(PR_SET_MDWE, *arguments):
                print("no such policy")
                raise SystemExit

        deny_before("import")
        from tests.interop.onnx.models import *

        node, feeds, weights = recurrent("GRU")
        model = model_of([node], feeds, weights)
        with warnings.catch_warnings(record=True) as warned:
            session = session_of(model)
            deny_before("run")
            for _ in range(3):
                assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), tolerance=0)
        (warning,) = (each for each in warned if each.category is RuntimeWarning)
        print(session.jitgen_nodes, warning.message)
    """
    if (printed := run_python(source)) == "no such policy":
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    assert printed.startswith("[] every node stays" if when == "import" else "['node'] node")
    assert "denied executable memory" in printed
