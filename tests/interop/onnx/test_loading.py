"""Where a model and its weights come from, and what loading them costs."""

import contextvars
import os
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf

from jitgen.interop.onnx import InferenceSession
from jitgen.interop.onnx.model_file import ModelFile
from tests.interop.onnx.models import (
    assert_same,
    graph_of,
    model_of,
    on_onnxruntime,
    options,
    recurrent,
    traced_run,
)
from tests.processes import run_python

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
LARGE = 3, 2, 128, 128  # weights that get a file of their own

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def saved_lstm(path, factor=1, external=True, shape=(5, 3, 6, 7)):
    """The feeds and the right outputs."""
    node, feeds, weights = recurrent("LSTM", shape=shape)
    model = model_of([node], feeds, {name: factor * array for name, array in weights.items()})
    expected = on_onnxruntime(model, feeds)
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="data", size_threshold=0)
    return feeds, expected


def test_external_data_with_options_that_are_used_again(tmp_path):
    chosen = options()
    for factor, load in enumerate([InferenceSession] * 2 + [onnxruntime.InferenceSession], 1):
        feeds, expected = saved_lstm(path := tmp_path / str(factor) / "model.onnx", factor)
        session = load(path, chosen)
        assert getattr(session, "jitgen_nodes", ["node"]) == ["node"]
        assert_same(session.run(None, feeds), expected)
        session.set_providers(["CPUExecutionProvider"])
        assert_same(session.run(None, feeds), expected)


@pytest.mark.parametrize("load", [InferenceSession, onnxruntime.InferenceSession])
@pytest.mark.parametrize("make_options", [options, lambda: None])
def test_a_sessions_own_options_do_not_lead_to_its_weights(load, make_options, tmp_path):
    first, second = tmp_path / "first" / "model.onnx", tmp_path / "second" / "model.onnx"
    saved_lstm(first)
    feeds, expected = saved_lstm(second, -1)
    session = load(second, InferenceSession(first, make_options()).get_session_options())
    assert getattr(session, "jitgen_nodes", ["node"]) == ["node"]
    assert_same(session.run(None, feeds), expected)


def test_the_options_may_name_the_data_folder(tmp_path):
    feeds, expected = saved_lstm(path := tmp_path / "model.onnx")
    chosen = options()
    chosen.add_session_config_entry(DATA_FOLDER, str(tmp_path))
    assert_same(traced_run(InferenceSession(path.read_bytes(), chosen), feeds), expected)
    assert chosen.get_session_config_entry(DATA_FOLDER) == str(tmp_path)


def test_a_model_and_its_data_may_be_links_into_another_folder(tmp_path):
    feeds, expected = saved_lstm(tmp_path / "blobs" / "model.onnx")
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for name, blob in ("model.onnx", "a1"), ("data", "b2"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert_same(traced_run(InferenceSession(snapshot / "model.onnx"), feeds), expected)


def test_data_outside_the_models_folder_is_refused_as_by_onnxruntime(tmp_path):
    saved_lstm(path := tmp_path / "model" / "model.onnx")
    (path.parent / "data").rename(tmp_path / "elsewhere")
    (path.parent / "data").symlink_to("../elsewhere")
    for load in onnxruntime.InferenceSession, InferenceSession:
        with pytest.raises(Fail, match="escapes model directory"):
            load(path, options())


def test_loading_external_data_logs_nothing(tmp_path, capfd):
    saved_lstm(path := tmp_path / "model.onnx")
    assert InferenceSession(path).jitgen_nodes == ["node"]
    assert "Config" not in capfd.readouterr().err


@pytest.mark.parametrize("writable", [True, False])
def test_a_session_needs_no_file_once_it_is_loaded(writable, tmp_path, monkeypatch):
    feeds, expected = saved_lstm(path := tmp_path / "model.onnx", external=False, shape=LARGE)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if writable else tmp_path / "missing"))
    session = InferenceSession(path, options())
    saved_lstm(path, -1, external=False, shape=LARGE)
    assert os.listdir(tmp_path) == ["model.onnx"]
    assert_same(traced_run(session, feeds), expected)


def test_weights_that_were_paged_out_can_be_packed_for_another_isa(isa):
    node, feeds, weights = recurrent("LSTM", shape=(1, 1, 1024, 16))
    model = model_of([node], feeds, weights)
    session = InferenceSession(model.SerializeToString(), options())
    contextvars.Context().run(session.run, None, feeds)  # outside `use_isa`
    assert_same(traced_run(session, feeds), on_onnxruntime(model, feeds))


def test_the_options_may_replace_a_weight():
    node, feeds, weights = recurrent("LSTM", shape=LARGE)
    model, chosen, other = model_of([node], feeds, weights), options(), -weights["R"]
    chosen.add_initializer("R", value := onnxruntime.OrtValue.ortvalue_from_numpy(other))
    session = InferenceSession(model.SerializeToString(), chosen)
    expected = on_onnxruntime(model_of([node], feeds, weights | {"R": value.numpy()}), feeds)
    assert_same(traced_run(session, feeds), expected)


def test_a_model_is_read_without_its_weights_and_written_with_them():
    values = np.arange(5000, dtype=np.float32)
    listed = helper.make_tensor("listed", TensorProto.FLOAT, values.shape, values.tolist())
    constant = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(-values))
    body = graph_of([constant], {}, {"inner": 2 * values}, ["c"])
    choice = helper.make_node("If", ["flag"], ["Y"], then_branch=body, else_branch=body)
    model = model_of([choice], {"flag": np.array(True)}, {"raw": values, "small": values[:3]})
    model.graph.initializer.append(listed)
    model.functions.append(helper.make_function("local", "f", [], ["c"], [constant], []))
    with ModelFile(model.SerializeToString()) as file:
        assert file.model.ByteSize() < 2000
        assert [tuple(each.dims) for each in file.model.graph.initializer] == [
            (5000,),
            (3,),
            (5000,),
        ]
        file.model.graph.name = model.graph.name = "another name, of another length"
        assert onnx.load_model_from_string(b"".join(file.serialized())) == model


@pytest.mark.parametrize("kept", [1, 3, 1000, -100])
def test_a_truncated_model_gets_onnxruntimes_error(kept):
    node, feeds, weights = recurrent("LSTM", shape=LARGE)
    with pytest.raises(InvalidProtobuf):
        InferenceSession(model_of([node], feeds, weights).SerializeToString()[:kept], options())


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "taken"),
    [
        ("LSTM", [(1, 2048, 512)] * 2, {"hidden_size": 512}, 12),
        ("LSTM", [(1, 2048, 512)] * 2, {"hidden_size": 512, "input_forget": 2}, 0),
        ("ConvTranspose", [(512, 512, 8)], {"strides": [8]}, 12),
    ],
)
def test_each_weight_is_in_memory_once(op_type, shapes, attributes, taken, tmp_path):
    x = np.ones((1, 512, 512), np.float32)
    for name, layers in ("one", 1), ("many", 12):
        nodes, weights = [], {}
        for layer in range(layers):
            own = {f"W{layer}.{i}": np.zeros(shape, np.float32) for i, shape in enumerate(shapes)}
            nodes.append(helper.make_node(op_type, ["X", *own], [f"Y{layer}"], **attributes))
            weights |= own
        outputs = [node.output[0] for node in nodes]
        onnx.save(model_of(nodes, {"X": x}, weights, outputs), tmp_path / name)
    source = f"""
        from tests.interop.onnx.models import *

        def peak():
            with open("/proc/self/status") as status:
                return 1024 * next(int(line.split()[1]) for line in status if "VmHWM" in line)

        feeds = {{"X": np.ones({(1, 1, 512) if op_type == "LSTM" else (1, 512, 1)}, np.float32)}}
        for name in "one", "many":  # the first generates the kernels
            before = peak()
            session = InferenceSession({str(tmp_path)!r} + "/" + name, options(), take="all")
            session.run(None, feeds)
        print(len(session.jitgen_nodes), peak() - before)
    """
    nodes, growth = map(int, run_python(source).split())
    assert nodes == taken
    assert growth < 1.5 * (tmp_path / "many").stat().st_size
