"""Connected nodes run as one region, with ONNX Runtime's answers."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import jitgen
from jitgen.interop.onnx import InferenceSession
from jitgen.runtime.ops.ort import node, stage_launch
from jitgen.runtime.ops.ort.operators import folding
from tests.interop.onnx.models import assert_same, normal, on_onnxruntime, options, session_of
from tests.interop.onnx.random_regions import RandomNetwork
from tests.interop.onnx.test_random_graphs import agree

QUICK, LONG = 8, 400

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # as a hand-back would give


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        array = normal(rng, *shape, scale=np.prod(shape[1:]) ** -0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def signal(*shape):
    return {"x": normal(np.random.default_rng(shape), *shape)}


@pytest.fixture(scope="module")
def block():
    """A vocoder's residual block."""
    text = """
        block (float[1, 32, n] x) => (float[1, 32, n] y) {
            a = Conv <pads = [1, 1]> (x, w)
            b = LeakyRelu(a)
            c = Conv <pads = [1, 1]> (b, w)
            d = Add(c, a)
            e = LeakyRelu(d)
            f = Conv <pads = [1, 1]> (e, w)
            y = Tanh(f)
        }
    """
    return parsed(text, w=(32, 32, 3))


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.fuzz) for n in range(QUICK, LONG))]
)
def test_random_network(seed):
    network, plain = RandomNetwork(seed), options()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    theirs = onnxruntime.InferenceSession(network.model.SerializeToString(), plain)
    ours = session_of(network.model, threads=1 + seed % 2)
    assert ours.jitgen_nodes
    assert set(ours.declined_nodes.values()) <= {"nothing reads its output"}
    runs = [network.feeds() for _ in range(4)] * 2
    with ThreadPoolExecutor(1 + seed % 3) as pool:
        for feeds, found in zip(
            runs, pool.map(lambda feeds: ours.run(None, feeds), runs), strict=True
        ):
            assert agree(found, theirs.run(None, feeds), 1e-4)


def test_element_wise_nodes_fuse_into_the_convolutions(block):
    session, feeds = session_of(block, "auto"), signal(1, 32, 50)
    assert session.jitgen_nodes == list("abcdefy")
    session.run(None, feeds)
    with jitgen.trace() as kernels:
        assert_same(session.run(None, feeds), on_onnxruntime(block, feeds))
    assert len(kernels) == 3


def test_a_region_runs_on_every_level(block, isa):
    feeds = signal(1, 32, 20)
    with jitgen.trace() as kernels:
        assert_same(session_of(block).run(None, feeds), on_onnxruntime(block, feeds))
    assert {str(kernel.isa) for kernel in kernels} == {str(isa)}


@pytest.mark.parametrize("threads", [1, 2])
def test_new_lengths_stay_out_of_python(block, threads, monkeypatch):
    entries = []
    for owner in node.CustomNode, stage_launch.StageLaunch:

        def counted(*arguments, compute=owner.compute):
            entries.append(arguments)
            return compute(*arguments)

        monkeypatch.setattr(owner, "compute", counted)
    session = session_of(block, threads=threads)
    for length in range(1000, 1400, 100):
        session.run(None, signal(1, 32, length))
    assert entries
    entries.clear()
    for length in range(1001, 3000, 131):
        feeds = signal(1, 32, length)
        assert_same(session.run(None, feeds), on_onnxruntime(block, feeds), 1e-4)
    assert not entries


def test_results_depend_neither_on_the_threads_nor_on_earlier_runs(block):
    one, two, feeds = session_of(block), session_of(block, threads=2), signal(1, 32, 2000)
    first = one.run(None, feeds)
    for session in one, two, two, two:
        session.run(None, signal(1, 32, 7))
        assert_same(session.run(None, feeds), first, tolerance=0)


def test_a_node_left_outside_cuts_a_region_that_would_make_a_cycle():
    text = """
        cycle (float[1, 4, n] x, bool flag) => (float[1, 4, n] y) {
            a = Conv(x, w)
            b = Relu(a)
            c = If(flag) <
                then_branch = yes () => (float[1, 4, n] d) { d = Shrink(b) },
                else_branch = no () => (float[1, 4, n] e) { e = Shrink(a) }
            >
            f = Add(c, b)
            y = Conv(f, w)
        }
    """
    model, feeds = parsed(text, w=(4, 4, 1)), signal(1, 4, 9) | {"flag": np.array(True)}
    session = session_of(model)
    assert list(session._regions.values()) == [["a", "b"], ["f", "y"]]
    assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))


def test_weights_that_a_run_computes_are_packed_in_every_run():
    text = """
        computed (float[1, 4, n] x, float[4, 4, 3] w) => (float[1, 4, m] y) {
            a = Tanh(w)
            b = Relu(x)
            y = Conv(b, a)
        }
    """
    model, rng = parsed(text), np.random.default_rng(0)
    session = session_of(model)
    assert sorted(session.jitgen_nodes) == ["a", "b", "y"]
    for _ in range(4):
        feeds = signal(1, 4, 9) | {"w": normal(rng, 4, 4, 3)}
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    reason = session_of(model, "auto").declined_nodes["y"]
    assert reason == "its weights may change, so they would be packed in every run"


def test_a_run_that_a_region_refuses_goes_to_onnxruntime():
    model = parsed("total (float[n, 3] x) => (float[1, 1] y) { a = Abs(x) y = ReduceSum(a) }")
    session = session_of(model)
    for rows in 2, 3, 4:
        session.run(None, signal(rows, 3))
    with pytest.warns(RuntimeWarning, match="'a to y' ran on ONNX Runtime.*no empty axis"):
        assert session.run(None, signal(0, 3))[0].tolist() == [[0]]
    assert_same(session.run(None, signal(5, 3)), on_onnxruntime(model, signal(5, 3)))


def test_a_faulty_input_names_the_node():
    model = parsed(
        "short (float[1, 4, n] x) => (float[1, 4, m] y) { a = Abs(x) y = Conv(a, w) }", w=(4, 4, 5)
    )
    with pytest.raises(Exception, match=r"Conv node 'y'.* at least 1"):
        session_of(model).run(None, signal(1, 4, 3))


def test_an_empty_batch():
    model = parsed(
        "none (float[b, 4, 9] x) => (float[b, 4, 7] y) { a = Conv(x, w) y = Relu(a) }", w=(4, 4, 3)
    )
    assert session_of(model).run(None, signal(0, 4, 9))[0].shape == (0, 4, 7)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Conv(x, w)", "not worth the hand-over"),
        (
            "q = QuantizeLinear(x, one) d = DequantizeLinear(q, one) y = Conv(d, w)",
            "ONNX Runtime may run it on integers",
        ),
    ],
)
def test_what_auto_leaves(body, reason):
    image = "float[1, 64, 56, 56]"
    text = f"left ({image} x) => ({image} y) <float one = {{1}}> {{ {body} }}"
    assert session_of(parsed(text, w=(64, 64, 1, 1)), "auto").declined_nodes == {"y": reason}


def test_precision(block):
    feeds, model = signal(1, 32, 300), block.SerializeToString()
    found = InferenceSession(model, options(), precision="high").run(None, feeds)
    assert_same(found, on_onnxruntime(block, feeds), 2e-3)
    with pytest.raises(ValueError, match="precision must be 'highest' or 'high'; got 'low'"):
        InferenceSession(model, precision="low")


def test_an_index_that_a_kernel_finds_starts_a_new_region():
    text = """
        tail (float[n] x) => (float[m] y) <int64[1] end = {100}> {
            a = Abs(x)
            peak = ArgMax(a)
            y = Slice(a, peak, end)
        }
    """
    model = parsed(text)
    session = session_of(model)
    assert list(session._regions.values()) == [["a", "peak"], ["y"]]
    for length in 9, 30, 31, 1, 50:
        assert_same(session.run(None, signal(length)), on_onnxruntime(model, signal(length)))


@pytest.mark.parametrize("lengths", [(200, 2), (2, 200)])
@pytest.mark.parametrize("can_write", [True, False])
def test_weights_that_have_left_memory_are_there_when_needed(
    lengths, can_write, monkeypatch, tmp_path
):
    text = """
        wide (float[1, 160, n] x) => (float[1, 160, n] y) {
            a = Conv <pads = [1, 1]> (x, w)
            y = Neg(a)
        }
    """
    model = parsed(text, w=(160, 160, 3))
    session = session_of(model)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if can_write else tmp_path / "missing"))
    for length in lengths * 2:
        feeds = signal(1, 160, length)
        feeds["x"][0, 7, 100:101] = np.inf  # whose outputs only the direct method finds
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds), 1e-4)
    assert not list(tmp_path.iterdir())
    if sys.platform == "linux":
        assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == can_write


@pytest.mark.parametrize(
    ("count", "stride", "is_left"),
    [
        ("ReduceSum <keepdims = 0>", 64, True),
        ("ReduceSum <keepdims = 0>", 32, False),
        ("Size", 64, False),
    ],
)
def test_auto_leaves_what_sets_the_durations_of_speech(count, stride, is_left):
    text = f"""
        speech (float[1, 64, n] x) => (float[1, 1, m] y) <float one = {{1}}> {{
            a = Conv <pads = [1, 1]> (x, w)
            b = Relu(a)
            total = {count} (b)
            limit = Cast <to = 1> (total)
            times = Range(one, limit, one)
            frames = Mul(times, by_channel)
            c = Conv <pads = [1, 1]> (frames, w)
            y = ConvTranspose <strides = [{stride}]> (c, up)
        }}
    """
    model = parsed(text, w=(64, 64, 3), by_channel=(1, 64, 1), up=(64, 1, stride))
    assert {"a", "c"} & set(session_of(model, "auto").declined_nodes) == (
        {"a"} if is_left else set()
    )


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("bias", ["", ", b"])
@pytest.mark.parametrize("other", ["n", "a"])
def test_a_batch_norm_folds_into_the_weights_unless_others_read_the_sums(op_type, bias, other):
    text = f"""
        normed (float[1, 6, n] x) => (float[1, 6, m] y) {{
            a = {op_type} <group = 2> (x, w{bias})
            variance = Abs(v)
            n = BatchNormalization <epsilon = 0.1> (a, gain, shift, mean, variance)
            y = Max(n, {other})
        }}
    """
    vectors = dict.fromkeys(["b", "gain", "shift", "mean", "v"], (6,))
    model, feeds = parsed(text, w=(6, 3, 3), **vectors), signal(1, 6, 20)
    session = session_of(model)
    assert session.jitgen_nodes == ["a", "n", "y"]
    with mock.patch.object(folding, "folded", wraps=folding.folded) as folded:
        assert_same(session.run(None, feeds), on_onnxruntime(model, feeds))
    assert folded.call_count == (other == "n")


@pytest.fixture(scope="module")
def detector():
    text = """
        detector (float[b, 8, n] x) => (float[b, 1, n] y, float[1, b, 64] h)
            <int64[1] one = {1}>
        {
            a = Conv <pads = [1, 1]> (x, first)
            frames = Transpose <perm = [2, 0, 1]> (a)
            states, h = LSTM <hidden_size = 64> (frames, w, r)
            s = Squeeze(states, one)
            t = Transpose <perm = [1, 2, 0]> (s)
            y = Conv(t, last)
        }
    """
    return parsed(text, first=(64, 8, 3), w=(1, 256, 64), r=(1, 256, 64), last=(1, 64, 1))


def test_a_recurrent_node_does_not_cut_a_region(detector):
    session = session_of(detector, "auto", threads=2)
    assert list(session._regions.values()) == [["a", "frames", "states", "s", "t", "y"]]
    for rows, length in (1, 5), (1, 6), (1, 40), (3, 1), (1, 1), (3, 9), (1, 7):
        feeds = signal(rows, 8, length)
        assert_same(session.run(None, feeds), on_onnxruntime(detector, feeds))
    with jitgen.trace() as kernels:
        session.run(None, feeds)
    assert len(kernels) == 4  # with the copy of the last state


@pytest.mark.usefixtures("where_int16_pays")
@pytest.mark.parametrize("alone", [False, True])
def test_precision_reaches_a_recurrent_node(alone):
    text = f"""
        wide (float[n, 1, 256] x) => (float[n, 1, 1, 256] y) {{
            a = GRU <hidden_size = 256> (x, w, r)
            y = {"Shrink <lambd = 0.0>" if alone else "Neg"} (a)
        }}
    """
    model, feeds = parsed(text, w=(1, 768, 256), r=(1, 768, 256)), signal(6, 1, 256)
    session = InferenceSession(model.SerializeToString(), options(), take="all", precision="high")
    (found,), (expected,) = session.run(None, feeds), on_onnxruntime(model, feeds)
    assert 1e-5 < np.abs(found - expected).max() / np.abs(expected).max() < 3e-3


def test_the_last_of_equal_maxima_on_new_lengths():
    text = """
        last (float[2, n] x) => (int64[2] y) {
            a = Round(x)
            y = ArgMax <axis = 1, keepdims = 0, select_last_index = 1> (a)
        }
    """
    session = session_of(model := parsed(text))
    assert session.jitgen_nodes == ["a", "y"]
    for length in 9, 30, 31, 1, 50, 17:
        assert_same(session.run(None, signal(2, length)), on_onnxruntime(model, signal(2, length)))


@pytest.mark.parametrize(
    ("rows", "precision", "is_taken"),
    [(64, "high", True), (64, "highest", False), (1, "high", False)],
)
def test_auto_takes_a_wide_product_only_for_int16(rows, precision, is_taken):
    matrix = f"float[{rows}, 512]"
    model = parsed(f"wide ({matrix} x) => ({matrix} y) {{ y = MatMul(x, w) }}", w=(512, 512))
    with jitgen.use_isa("sse41"):  # which every CPU has, and where int16 pays
        session = InferenceSession(model.SerializeToString(), options(), precision=precision)
    assert session.jitgen_nodes == ["y"] * is_taken
