"""Arrays that a function puts together from pieces."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jitgen
from tests.runtime.ops.jit.test_numpy import INTEGERS, X, assert_as_numpy


def test_joining():
    def function(x, n):
        y = x[0]
        return (
            np.concatenate([x[:1], x[1:] - x[:-1], x[:0]]),
            np.concatenate([n, n > 0, n * 0.5], axis=-1),
            np.concatenate([y, [1, 2]], axis=None, dtype="f4"),
            np.stack([y, y * 2, -y], -1),
            np.stack([y, y * y], 1).sum(0) + np.stack([y[0], y[1]]).T.T,
            np.hstack([y[0], 3, y[1, 1]]),
            np.vstack([y, y[0]]),
            np.dstack([y, y]),
            np.column_stack([y[:, 0], y]),
            np.append(y, 1),
            np.array([[y.min(), 0], [y.max(), n[0, 0]]]),
            np.roll(y, 3) + np.roll(y, (-7, 2), (0, 1)) + np.roll(y, 21, 1),
            np.tile(y, (2, 1, 3)),
            np.repeat(y, 2),
            y.repeat(3, 0),
        )

    assert_as_numpy(function, X, INTEGERS)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding(mode):
    def function(x):
        padded = [np.pad(x, width, mode) for width in (1, (0, 3), ((2, 1), (0, 4)))]
        return *padded, np.pad(x, 2, constant_values=((1, 2.7), (-3.7, 4)))

    assert_as_numpy(function, INTEGERS)


def test_assignment():
    def function(x, n):
        y, whole, table = x[0] * 2, np.empty_like(n), np.zeros(21)
        before = y + table
        table[3] = 1
        y[1:] += y[:-1]
        y[y > 1] = 0
        y[y[:, 0] < 0] = x[1, 1]
        y[2][::-3] *= 2
        y[0, 0] -= 1
        whole[:] = 2.7
        whole[::2, 0], whole[1::2, 0] = -1.9, x[0, 0, :3] * 9
        count, level = np.zeros(n.shape, int), np.full(x.shape[1:], 3, dtype="f4")
        count += n > 0
        level[None, ..., 2] = x[:1, :, 0]
        return before, y + table, whole, count, level

    assert_as_numpy(function, X, INTEGERS)


def test_random_assignments(isa):
    rng = np.random.default_rng(list(isa.encode()))

    def index(length):
        start, stop = rng.integers(-length, length, 2).tolist()
        return [start, slice(start, stop), slice(start, None, int(rng.choice([-2, -1, 2, 3])))]

    def function(x, keys):
        y = x + 1
        for n, key in enumerate(keys):
            y[key] = y[key] * 2 if n == 3 else x[key] + n
        return (y,)

    for shape in (70,), (40, 3), (3, 9, 4):
        keys = [tuple(index(n)[rng.integers(3)] for n in shape) for _ in range(6)]
        assert_as_numpy(function, rng.integers(0, 99, shape).astype("f4"), keys)


def test_new_sizes_and_out():
    @jitgen.jit
    def function(x, shift):
        y = np.roll(x, shift, 0)
        y[1:-1, ::2] = x[2:, ::2] + x[:-2, ::2]
        y[1:-1, 1::2] = 0
        return y

    for n in [*range(12), *range(12)] * 2:
        x = np.arange(n * (n + 5.0)).reshape(n, n + 5)
        expected = function.__wrapped__(x, n - 4)
        assert_array_equal(function(x, n - 4), expected)
        assert_array_equal(function(x, n - 4, out=x), expected)


def test_pieces_go_straight_into_a_result():
    function = jitgen.jit(lambda r, a: np.stack([r * np.cos(a), r * np.sin(a)], -1))
    x = np.ones(2**19)
    assert function.explain(x, x).startswith("kernel 1 of 1")
    out = function(x, x)
    tracemalloc.start()
    function(x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * out.nbytes


def test_a_reshape_that_copies_goes_straight_into_a_result():
    function, x = jitgen.jit(lambda x: np.tile(x + 1, 2)), X[0]
    assert function.explain(x).startswith("kernel 1 of 1")
    for out in np.empty((5, 42)), np.empty((42, 5)).T:
        assert_array_equal(function(x, out=out), np.tile(x + 1, 2))


def test_interleaved_results_are_not_planned_at_every_call(monkeypatch):
    function, x = jitgen.jit(lambda a: (np.cross(a, a[::-1]), a[:, ::-1] * 2)), X.reshape(-1, 3)
    for _ in range(3):
        function(x)
    monkeypatch.setattr("jitgen.runtime.ops.jit.planner.Trace", None)
    assert_array_equal(function(x), function.__wrapped__(x))


def test_too_many_pieces_are_refused():
    with pytest.raises(ValueError, match="more than 256 pieces"):
        jitgen.jit(lambda x: np.stack(list(x)))(np.ones((300, 2)))
