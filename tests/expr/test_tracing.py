"""A traced function computes what NumPy does."""

import inspect

import numpy as np
import pytest
import scipy.special

from jitgen.dtypes import F64
from jitgen.expr import ops, storing
from jitgen.expr.graph import variable
from jitgen.expr.numpy_functions import AS_LOGICAL, LOGICAL, ON_FLOATS
from jitgen.expr.tracing import trace
from tests.expr.running import evaluate

X, Y = variable("x"), variable("y")
VALUES = np.float32([-np.inf, -7.5, -2, -0.75, -0.0, 0, 0.25, 1, 2, 2.5, 30, np.inf, np.nan])


def assert_as_numpy(*functions):
    x, y = (grid.ravel() for grid in np.meshgrid(VALUES, VALUES))
    results = evaluate([trace(function, X, Y) for function in functions], {X: x, Y: y})
    for function, result in zip(functions, results):
        with np.errstate(all="ignore"):
            expected = function(x.astype("f8"), y.astype("f8"))
            expected = np.broadcast_to(expected, x.shape).astype("f4")
        np.testing.assert_allclose(
            result, expected, 1e-6, 1e-37, err_msg=str(trace(function, X, Y))
        )


@pytest.mark.parametrize("name", sorted({*ON_FLOATS, *LOGICAL} - {"clip"}))
def test_ufunc(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    assert_as_numpy(lambda x, y: ufunc(*(x, y)[: ufunc.nin]))


@pytest.mark.parametrize("name", AS_LOGICAL)
def test_ufunc_of_truth_values(name):
    ufunc = getattr(np, name)
    assert_as_numpy(lambda x, y: ufunc(*(x > 0, y > 0)[: ufunc.nin]))


def test_operators_and_functions():
    assert_as_numpy(
        lambda x, y: 2 - x / 4 + np.float32(3) * -y + np.array(0.5),
        lambda x, y: abs(x) ** 0.5 + y**2,
        lambda x, y: x**3 - x**-1,
        lambda x, y: 2**x + 7 % y,
        lambda x, y: (x >= y) * 3 + ((x == 1) ^ (y != 2) | ~(x < 0) & True).astype(np.float32),
        lambda x, y: np.where(x, y > 0, y < 1) + (x > 0),
        lambda x, y: np.where(x < y, 1e300, np.zeros_like(x) + np.full_like(y, 3)),
        lambda x, y: np.clip(x, -1, 2) + np.clip(y, None, 1) + x.clip(min=0),
        lambda x, y: np.clip(x, y, 2) + np.clip(x, 3, 1) + np.clip(1, x, y),
        lambda x, y: np.round(x.copy()),
        lambda x, y: 1,
    )


def test_constants_take_the_arguments_type():
    x = variable("x", F64)
    assert trace(lambda x: np.tanh(x * 1e300) * (x > 0), x).dtype == F64
    assert trace(lambda x: np.tanh(x * 1e300), x) == ops.tanh(x * 1e300)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0, "an array's truth"),
        (lambda x: np.sum(x), "sum"),
        (lambda x: np.add.reduce(x), "add.reduce"),
        (lambda x: np.exp(x, out=x), "out= of exp"),
        (lambda x: np.round(x, 2), "this call of round"),
        (lambda x: np.asarray(x), "a conversion to a NumPy array"),
        (lambda x: x.astype(int), r"astype\(<class 'int'>\)"),
        (lambda x: x.shape, "the attribute shape"),
        (lambda x: x & x, "bitwise_and of floats"),
        (lambda x: x * 1j, "1j"),
        (lambda x: sum(x), "a loop over an array"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(function, message):
    place = f"test_tracing.py, line {inspect.getsourcelines(function)[1]}"
    with pytest.raises(TypeError, match=f"^{message} cannot be traced .*{place}"):
        trace(function, X)


def test_a_graph_survives_as_plain_values():
    roots = [trace(lambda x, y: np.where(x < y, np.clip(x, 0, 1), np.exp(y) * 2), X, Y), X]
    assert storing.from_plain(storing.to_plain(roots)) == roots
