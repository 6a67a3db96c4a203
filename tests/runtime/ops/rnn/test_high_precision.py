"""`precision="high"` against float64, on every ISA level."""

import copy
import pickle

import numpy as np
import pytest

import jitgen
from jitgen import GRU, LSTM, RNN
from jitgen.runtime.ops.rnn.spec import MAX_WIDTH
from tests.guard import guard_allocations, guarded
from tests.runtime.ops.rnn.oracle import Problem, assert_within, named_gradients, named_results
from tests.runtime.ops.rnn.test_cells import random_problem

HIGH = {"precision": "high", "rng": 1}
LINEAR = {"nonlinearity": "relu", "negative_slope": 1.0, "bias": False}
PRODUCT_BOUND, LAYER_BOUND = 1e-3, 3e-3
DEPTH, COLUMNS = 1501, 179  # three blocks, with tails; large enough for int16 on AVX-512


def linear_layer(weights):
    """Its first step is `x @ weights.T`."""
    columns, depth = weights.shape
    layer = RNN(depth, columns, **LINEAR, **HIGH)
    layer.load_state_dict({"weight_ih_l0": weights, "weight_hh_l0": np.zeros((columns, columns))})
    return layer


def hard_rows(depth, count, rng):
    """Random rows, of which the first are those that come nearest to an overflow."""
    rows = rng.standard_normal((count, depth)).astype(np.float32)
    rows[0], rows[1], rows[2], rows[3, 1:], rows[4, depth // 2] = 1, -1, rows[2] > 0, 0, 1e6
    return rows


def assert_product(found, x, weights):
    """Each row is held to its own largest output."""
    expected = x.astype(np.float64) @ weights.T.astype(np.float64)
    errors = np.abs(found - expected).max(axis=1)
    assert (errors <= PRODUCT_BOUND * np.abs(expected).max(axis=1)).all(), errors
    return errors


def test_products_of_any_data(isa, monkeypatch):
    guard_allocations(monkeypatch, "back")
    rng = np.random.default_rng(0)
    weights, x = hard_rows(DEPTH, COLUMNS, rng), hard_rows(DEPTH, 18, rng)
    weights[4] /= 1e6
    x[5:14] *= np.float32([0, 1, 1e-7, 1e-16, 1e-22, 1e-30, 1e14, 1e20, 1e34])[:, None]
    x[14, -1], x[15, 7], x[16, 700], x[17, 3:5] = np.nan, np.inf, -np.inf, (np.inf, -np.inf)
    y = linear_layer(weights)(guarded(x[None], "back"))[0][0]
    errors = assert_product(y[:14], x[:14], weights)
    assert (errors[6] > 1e-3) == (isa != "avx")  # float32 is closer, and on AVX it is faster too
    assert np.isnan(y[14]).all()
    assert np.isnan(y[17, weights[:, 3] * weights[:, 4] >= 0]).all()
    assert not np.isfinite(y[17]).any()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y[15:17], [np.inf * weights[:, 7], -np.inf * weights[:, 700]])


def test_each_column_of_weights_has_its_own_scale():
    rng = np.random.default_rng(1)
    weights, x = (rng.standard_normal((rows, DEPTH), np.float32) for rows in (COLUMNS, 40))
    weights[:6] *= np.float32([0, 1e-30, 1e-12, 1e-4, 1e12, 1e30])[:, None]
    weights[-1, 5], weights[-2, -1] = np.nan, np.inf
    y = linear_layer(weights)(x[None])[0][0]
    assert_product(y.T[:-2], weights[:-2], x)
    assert not np.isfinite(y[:, -2:]).any()


def check_the_greatest_depth():
    rng = np.random.default_rng(2)
    weights, x = hard_rows(MAX_WIDTH, 40, rng), hard_rows(MAX_WIDTH, 7, rng)
    weights[4] /= 1e6
    assert_product(linear_layer(weights)(x[None])[0][0], x, weights)


def test_the_greatest_depth():
    check_the_greatest_depth()


@pytest.mark.fuzz
def test_the_greatest_depth_on_every_level(isa):
    check_the_greatest_depth()


def check(problem, place=lambda array: array):
    layer, x = problem.layer, place(problem.x)
    outputs, pullback = layer.vjp(x, problem.hx, **problem.options)
    assert_within(named_results(*outputs), problem.expected(), LAYER_BOUND, relative=True)
    gradients = named_gradients(pullback(place(problem.dy), problem.d_h_n))
    assert_within(gradients, problem.expected(gradients=True), LAYER_BOUND, relative=True)
    return named_results(*outputs), gradients


def test_outputs_and_gradients(isa, monkeypatch):
    guard_allocations(monkeypatch, "back")
    # Without VNNI, AVX-512 scales only large products, which are slow to emulate.
    layer = RNN(DEPTH, COLUMNS, **HIGH) if isa == "avx512" else GRU(75, 53, **HIGH)
    check(Problem(layer, 3, 4, ragged=True), lambda array: guarded(array, "back"))


def test_blocks_of_both_passes():
    check(Problem(GRU(521, 171, linear_before_reset=False, **HIGH), 3, 4, ragged=True))


@pytest.mark.parametrize("seed", range(2))
def test_random_cells_with_threads(seed, two_threads):
    check(random_problem(seed, (64, 130, 200, 257), precision="high"))


@pytest.mark.fuzz
@pytest.mark.parametrize("seed", range(8))
def test_random_cells(isa, seed, guard):
    check(random_problem(seed, range(30, 140), precision="high"), guard)


@pytest.mark.usefixtures("where_int16_pays")
def test_a_cell_of_ones_own():
    @jitgen.cell(gates=2)
    def minimal_gru(wx, uh, h):
        f = 1 / (1 + np.exp(-(wx[0] + uh[0])))
        return (1 - f) * h + f * np.tanh(wx[1] + f * uh[1])

    problem = Problem(jitgen.Recurrent(minimal_gru, 90, 110, **HIGH), 20, 9)
    results, _ = check(problem)
    assert np.abs(results["y"] - problem.expected()["y"]).max() > 2e-5  # float32 would be closer


@pytest.fixture(scope="module")
def lstm():
    return LSTM(120, 150, proj_size=110, **HIGH)


@pytest.mark.parametrize("size", [0, 1e-7, 1e-25, 1e25])
def test_gradients_of_any_size(lstm, size):
    problem = Problem(lstm, 20, 7)
    problem.dy *= size
    problem.d_h_n = tuple(state * np.float32(size) for state in problem.d_h_n)
    check(problem)


def test_loud_rows_do_not_drown_the_weight_gradients_of_quiet_ones():
    problem = Problem(RNN(120, 150, **LINEAR | {"bias": True}, **HIGH), 1, 9)
    loudness = np.float32(10.0 ** np.arange(-8, 10, 2))[:, None]
    problem.x *= loudness
    problem.dy /= loudness
    problem.d_h_n /= loudness
    problem.x[0, 3] = 0
    check(problem)


def test_nan_and_infinity_reach_what_they_do_in_float32(lstm):
    exact = LSTM(120, 150, proj_size=110, rng=1)
    problem = Problem(lstm, 4, 3)
    problem.x[1, 0, 5], problem.x[2, 1, 7] = np.nan, np.inf
    (y, _), pullback = lstm.vjp(problem.x)
    (expected, _), exact_pullback = exact.vjp(problem.x)
    np.testing.assert_allclose(y, expected, 0, LAYER_BOUND * np.nanmax(expected))
    found, wanted = (named_gradients(each(problem.dy)) for each in (pullback, exact_pullback))
    for name in wanted:
        np.testing.assert_array_equal(np.isfinite(found[name]), np.isfinite(wanted[name]), name)


def test_results_depend_on_neither_batch_nor_threads(lstm, two_threads):
    problem = Problem(lstm, 30, 13)
    results, gradients = check(problem)
    jitgen.set_num_threads(1)
    for found, expected in zip(check(problem), (results, gradients)):
        assert_within(found, expected, 0)
    step = lstm.stream()
    step.state = tuple(state[:, 5:6] for state in problem.hx)
    np.testing.assert_array_equal([step(frame[5]) for frame in problem.x], results["y"][:, 5])


def test_small_layers_keep_float32():
    x = np.random.default_rng(0).standard_normal((5, 3, 8), np.float32)
    np.testing.assert_array_equal(GRU(8, 16, **HIGH)(x)[0], GRU(8, 16, rng=1)(x)[0])


def test_the_option_is_kept_and_checked(lstm):
    x = Problem(lstm, 2, 2).x
    for other in pickle.loads(pickle.dumps(lstm)), copy.deepcopy(lstm):
        assert repr(other) == "LSTM(120, 150, precision='high', proj_size=110)"
        np.testing.assert_array_equal(other(x)[0], lstm(x)[0])
    assert {array.dtype.name for array in lstm.state_dict().values()} == {"float32"}
    assert LSTM(2, 3).precision == "highest"
    with pytest.raises(ValueError, match="precision must be one of 'highest', 'high'; got 'low'"):
        LSTM(2, 3, precision="low")
