"""The session: graphs of every form, ONNX Runtime's options, threads and errors."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf, NoSuchFile

import jitgen
from jitgen.interop.onnx import InferenceSession
from jitgen.interop.onnx.recurrent import RecurrentOperator
from jitgen.runtime.machine import threads
from jitgen.runtime.ops.ort.tensors import handlers_by_key
from tests.interop.onnx.models import (
    GATES,
    assert_same,
    assert_taken_and_right,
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


@pytest.fixture
def lstm():
    node, feeds, weights = recurrent("LSTM")
    return model_of([node], feeds, weights), feeds


@pytest.fixture
def python_calls(monkeypatch):
    """A list that grows whenever a recurrent node enters Python."""
    calls, original = [], RecurrentOperator.__call__
    monkeypatch.setattr(
        RecurrentOperator, "__call__", lambda *a: (calls.append(1), original(*a))[1]
    )
    return calls


def varied(feeds, seed):
    rng = np.random.default_rng(seed)
    return {name: normal(rng, *array.shape) for name, array in feeds.items()}


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    ("given", "outputs"), [("B h c", "Y Y_h Y_c"), ("", "Y"), ("h", "Y_h"), ("c P", "Y_h Y_c")]
)
def test_repeated_shapes_run_without_python(kind, given, outputs, python_calls):
    node, feeds, weights = recurrent(kind, given, outputs=outputs)
    model = model_of([node], feeds, weights)
    session = session_of(model)
    for seed in range(5):
        feeds = varied(feeds, seed)
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert len(python_calls) == 2


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_new_lengths_run_without_python(direction, python_calls):
    node, feeds, weights = recurrent("LSTM", shape=(40, 3, 4, 7), direction=direction)
    model = model_of([node], feeds, weights)
    session = session_of(model)
    for steps in 2, 2, *range(3, 40):
        some = feeds | {"X": feeds["X"][:steps]}
        assert_same(session.run(None, some), on_onnxruntime(model, some))
    assert len(python_calls) == 2


def test_many_shapes_in_any_order(lstm):
    model, feeds = lstm
    session = session_of(model)
    for seed, (steps, rows) in enumerate([(t, n) for t in range(1, 6) for n in (3, 2, 1)] * 2):
        some = {name: array[:steps, :rows] for name, array in feeds.items()}
        for repeat in range(3):
            some = varied(some, 3 * seed + repeat)
            assert_same(session.run(None, some), on_onnxruntime(model, some))


@pytest.mark.parametrize("name", ["X", "h", "c"])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_wrong_shape_is_an_error_and_leaves_the_session_usable(lstm, name, recorded):
    model, feeds = lstm
    session = session_of(model)
    for _ in range(3 * recorded):
        session.run(None, feeds)
    with pytest.raises(InvalidArgument, match="node.*must have shape"):
        session.run(None, feeds | {name: feeds[name][..., :-1]})
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_use_isa_and_trace_reach_a_repeated_call(lstm, isa):
    model, feeds = lstm
    session = session_of(model)
    with ThreadPoolExecutor(1) as elsewhere:  # outside `use_isa`
        list(elsewhere.map(lambda _: session.run(None, feeds), range(3)))
    with jitgen.trace() as kernels:
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert {kernel.isa for kernel in kernels} == {isa}


@pytest.mark.parametrize("shape", [(20, 1, 256, 256), (8, 64, 64, 64)])
def test_threads_are_the_sessions_and_do_not_change_the_result(shape, monkeypatch):
    node, feeds, weights = recurrent("LSTM", shape=shape)
    model, before = model_of([node], feeds, weights), jitgen.get_num_threads()
    shared, sharing = [], threads.sharing

    def spy(job, count, hosts):
        assert hosts.share
        shared.append(count)
        return sharing(job, count, hosts)

    monkeypatch.setattr(threads, "sharing", spy)
    alone = session_of(model, threads=1).run(None, feeds)
    assert_same(alone, on_onnxruntime(model, feeds))
    assert not shared
    session = session_of(model, threads=2)
    for _ in range(5):
        assert_same(session.run(None, feeds), alone, tolerance=0)
    assert set(shared) == {2}
    assert jitgen.get_num_threads() == before


def test_python_threads_share_a_session():
    node, feeds, weights = recurrent("LSTM", shape=(20, 1, 256, 256))
    model = model_of([node], feeds, weights)
    session, inputs = session_of(model, threads=2), [varied(feeds, seed) for seed in range(4)]
    expected = [on_onnxruntime(model, each) for each in inputs]
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda each: session.run(None, each), inputs * 50)
    for found, wanted in zip(results, expected * 50, strict=True):
        assert_same(found, wanted)


@pytest.mark.parametrize("optimise", [False, True])
def test_weights_from_a_constant_subgraph_are_packed_once(optimise):
    node, feeds, weights = recurrent("GRU")
    turned = numpy_helper.from_array(weights.pop("W").swapaxes(1, 2))
    nodes = [
        helper.make_node("Constant", [], ["turned"], value=turned),
        helper.make_node("Transpose", ["turned"], ["W"], perm=[0, 2, 1]),
        node,
    ]
    model, chosen = model_of(nodes, feeds, weights), options()
    if not optimise:
        chosen.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = InferenceSession(model.SerializeToString(), chosen)
    assert session.jitgen_nodes == ["node"]
    session.run(None, feeds)
    with jitgen.trace() as kernels:
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert len(kernels) == 1


def test_random_weights_are_not_constant():
    node, feeds, weights = recurrent("RNN")
    draw = helper.make_node("RandomNormal", [], ["W"], shape=weights.pop("W").shape)
    session = session_of(model_of([draw, node], feeds, weights))
    assert not np.array_equal(traced_run(session, feeds)[0], traced_run(session, feeds)[0])


def test_an_initializer_can_be_overridden():
    node, feeds, weights = recurrent("GRU")
    model = model_of([node], feeds | {"R": weights["R"]}, weights)
    session = session_of(model)
    assert [each.name for each in session.get_overridable_initializers()] == ["R"]
    for given in feeds, feeds, feeds, feeds | {"R": -weights["R"]}, feeds:
        assert_same(session.run(None, given), on_onnxruntime(model, given))


def test_nodes_inside_if_use_the_outer_scope():
    branches = {}
    for branch, direction in ("then", "forward"), ("else", "reverse"):
        node, feeds, weights = recurrent("LSTM", outputs="Y", direction=direction)
        node.name = node.output[0] = branch
        branches[f"{branch}_branch"] = graph_of([node], {}, {}, [branch])
    choice = helper.make_node("If", ["flag"], ["Y"], **branches)
    model = model_of([choice], feeds | {"flag": np.array(True)}, weights)
    for flag in True, False:
        assert_taken_and_right(model, feeds | {"flag": np.array(flag)}, ["else", "then"])


def test_a_loop_may_carry_the_weights():
    node, feeds, weights = recurrent("RNN", "B", outputs="Y_h")
    flag, count = np.array(True), np.array(4)
    steps = [
        node,
        helper.make_node("Neg", ["W"], ["next"]),
        helper.make_node("Identity", ["go"], ["on"]),
    ]
    body = graph_of(steps, {"i": count, "go": flag, "W": weights["W"]}, {}, ["on", "next", "Y_h"])
    loop = helper.make_node("Loop", ["count", "", "first"], ["last", "all"], body=body)
    constants = {"first": weights.pop("W"), "count": count, **weights}
    assert_taken_and_right(model_of([loop], feeds, constants), feeds, taken=["node", "next", "on"])


def test_sequences_pass_by_and_any_output_can_be_asked_for():
    node, feeds, weights = recurrent("GRU")
    nodes = [
        helper.make_node("SequenceConstruct", ["X"], ["before"]),
        node,
        helper.make_node("SequenceInsert", ["before", "Y_h"], ["after"]),
    ]
    model = model_of(nodes, feeds, weights, ["Y", "after", "Y_h"])
    session, (_, after, h) = session_of(model), on_onnxruntime(model, feeds)
    assert session.jitgen_nodes == ["node"]
    assert_same(session.run(["after"], feeds)[0], after)
    assert_same(session.run(["Y_h"], feeds), [h])


def test_inputs_and_outputs_are_described_as_by_onnxruntime(lstm):
    model, _ = lstm
    ours, theirs = session_of(model), onnxruntime.InferenceSession(model.SerializeToString())
    for getter in "get_inputs", "get_outputs":
        assert [*map(str, getattr(ours, getter)())] == [*map(str, getattr(theirs, getter)())]


def test_a_saved_optimised_model_is_standard(lstm, tmp_path):
    (model, feeds), chosen = lstm, options()
    chosen.optimized_model_filepath = path = str(tmp_path / "optimised.onnx")
    session = InferenceSession(model.SerializeToString(), chosen, ["CPUExecutionProvider"])
    assert [node.op_type for node in onnx.load(path).graph.node] == ["LSTM"]
    assert chosen.optimized_model_filepath == path
    assert session.get_session_options().optimized_model_filepath == path
    assert_same(traced_run(session, feeds), on_onnxruntime(model, feeds))


def test_the_other_ways_to_run(lstm):
    model, feeds = lstm
    session, expected = session_of(model, threads=2), on_onnxruntime(model, feeds)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), expected)
    answers = queue.Queue()
    session.run_async(
        None, feeds, lambda outputs, *_: answers.put([y.copy() for y in outputs]), None
    )
    assert_same(answers.get(timeout=60), expected)


def test_other_threads_of_onnxruntime_may_run_the_nodes():
    first, feeds, weights = recurrent("GRU", outputs="Y")
    second, *_ = recurrent("GRU", outputs="Y_h", direction="reverse")
    second.name = "second"
    model, chosen = model_of([first, second], feeds, weights, ["Y", "Y_h"]), options(2)
    chosen.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    session = InferenceSession(model.SerializeToString(), chosen)
    assert session.jitgen_nodes == ["node", "second"]
    for _ in range(4):
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_an_empty_batch(lstm):
    model, feeds = lstm
    session, empty = session_of(model), {name: array[:, :0] for name, array in feeds.items()}
    assert [y.shape for y in session.run(None, empty)] == [(5, 1, 0, 7), (1, 0, 7), (1, 0, 7)]


def test_ctrl_c_comes_out_as_itself(lstm, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    model, feeds = lstm
    session = session_of(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RecurrentOperator, "__call__", interrupted)
        session.run(None, feeds)
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_a_dropped_session_frees_its_nodes(lstm):
    model, feeds = lstm
    others = set(handlers_by_key)
    session = session_of(model)
    session.set_providers(["CPUExecutionProvider"])
    for _ in range(3):
        session.run(None, feeds)
    assert len(set(handlers_by_key) - others) == 1
    del session
    assert not set(handlers_by_key) - others


@pytest.mark.linux
def test_fork_and_exit_with_a_live_session():
    source = """
        import os
        from tests.interop.onnx.models import *

        node, feeds, weights = recurrent("GRU")
        session = session_of(model_of([node], feeds, weights))
        expected = [session.run(None, feeds) for _ in range(3)][0]
        if not os.fork():
            assert_same(session.run(None, feeds), expected)
            assert_same(session_of(model_of([node], feeds, weights)).run(None, feeds), expected)
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(source) == "0"


def test_bad_arguments(lstm, tmp_path):
    model, feeds = lstm
    with pytest.raises(ValueError, match="take must be 'auto' or 'all'; got 'most'"):
        session_of(model, "most")
    with pytest.raises(TypeError, match="path_or_bytes .* got ModelProto"):
        InferenceSession(model)
    with pytest.raises(TypeError, match="sess_options"):
        InferenceSession(model.SerializeToString(), ["CPUExecutionProvider"])
    with pytest.raises(NoSuchFile):
        InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(InvalidProtobuf):
        InferenceSession(b"not a model")
    with pytest.raises(ValueError, match="missing from input feed"):
        session_of(model).run(None, {"X": feeds["X"]})
