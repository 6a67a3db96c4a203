"""A user's cell has all that a built-in one has, and its derived gradients match autograd's."""

import copy
import functools
import math
import pickle
import pickletools

import numpy as np
import pytest

import jitgen
from jitgen import Recurrent
from jitgen.kernels.rnn import cells as built_in
from jitgen.kernels.rnn.phases import derivative
from tests.guard import guard_allocations, guarded
from tests.processes import run_python
from tests.runtime.ops.rnn import custom_cells as cells
from tests.runtime.ops.rnn.custom_cells import sigmoid
from tests.runtime.ops.rnn.oracle import Problem, assert_within, named_gradients, named_results
from tests.runtime.ops.rnn.test_cells import check

# name: units, options
PUBLISHED = {
    "light_gru": (9, {}),
    "minimal_gru": (17, {"reverse": True}),
    "slstm": (7, {}),
    "indrnn": (19, {"bidirectional": True}),
}


def problem_for(name, inputs, units, steps, rows, *, ragged=True, **options):
    layer = Recurrent(getattr(cells, name), inputs, units, rng=1, **options)
    problem = Problem(layer, steps, rows, ragged=ragged)
    if name == "slstm":  # its normaliser is positive
        problem.hx[2][...] = 0.5 + np.abs(problem.hx[2])
    return problem


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_cells_on_every_level(isa, name, monkeypatch):
    units, options = PUBLISHED[name]
    guard_allocations(monkeypatch, "back")
    check(problem_for(name, 3, units, 3, 3, **options), lambda array: guarded(array, "back"))


@pytest.mark.parametrize("name", ["gapped", "delay_line", "memoryless"])
def test_unusual_cells(name, guard):
    check(problem_for(name, 10, 5, 4, 5, num_layers=2, bidirectional=True), guard)
    check(problem_for(name, 10, 5, 4, 1, ragged=False, bias=False), guard)


def check_random_cell(seed):
    rng = np.random.default_rng(seed)
    inputs, units, rows = map(int, rng.integers(1, 40, 3))
    layer = Recurrent(cells.random_cell(rng), inputs, units, rng=rng, reverse=seed % 2 == 1)
    print(layer.cell)
    check(Problem(layer, 3, rows // 8 + 1, ragged=seed % 3 == 1, seed=seed))


@pytest.mark.parametrize("seed", range(4))
def test_random_cells(seed):
    check_random_cell(seed)


@pytest.mark.fuzz
@pytest.mark.parametrize("seed", range(4, 24))
def test_random_cells_on_every_level(isa, seed):
    check_random_cell(seed)


@pytest.mark.parametrize("name", ["slstm", "indrnn", "gapped"])
def test_threads_share_rows_and_steps(name, two_threads):
    for steps, rows in (9, 2), (3, 40):
        check(problem_for(name, 300, 200, steps, rows))


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize(("cell", "kind"), [(cells.lstm, jitgen.LSTM), (cells.gru, jitgen.GRU)])
def test_a_built_in_cell_written_by_a_user_is_the_same_code(cell, kind, clip):
    problem = Problem(kind(3, 8, clip=clip), 2, 2)
    codes = []
    for layer in problem.layer, Recurrent(cell, 3, 8, clip=clip):
        with jitgen.trace() as kernels:
            layer.vjp(problem.x)[1](problem.dy)
        codes.append([kernel.code for kernel in kernels])
    assert codes[0] == codes[1]


def test_a_gate_costs_only_the_products_that_it_reads():
    def columns(cell):
        return {p.name: p.columns for p in Recurrent(cell, 3, 10)._spec.cell.products}

    assert columns(cells.indrnn) == {"input": 10}
    assert columns(cells.gapped) == {"input": 30, "hidden": 20}
    layer, x = Recurrent(cells.gapped, 3, 10), np.ones((4, 2, 3))
    expected, parameters = layer(x)[0], layer.state_dict()
    parameters["weight_hh_l0"][10:30] = parameters["weight_ih_l0"][20:40] = np.nan
    layer.load_state_dict(parameters)
    np.testing.assert_array_equal(layer(x)[0], expected)


def test_training_stores_no_more_than_the_derivatives_need():
    graphs = built_in.rnn(), built_in.gru(), built_in.gru(False), built_in.lstm(peephole=True)
    assert [len(derivative(graph).recorded) for graph in graphs] == [1, 4, 3, 6]


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (sigmoid, lambda z: sigmoid(z) * sigmoid(-z)),
        (lambda z: np.exp(z) / (np.exp(z) + 1), lambda z: sigmoid(z) * sigmoid(-z)),
        (lambda z: (1 + np.e**-z) ** -1, lambda z: sigmoid(z) * sigmoid(-z)),
        (lambda z: z / (1 + np.exp(-z)), lambda z: sigmoid(z) * (1 + z * sigmoid(-z))),
        (lambda z: np.log(sigmoid(z)), lambda z: sigmoid(-z)),
        (lambda z: np.log(1 + np.exp(z)), sigmoid),
        (lambda z: np.log1p(np.exp(z)), sigmoid),
    ],
)
def test_gradients_stay_finite_where_a_sigmoid_saturates(function, slope):
    layer = Recurrent(jitgen.cell(1)(lambda wx, uh, h: function(wx[0])), 1, 1, bias=False)
    layer.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[0]]})
    z = np.array([-500.0, -100, -20, -1, 0, 1, 20, 100, 500])[:, None]
    (y, _), pullback = layer.vjp(z)
    np.testing.assert_allclose(y, function(z), 1e-6, 1e-6)
    np.testing.assert_allclose(pullback(np.ones_like(z)).input, slope(z), 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["slstm", "indrnn"])
def test_a_stream_gives_the_whole_sequences_bits(name):
    problem = problem_for(name, 3, 7, 5, 2, ragged=False, num_layers=2)
    y, h_n = problem.layer(problem.x, problem.hx)
    step = problem.layer.stream(2)
    step.state = problem.hx
    outputs = [step(frame) for frame in problem.x[:3]]
    step = pickle.loads(pickle.dumps(step))
    outputs += [step(frame) for frame in problem.x[3:]]
    assert_within(named_results(np.array(outputs), step.state), named_results(y, h_n), 0)
    step.reset()
    np.testing.assert_array_equal(step(problem.x[0]), problem.layer(problem.x[:1])[0][0])


def test_several_states_in_every_form_of_call():
    problem = problem_for("slstm", 3, 7, 5, 2, ragged=False)
    layer, x = problem.layer, problem.x
    y, h_n = layer(x)
    assert [state.shape for state in h_n] == [(1, 2, 7)] * 4
    assert all(state.flags.c_contiguous for state in h_n)
    rest = layer(x[2:], layer(x[:2], (None,) * 4)[1])
    assert_within(named_results(*rest), named_results(y[2:], h_n), 0)
    row = named_results(y[:, 1], tuple(state[:, 1] for state in h_n))
    assert_within(named_results(*layer(x[:, 1])), row, 0)
    kept, again = (layer.vjp(x, problem.hx, recompute=flag)[1] for flag in (False, True))
    assert_within(named_gradients(again(problem.dy)), named_gradients(kept(problem.dy)), 0)
    for wrong in h_n[:2], h_n[0], (h_n[0], np.concatenate(h_n[1:], -1)):
        with pytest.raises(TypeError, match="hx of slstm must be a tuple of 4 states"):
            layer(x, wrong)
    with pytest.raises(ValueError, match=r"hx\[3\] must have shape \(1, 2, 7\)"):
        layer(x, (*h_n[:3], h_n[3][:, :1]))


@pytest.mark.parametrize("name", ["gapped", "indrnn", "delay_line"])
def test_low_precision(name):
    problem = problem_for(name, 5, 7, 3, 3, dtype="bfloat16")
    problem.x = np.abs(problem.x) / 4
    outputs, pullback = problem.layer.vjp(problem.x, problem.hx, **problem.options)
    assert_within(named_results(*outputs), problem.expected(), 0.02)
    gradients = named_gradients(pullback(problem.dy, problem.d_h_n))
    assert_within(gradients, problem.expected(gradients=True), 0.03, relative=True)
    small = problem.layer.quantize(problem.x, problem.hx, quantized_output=True)
    scale, shift = small.state_dict()["hidden_quantization_l0"]
    y = (small(problem.x, problem.hx, **problem.options)[0] - shift) / scale
    np.testing.assert_allclose(y, outputs[0], 0, 0.05)


def test_a_pickle_holds_the_equations_and_loads_without_their_source(tmp_path):
    layer = Recurrent(cells.gapped, 3, 4, 2, bidirectional=True, clip=0.7)
    data = pickle.dumps(layer)
    words = [word for _, word, _ in pickletools.genops(data) if isinstance(word, str)]
    assert not [word for word in words if word.startswith(("jitgen.", "tests"))]
    (tmp_path / "layer").write_bytes(data)
    source = f"""
        import pickle
        layer = pickle.load(open({str(tmp_path / "layer")!r}, "rb"))
        print(layer, layer([[1, 2, 3]] * 2)[0].tolist())
    """
    assert run_python(source) == f"{layer} {layer([[1, 2, 3]] * 2)[0].tolist()}"
    assert (
        repr(layer) == "Recurrent(<cell gapped>, 3, 4, num_layers=2, bidirectional=True, clip=0.7)"
    )
    assert copy.deepcopy(layer).cell is cells.gapped
    with pytest.raises(TypeError, match="holds a cell's equations, not its function"):
        pickle.loads(data).cell(0, 0, 0, 0, 0)


def test_version_1_of_a_stored_cell():
    nodes = [
        ("variable", "f32", [], ("wx[0]",)),
        ("variable", "f32", [], ("h",)),
        ("maximum", "f32", [0, 1], ()),
    ]
    graph = {"nodes": nodes, "roots": [2]}
    stored = {"version": 1, "name": "peak", "gates": 1, "diagonals": 0, "graph": graph}
    cell = object.__new__(jitgen.CellFunction)
    cell.__setstate__(stored)
    layer = Recurrent(cell, 1, 1, bias=False)
    layer.load_state_dict({"weight_ih_l0": [[1]], "weight_hh_l0": [[0]]})
    assert layer([[1], [3], [2]])[0].tolist() == [[1], [3], [3]]
    with pytest.raises(ValueError, match="pickle version 2; upgrade jitgen"):
        cell.__setstate__(stored | {"version": 2})
    nodes[2] = ("newer", "f32", [0, 1], ())
    with pytest.raises(ValueError, match="unknown operation 'newer'; upgrade jitgen"):
        cell.__setstate__(stored)


def test_a_cell_prints_and_its_listing_shows_its_equations():
    assert str(cells.indrnn) == "next h = maximum(multiply_add(diagonal[0], h, wx[0]), 0)"
    with jitgen.trace() as kernels:
        Recurrent(cells.indrnn, 2, 2)(np.ones((1, 2)))
    assert kernels[-1].name == "indrnn_forward_f32"
    assert str(cells.indrnn) in kernels[-1].asm
    assert cells.indrnn([np.ones(2)], None, np.array([1, -4]), [0.5]).tolist() == [1.5, 0]


def test_in_place_changes_reach_every_name_for_an_array():
    @jitgen.cell(gates=2)
    def in_place(wx, uh, h):
        first = wx[0]
        wx += uh
        wx[1] = np.tanh(wx[1])
        first *= h
        return wx[0] + wx[1]

    plain = jitgen.cell(2)(lambda wx, uh, h: (wx[0] + uh[0]) * h + np.tanh(wx[1] + uh[1]))
    assert str(in_place) == str(plain)


def deep(wx, uh, h):
    return functools.reduce(lambda z, _: np.tanh(z), range(500), wx[0])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda wx, uh, h: wx[0] - h.mean(), TypeError, r"attribute mean .*custom_cells.py, line"),
        (lambda wx, uh, h: wx[0] + np.roll(h, 1), TypeError, "roll cannot be traced"),
        (lambda wx, uh, h: wx[0] + h[::-1], TypeError, "indexing cannot be traced"),
        (lambda wx, uh, h: wx[0] @ np.eye(3), TypeError, "matmul cannot be traced"),
        (lambda wx, uh, h: wx[:, 0], TypeError, "a number or a slice picks the gates"),
        (lambda wx, uh, h: wx[0] * np.ones(3), TypeError, r"an array of shape \(3,\)"),
        (lambda wx, uh, h: math.tanh(wx[0]), TypeError, "use NumPy's functions"),
        (lambda wx, uh, h: max(wx[0], 0), TypeError, "use np.where"),
        (lambda wx, uh, h: wx[2], IndexError, "no index 2 among 2 gates"),
        (lambda wx, uh, h: (wx[0], h), ValueError, "has states=1, but returns 2"),
        (lambda wx, uh, h: wx + uh, ValueError, "has states=1, but returns 2"),
        (lambda wx, uh, h: None, TypeError, "must return its new states"),
        (lambda wx, uh, h, c: h, TypeError, r"must take \(wx, uh, 1 state\)"),
        (lambda wx, uh, h: uh[0], ValueError, "ignores its input"),
        (deep, ValueError, "the limit is 2000"),
        (3, TypeError, "decorates a function"),
    ],
)
def test_what_is_not_a_cell_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        jitgen.cell(gates=2)(function)


def test_bad_arguments_are_refused():
    for options in {"gates": 0}, {"gates": 17}, {"gates": 1, "states": 0}:
        with pytest.raises(ValueError, match=[*options][-1]):
            jitgen.cell(**options)
    with pytest.raises(TypeError, match=r"decorated with @jitgen\.cell"):
        Recurrent(deep, 3, 3)
    with pytest.raises(ValueError, match=r"call np\.clip in the cell"):
        Recurrent(jitgen.cell(1)(lambda wx, uh, h: wx[0] + h), 3, 3, clip=1)
    with pytest.raises(AttributeError, match="cell is fixed"):
        Recurrent(cells.gru, 3, 3).cell = cells.lstm
