"""However a signal is cut up, and whichever rows come with it, a stream gives the layer's bits."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgen

LAYERS = {
    "lstm": lambda **options: jitgen.LSTM(7, 19, 2, proj_size=5, rng=0, **options),
    "augru": lambda **options: jitgen.AUGRU(7, 19, rng=0, **options),
    "int8": lambda **options: jitgen.GRU(7, 19, 2, rng=0, **options).quantize(scale=50.0),
}


def signal(rng, steps, rows, layer):
    x = rng.standard_normal((steps, rows, 7), np.float32)
    return x, rng.random((steps, rows), np.float32) if isinstance(layer, jitgen.AUGRU) else None


@pytest.mark.parametrize("isa", ["avx2", "avx512"], indirect=True)
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_any_chunks_give_the_whole_signals_result(name, batch_first, isa):
    layer, rng = LAYERS[name](batch_first=batch_first), np.random.default_rng(0)

    def laid_out(array):
        return array if array is None or not batch_first else array.swapaxes(0, 1)

    x, scores = signal(rng, 20, 3, layer)
    expected, h_n = layer(laid_out(x), attention=laid_out(scores))
    step, found = layer.stream(3), np.full((20, 3, expected.shape[-1]), np.nan, np.float32)
    for part in map(slice, *zip(*pairwise([0, 1, 1, 4, 7, 10, 11, 20]))):
        out, own = laid_out(found[part]), None if scores is None else scores[part]
        assert step(laid_out(x[part]), laid_out(own), out=out) is out
    assert_array_equal(laid_out(found), expected)
    np.testing.assert_equal(step.state, h_n)


def test_a_batch_of_one_needs_no_axis_and_may_write_over_its_input():
    layer, x = jitgen.GRU(7, 7, rng=0), np.random.default_rng(1).random((9, 7), np.float32)
    step, found = layer.stream(), x.copy()
    for part in 0, slice(1, 2), slice(2, 5), 5, slice(6, 9):
        step(found[part], out=found[part])
    assert_array_equal(found, layer(x)[0])


@pytest.mark.parametrize("name", LAYERS)
def test_callers_come_and_go(name):
    layer, rng = LAYERS[name](), np.random.default_rng(2)
    x, scores = signal(rng, 40, 4, layer)
    expected, step, done = layer(x, attention=scores)[0], layer.stream(4), np.zeros(4, int)
    for turn in range(14):
        rows = rng.permutation(4)[: rng.integers(5)]
        rows = np.sort(rows) if turn % 2 else rows
        times = done[rows] + np.arange(1 + turn % 3)[:, None]
        times = times[0] if turn % 3 == 0 else times
        given = np.isin(range(4), rows) if turn % 2 else rows
        y = step(x[times, rows], None if scores is None else scores[times, rows], rows=given)
        assert_array_equal(y, expected[times, rows])
        done[rows] += 1 + turn % 3


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones((5, 3, 7))}, ValueError, r"shape \(2, 7\), or \(steps, 2, 7\)"),
        ({"x": np.ones((5, 7))}, ValueError, "x must have shape"),
        ({"rows": [1]}, ValueError, r"x must have shape \(1, 7\)"),
        ({"rows": [1, 1]}, ValueError, "at most once"),
        ({"rows": [0, 2]}, ValueError, "pick from 2 rows"),
        ({"out": np.ones((4, 2, 3))}, TypeError, "out must have dtype float32"),
        ({"out": np.ones((2, 3), "f4")}, ValueError, "out must have shape"),
        ({"out": np.broadcast_to(np.float32(0), (4, 2, 3))}, ValueError, "read-only"),
        ({"out": []}, TypeError, "out must be a NumPy array"),
    ],
)
def test_a_bad_call_leaves_the_state_alone(arguments, error, message):
    step = jitgen.GRU(7, 3).stream(2)
    with pytest.raises(error, match=message):
        step(**{"x": np.ones((4, 2, 7))} | arguments)
    assert not step.state.any()
