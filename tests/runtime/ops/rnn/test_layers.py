"""Layers as users call them: layouts, odd input, weights, streams, pullbacks and threads."""

import copy
import inspect
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitgen
from jitgen import AUGRU, GRU, LSTM, RNN
from jitgen.kernels.system.launcher_commands import Command, Operation
from jitgen.runtime.machine import tuning
from jitgen.runtime.machine.native import python_function
from jitgen.runtime.machine.steps import Steps
from jitgen.runtime.ops.rnn import core
from jitgen.runtime.ops.rnn.weights import Weights
from tests.guard import guarded
from tests.runtime.ops.rnn.oracle import Problem, assert_within, named_gradients, named_results


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def filled(layer, value):
    layer.load_state_dict({name: np.full_like(p, value) for name, p in layer.state_dict().items()})
    return layer


def assert_same(found, expected):
    assert_within(named_results(*found), named_results(*expected), 0)


def test_outputs_past_a_length_are_zero(isa):
    layer = filled(RNN(1, 1, nonlinearity="relu", bias=False), 1)
    y, h_n = layer(np.ones((3, 2, 1)), lengths=[3, 1])
    assert h_n.ravel().tolist() == [3, 1]
    assert y[..., 0].tolist() == [[1, 1], [2, 0], [3, 0]]


@pytest.mark.parametrize(("convention", "expected"), [("onednn", 0.25), ("dien", 0.75)])
def test_attention_conventions(convention, expected):
    layer = filled(AUGRU(1, 1, convention=convention), 0)
    assert layer([[0]], [[1]], attention=[0.5])[0].item() == expected


def test_attention_gradient_is_the_true_one():
    _, pullback = filled(AUGRU(1, 1), 0).vjp([[0]], [[1]], attention=[0])
    assert pullback([[1]]).attention.item() == -0.5


def test_vanishing_gradients_flush_to_zero():
    """Subnormal arithmetic would be tens of times slower."""
    (y, _), pullback = filled(LSTM(4, 8), -0.1).vjp(np.full((400, 1, 4), -0.1))
    dy = np.zeros_like(y)
    dy[-1] = 1
    magnitudes = np.abs(pullback(dy).input)
    assert magnitudes[0].max() == 0
    assert magnitudes[magnitudes > 0].min() >= np.finfo(np.float32).tiny
    assert np.float32(1e-39) * np.float32(2) > 0, "the caller's MXCSR is back"


@pytest.mark.parametrize("kind", [RNN, GRU, LSTM])
def test_saturating_input_is_finite_and_nan_keeps_to_its_row(kind, isa):
    layer, x = kind(3, 5, rng=0), np.sign(random(2, 3, 3)) * np.float32(1e30)
    y, _ = layer(x)
    assert np.abs(y).max() <= 1
    x[0, 1, 2] = np.nan
    tainted, _ = layer(x)
    assert np.isnan(tainted[:, 1]).all()
    np.testing.assert_array_equal(tainted[:, ::2], y[:, ::2])


def test_nan_in_the_padding_changes_nothing():
    problem = Problem(AUGRU(3, 5, 2, bidirectional=True), 6, 5, ragged=True)

    def run():
        outputs, pullback = problem.layer.vjp(problem.x, problem.hx, **problem.options)
        return named_results(*outputs), named_gradients(pullback(problem.dy, problem.d_h_n))

    clean = run()
    padding = np.arange(6)[:, None] >= problem.options["lengths"]
    problem.x[padding] = problem.dy[padding] = problem.options["attention"][padding] = np.nan
    for found, expected in zip(run(), clean):
        assert_within(found, expected, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=2)[..., ::2],
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    ],
)
def test_any_real_array_is_input(change):
    layer, x, h = GRU(4, 6, 2), np.rint(3 * random(5, 3, 4)), np.rint(random(2, 3, 6))
    assert_same(layer(change(x), change(h)), layer(x, h))


def test_batch_first_and_unbatched():
    layer, first = AUGRU(3, 4, rng=0), AUGRU(3, 4, rng=0, batch_first=True)
    x, attention, dy = random(5, 2, 3), np.abs(random(5, 2)), random(5, 2, 4)
    (y, h_n), pullback = layer.vjp(x, attention=attention)
    swapped, swapped_pullback = first.vjp(x.swapaxes(0, 1), attention=attention.T)
    assert_same(swapped, (y.swapaxes(0, 1), h_n))
    g, swapped_g = pullback(dy), swapped_pullback(dy.swapaxes(0, 1))
    np.testing.assert_array_equal(swapped_g.input, g.input.swapaxes(0, 1))
    np.testing.assert_array_equal(swapped_g.attention, g.attention.T)
    assert_same(first(x[:, 1], attention=attention[:, 1]), (y[:, 1], h_n[:, 1]))


@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (3, 0)])
def test_empty_input(steps, rows):
    hx = random(2, rows, 4), random(2, rows, 4)
    outputs, pullback = LSTM(3, 4, bidirectional=True).vjp(np.ones((steps, rows, 3)), hx)
    assert_same(outputs, (np.zeros((steps, rows, 8)), hx))
    g = pullback(outputs[0], hx)
    assert g.input.shape == (steps, rows, 3)
    np.testing.assert_array_equal(g.hx, hx)
    assert not any(gradient.any() for gradient in g.params.values())


def test_out_may_be_strided_or_the_input():
    layer, x = GRU(6, 3, bidirectional=True), random(40, 2, 6)
    y, _ = layer(x, lengths=[40, 7])
    for out in np.ones_like(y), np.ones((6, 2, 40), np.float32).T, x:
        assert layer(x, lengths=[40, 7], out=out)[0] is out
        np.testing.assert_array_equal(out, y)


@pytest.mark.parametrize(
    ("kind", "options"), [(GRU, {"batch_first": True}), (LSTM, {"proj_size": 3})]
)
def test_stream_equals_the_sequence(kind, options, isa):
    layer, x = kind(5, 7, 2, **options), random(3, 3, 5)
    y, h_n = layer(x)
    frames, outputs = (x.swapaxes(0, 1), y.swapaxes(0, 1)) if layer.batch_first else (x, y)
    step = layer.stream(3)
    found = [step(frames[0]), step(frames[1].astype(np.float64)), step(frames[2])]
    assert_same((np.array(found), step.state), (outputs, h_n))
    step.reset(rows=[1])
    again = step(frames[0])
    np.testing.assert_array_equal(again[1], outputs[0, 1])
    assert (again[0] != outputs[0, 0]).any()


def test_a_stream_follows_its_state_its_layer_and_the_thread_count(two_threads):
    layer, x = GRU(256, 256, 2), random(6, 1, 256)
    y, step = layer(x)[0], layer.stream()
    found = [step(x[0]), step(x[1])]
    for twin in copy.copy(step), copy.deepcopy(step), pickle.loads(pickle.dumps(step)):
        np.testing.assert_array_equal(twin(x[2]), y[2])
    saved = step.state
    step(x[5])
    step.state = saved
    found += [step(x[2].tolist()), step(x[3])]
    jitgen.set_num_threads(1)
    with jitgen.trace() as kernels:
        found += [step(x[4]), step(x[5])]
    assert len(kernels) == 4
    np.testing.assert_array_equal(found, y)
    filled(layer, 0)
    np.testing.assert_array_equal(step.state[-1] / 2, step(x[0]))


def test_stream_takes_lone_frames_attention_and_new_weights():
    layer, x, attention = AUGRU(2, 3), random(4, 2), np.abs(random(4))
    step = layer.stream()
    found = [step(frame, score) for frame, score in zip(x, attention)]
    np.testing.assert_array_equal(found, layer(x, attention=attention)[0])
    step.reset()
    filled(layer, 0)
    assert step(x[0], 0.5).tolist() == [0, 0, 0]


def test_weights_are_copied_and_never_stale(tmp_path):
    layer, other, x = LSTM(3, 4, rng=0), LSTM(3, 4, rng=1), random(2, 1, 3)
    before, pullback = layer.vjp(x)
    gradients, stored = named_gradients(pullback(before[0])), other.state_dict()
    assert_same(layer(x), before)
    layer.load_state_dict(stored)
    stored["weight_ih_l0"][:] = layer.state_dict()["weight_hh_l0"][:] = 0
    assert_same(layer(x), other(x))
    layer.vjp(2 * x)
    assert_within(named_gradients(pullback(before[0])), gradients, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_layers_round_trip(dtype, tmp_path):
    options = {"linear_before_reset": False, "convention": "dien", "clip": 2, "dtype": dtype}
    layer, loaded = AUGRU(3, 4, 2, **options), AUGRU(3, 4, 2, **options)
    np.savez(tmp_path / "layer.npz", **layer.state_dict())
    loaded.load_state_dict(tmp_path / "layer.npz")
    call = {"x": random(3, 2, 3), "attention": random(3, 2)}
    for twin in loaded, pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert repr(twin) == repr(layer)
        assert_same(twin(**call), layer(**call))
    assert b"runtime" not in pickle.dumps(layer), "a pickle names nothing private"


def test_a_bad_state_dict_names_every_fault_and_changes_nothing():
    layer = GRU(3, 4)
    before, stored = layer.state_dict(), GRU(2, 4).state_dict()
    stored["typo"] = stored.pop("bias_hh_l0")
    message = r"bias_hh_l0 is missing; typo is not a .*weight_ih_l0 must have shape \(12, 3\)"
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(stored)
    assert_within(layer.state_dict(), before, 0)


def test_recompute_keeps_copies_of_the_inputs_only():
    problem = Problem(AUGRU(3, 5, 2), 4, 3, ragged=True)
    pullbacks = [
        problem.layer.vjp(problem.x, problem.hx, **problem.options, recompute=recompute)[1]
        for recompute in (False, True)
    ]
    for array in problem.x, problem.hx, *problem.options.values():
        array[...] = 0
    kept, recomputed = (named_gradients(pullback(problem.dy)) for pullback in pullbacks)
    assert_within(recomputed, kept, 0)


@pytest.mark.parametrize(
    ("kind", "options"), [(LSTM, {"proj_size": 3}), (GRU, {"linear_before_reset": False})]
)
def test_few_rows_read_the_weights_unpacked(kind, options, isa, guard):
    problem = Problem(kind(21, 7, **options), 2, 2)
    parameters = {name: guard(p) for name, p in problem.layer.state_dict().items()}
    with jitgen.trace() as kernels:
        found = core.forward(
            Weights(problem.layer._spec, parameters, reused=False), problem.x, problem.hx
        )
    assert_within(named_results(*found), problem.expected(), 2e-5)
    assert len(kernels) == 1


@pytest.mark.parametrize(
    ("layer", "steps", "rows"),
    [
        (LSTM(40, 300, proj_size=200, peephole=True), 7, 1),
        (LSTM(100, 100), 1, 40),
        (GRU(300, 300, linear_before_reset=False), 5, 9),
        (AUGRU(20, 36, bidirectional=True), 9, 300),
    ],
)
def test_results_do_not_depend_on_the_thread_count(layer, steps, rows, two_threads):
    problem, runs = Problem(layer, steps, rows, ragged=True), []
    for count in 1, 2, 5:
        jitgen.set_num_threads(count)
        outputs, pullback = layer.vjp(problem.x, problem.hx, **problem.options)
        runs.append((named_results(*outputs), named_gradients(pullback(problem.dy, problem.d_h_n))))
        assert_within(runs[-1][0], runs[0][0], 0)
        assert_within(runs[-1][1], runs[0][1], 0)
    assert_within(runs[0][0], problem.expected(), 2e-5)
    assert_within(runs[0][1], problem.expected(gradients=True), 1e-4, relative=True)


def test_a_long_call_resumes_where_it_left_off(monkeypatch, two_threads):
    monkeypatch.setattr(tuning, "SLICE_COST", 40_000)
    problem = Problem(LSTM(11, 13, bidirectional=True, peephole=True), 23, 5, ragged=True)
    with jitgen.trace() as kernels:
        outputs, pullback = problem.layer.vjp(problem.x, problem.hx, **problem.options)
        gradients = named_gradients(pullback(guarded(problem.dy, "back"), problem.d_h_n))
    assert sum("backward" in kernel.name for kernel in kernels) > 10
    assert_within(named_results(*outputs), problem.expected(), 2e-5)
    assert_within(gradients, problem.expected(gradients=True), 1e-4, relative=True)


def test_one_layer_serves_many_threads(two_threads):
    layer = GRU(256, 256)
    inputs = [random(1 + seed % 3, 1, 256) + seed for seed in range(200)]
    with ThreadPoolExecutor(16) as pool:
        for found, x in zip(list(pool.map(layer, inputs)), inputs):
            assert_same(found, layer(x))


def test_lengths_and_batches_generate_few_kernels(two_threads):
    layer, x = GRU(9, 12), np.zeros((2000, 200, 9), np.float32)
    layer(x[:1, :1])
    before = jitgen.cache_info().generated
    for steps in range(1, 2001):
        layer(x[:steps, :1])
    assert jitgen.cache_info().generated == before
    for rows in range(1, 201):
        layer(x[:3, :rows])
    assert jitgen.cache_info().generated <= before + 20


def test_sizes_on_either_side_of_the_thread_threshold_share_a_kernel(two_threads):
    layer, x = GRU(64, 160), np.zeros((50, 1, 64), np.float32)
    layer(x[:1])
    before = jitgen.cache_info().generated
    layer(x)
    assert jitgen.cache_info().generated == before


def test_working_memory_does_not_grow_with_the_steps():
    layer, peaks = LSTM(8, 16, bidirectional=True), []
    for steps in 100, 100, 10_000:
        x, out = np.zeros((steps, 4, 8), np.float32), np.empty((steps, 4, 32), np.float32)
        tracemalloc.start()
        layer(x, out=out, lengths=[steps, 1, 2, steps])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 200_000


X = np.zeros((4, 2, 3), np.float32)
READ_ONLY = np.broadcast_to(np.float32(0), (4, 2, 5))


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda: GRU(0, 5), ValueError, "input_size must be from 1 to 65536; got 0"),
        (lambda: GRU(3, 5.0), TypeError, "hidden_size must be an integer"),
        (lambda: GRU(3, 5, proj_size=2), TypeError, "GRU has no argument 'proj_size'"),
        (lambda: GRU(3, 5, merge="mean"), ValueError, "merge must be one of 'concat', 'sum'"),
        (lambda: GRU(3, 5, dtype="float64"), ValueError, "dtype must be one of 'float32'"),
        (lambda: GRU(3, 5, clip=0), ValueError, "clip must be positive"),
        (lambda: GRU(3, 5, reverse=True, bidirectional=True), ValueError, "reverse=True"),
        (lambda: RNN(3, 5, negative_slope=0.1), ValueError, "negative_slope needs"),
        (lambda: setattr(GRU(3, 5), "batch_first", True), AttributeError, "batch_first is fixed"),
        (lambda: GRU(4, 5)(X), ValueError, r"x must have shape \(steps, batch, 4\).*\(4, 2, 3\)"),
        (lambda: GRU(3, 5)(X + 1j), TypeError, "x must hold real numbers; got dtype complex"),
        (lambda: GRU(3, 5)(np.ma.array(X)), TypeError, "x is a masked array"),
        (lambda: GRU(3, 5)(X, X), ValueError, r"hx must have shape \(1, 2, 5\)"),
        (lambda: LSTM(3, 5)(X, np.zeros((2, 1, 2, 5))), TypeError, r"pair \(h, c\)"),
        (lambda: GRU(3, 5)(X, lengths=[5, 1]), ValueError, "lengths must be from 0 to the 4 steps"),
        (lambda: GRU(3, 5)(X, lengths=[1]), ValueError, r"lengths must have shape \(2,\)"),
        (lambda: GRU(3, 5)(X, lengths=[1.5, 1]), TypeError, "lengths must hold integers"),
        (lambda: GRU(3, 5)(X, attention=X[..., 0]), TypeError, "attention is for an AUGRU"),
        (lambda: AUGRU(3, 5)(X), TypeError, r"needs attention, of shape \(4, 2\)"),
        (lambda: GRU(3, 5)(X, out=X), ValueError, r"out must have shape \(4, 2, 5\)"),
        (lambda: GRU(3, 5)(X, out=np.zeros((4, 2, 5))), TypeError, "out must have dtype float32"),
        (lambda: GRU(3, 5)(X, out=READ_ONLY), ValueError, "out is read-only"),
        (lambda: GRU(3, 5, bidirectional=True).stream(), ValueError, "runs forward in time"),
        (lambda: GRU(3, 5).stream()(X), ValueError, r"x must have shape \(1, 3\)"),
        (lambda: GRU(3, 5).stream().reset([1]), ValueError, "rows must pick from 1 rows"),
        (lambda: GRU(3, 5).load_state_dict(__file__), ValueError, "not an .npz file"),
    ],
)
def test_bad_arguments_are_named_before_any_kernel_runs(act, error, message):
    with jitgen.trace() as kernels, pytest.raises(error, match=message):
        act()
    assert not any("forward" in kernel.name for kernel in kernels)


@pytest.mark.parametrize("kind", [RNN, LSTM, GRU, AUGRU])
def test_the_signature_has_every_argument_with_its_default(kind):
    bound, layer = inspect.signature(kind).bind(3, 5), kind(3, 5)
    bound.apply_defaults()
    assert bound.arguments == layer.__getstate__()["arguments"] | {"rng": None}
    assert "lengths" in inspect.signature(layer).parameters


@pytest.mark.parametrize("threads", [1, 2])
def test_a_stack_releases_the_gil_once_a_frame(threads, monkeypatch):
    monkeypatch.setattr("jitgen.runtime.machine.threads._requested", threads)
    layer, frames = GRU(256, 256, 3), random(6, 1, 256)
    step = layer.stream()
    outputs = [step(frame) for frame in frames[:2]]
    monkeypatch.delattr(Steps, "take")  # from here on, Python can run no kernel
    outputs += [step(frame) for frame in frames[2:]]
    commands = [Command(*row) for row in layer._launches.step._tree.root.commands.tolist()]
    called = [command.left_offset for command in commands if command.operation == Operation.CALL]
    assert called.count(python_function("PyEval_SaveThread")) == 1
    monkeypatch.undo()
    np.testing.assert_array_equal(outputs, layer(frames)[0])
