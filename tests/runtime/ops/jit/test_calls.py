"""Arguments, results, `out=`, and what a function reads from outside itself."""

import dataclasses
import functools
import math
import pickle
import types
from typing import NamedTuple

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitgen

X = np.arange(40.0).reshape(4, 10)
SCALE, TABLE = 2.0, np.ones(10)
CALLS = range(4)  # the first calls are planned in Python, and later ones by generated code


@jitgen.jit
def scaled(x, *, offset=0):
    return x * SCALE + TABLE.T * 2 + offset


def generated():
    return jitgen.cache_info().generated


def test_new_sizes_and_numbers_generate_no_code():
    @jitgen.jit
    def step(x, rate, t):
        return x * (rate / (1 - 0.9**t)) - x.mean(-1, keepdims=True) / x.shape[-1]

    step(np.ones((20, 30)), 0.5, 1)
    before = generated()
    for t in range(1, 40):
        x = np.random.default_rng(t).random((17 + t, 60 - t))
        assert_allclose(step(x, 0.1 * t, t), step.__wrapped__(x, 0.1 * t, t), 1e-12, 1e-14)
    assert generated() == before


def test_a_function_may_use_the_values_of_its_numbers():
    @jitgen.jit
    def function(x, axis, power, width):
        x = x if isinstance(width, float) else x + 1
        return x.sum(axis) / math.sqrt(width) / len(x) if power > 1 else x[: int(width)] ** power

    for _ in CALLS:
        for case in (0, 2, 7.0), (1, 2, 7.0), (1, 2, 3.0), (1, 1, 3.0), (np.int64(1), 0.5, 2):
            assert_allclose(function(X, *case), function.__wrapped__(X, *case), 1e-14)
    before = generated()
    function(X, 1, 2, 11.0)
    assert generated() == before


def test_what_numpy_makes_of_numbers_has_a_value_too():
    @jitgen.jit
    def function(x, h, typed):
        rows = x[: int(np.ceil(h))] if np.abs(h - 2) < 2 else x[np.clip(typed, 0, 3).astype(int)]
        scale = math.log(np.sqrt(h) + typed.item()) + h.is_integer() + np.median([h, 1, typed])
        return rows * np.linspace(0, h, x.shape[1]) / int(np.prod(x.shape)) + scale + math.trunc(h)

    for _ in CALLS:
        for case in (1.5, np.float32(1)), (3.0, np.float32(1)), (7.0, np.float32(2.5)):
            assert_allclose(function(X, *case), function.__wrapped__(X, *case), 1e-6)


def test_a_dataclass_may_be_passed_on():
    @dataclasses.dataclass(frozen=True)
    class Options:
        gain: float
        bias: np.ndarray

    def helper(x, options):
        return x * options.gain + options.bias

    function = jitgen.jit(lambda x, options: helper(x, options) + 1)
    for n in CALLS:
        assert_array_equal(function(X, options := Options(n / 2, X + n)), helper(X, options) + 1)
    assert "every call" not in function.explain(X, options)


def test_globals_are_never_stale(monkeypatch):
    for n in [*CALLS, *CALLS]:
        monkeypatch.setitem(globals(), "SCALE", n / 2 if n < 3 else X)
        monkeypatch.setitem(globals(), "TABLE", np.zeros(10))
        TABLE[n] = 5
        assert_array_equal(scaled(X, offset=n), X * SCALE + TABLE * 2 + n)
        TABLE[:] = 7
        assert_array_equal(scaled(X), X * SCALE + 14)


def test_closures_helpers_containers_and_attributes_are_never_stale():
    settings, weights, bias = types.SimpleNamespace(gain=1.0), [1.0, 2.0], np.zeros(10)
    table, count = {"shift": 0.5}, 1

    def helper(x, bias=bias):
        return sum(w * x for w in weights) * settings.gain + bias.sum()

    def function(x):
        return scaled(functools.partial(helper, x)()) + table.get("shift") * count

    compiled = jitgen.jit(function)
    assert "every call" not in compiled.explain(X)
    for count in range(8):
        settings.gain, table["shift"], bias[count] = count / 4, -count / 2, 1
        weights += [0.25] * (count == 5)
        assert_array_equal(compiled(X), function(X))


def test_methods_and_objects_that_cannot_be_watched():
    class Model:
        def __init__(self):
            self.weight = np.ones(10)

        def __getitem__(self, _):
            return float(self.weight[0])

        @jitgen.jit
        def forward(self, x):
            return x * self.weight

    model, rng = Model(), np.random.default_rng(0)
    whole, noisy = jitgen.jit(lambda x: x * model[0]), jitgen.jit(lambda x: x + rng.random())
    assert "every call" in whole.explain(X)
    for n in CALLS:
        model.weight += 1
        assert_array_equal(model.forward(X), X * (n + 2))
        assert_array_equal(whole(X), X * (n + 2))
    assert len({noisy(X)[0, 0] for _ in CALLS}) == len(CALLS)


def test_what_nested_methods_and_recursive_functions_read_is_never_stale():
    class Model:
        def shifted(self, x):
            return x + self.shift

        @jitgen.jit
        def forward(self, x):
            return self.shifted(x) * 2

    @jitgen.jit
    def power(x, n):
        return power(x, n - 1) * rate if n else x

    def even(x, n):
        return odd(x, n - 1) + rate if n else x

    def odd(x, n):
        return even(x, n - 1)

    model, mutual = Model(), jitgen.jit(even)
    for rate in np.arange(6.0).tolist():
        model.shift = rate
        assert_array_equal(model.forward(X), (X + rate) * 2)
        assert_array_equal(power(X, 3), X * rate**3)
        assert_array_equal(mutual(X, 4), X + 2 * rate)
    assert "every call" not in power.explain(X, 3) + Model.forward.explain(model, X)


def test_calls_of_different_forms_may_take_turns():
    @jitgen.jit
    def function(x, a=1, b=2):
        return x * a - helper(x) * b

    def scaling(by):
        return lambda x: x * by

    helpers, x = [scaling(3.0), scaling(5.0), np.negative], X.astype("f4")
    forms = [{}, {"a": 3}, {"b": 3}, {"b": np.float64(3)}, {"b": 3.0}, {"b": X, "a": np.int8(2)}]
    for _ in CALLS:
        for helper in helpers:  # noqa: B007
            for kwargs in forms:
                expected = function.__wrapped__(x, **kwargs)
                assert_array_equal(function(x, **kwargs), expected, strict=True)


def test_a_repeated_call_does_not_inspect_the_function_again(monkeypatch):
    settings = types.SimpleNamespace(axes=(0, 1), gain=np.float32(2))
    function = jitgen.jit(lambda x, how: getattr(scaled(x), how)(settings.axes) * settings.gain)
    for _ in CALLS:
        function(X, how="sum")
    monkeypatch.setattr("jitgen.runtime.ops.jit.function.Capture", None)
    settings.gain = np.float32(3)
    assert function(X, how="sum") == (X * 2 + 2).sum() * 3


class Pair(NamedTuple):
    low: np.ndarray
    high: np.ndarray


def test_results_keep_their_structure():
    @jitgen.jit
    def function(pair, named):
        return {"pair": Pair(pair.low + 1, named["x"].max()), "rest": [pair.high.size, None]}

    for _ in CALLS:
        result = function(Pair(X, X), {"x": X})
        assert_array_equal(result["pair"].low, X + 1)
        assert (result["pair"].high, result["rest"]) == (39, [40, None])


def test_a_result_is_new_and_lies_in_memory_as_the_inputs_do():
    result = jitgen.jit(lambda x: x)(X.T)
    assert result.flags.f_contiguous
    assert not np.shares_memory(result, X)


def test_a_result_has_the_order_that_is_asked_for():
    def function(x):
        y = (x + 1).astype("f4", order="F")
        return np.ascontiguousarray(x.T) / 2, (x * 2).T.copy(), np.copy((x * 3).T), y

    compiled = jitgen.jit(function)
    for _ in CALLS:
        for result, expected in zip(compiled(X), function(X)):
            assert result.strides == expected.strides
            assert_array_equal(result, expected)


def test_a_listing_checks_no_value():
    assert "vpmulld" in jitgen.jit(lambda n: n**n).listing(np.ones(9, "i4"), isa="avx2")


def test_other_kinds_of_array(tmp_path):
    mapped = np.memmap(tmp_path / "x", "f8", "w+", shape=X.shape)
    mapped[:] = X
    unaligned = np.frombuffer(bytes(1) + X.tobytes(), "f8", offset=1).reshape(X.shape)
    for x in mapped, unaligned, X.astype(">f8"):
        assert_array_equal(scaled(x), X * 2 + 2)
    for x, message in (np.ma.array(X), "masked"), (X * 1j, "complex128"), (X.astype("O"), "object"):
        with pytest.raises(TypeError, match=message):
            scaled(x)


@pytest.mark.parametrize(
    "function", [lambda x: x * x, lambda x: x[::-1] + x, lambda x: x - x.mean(0) * x.max()]
)
def test_out_may_be_an_input_or_have_any_strides(function):
    compiled = jitgen.jit(function)
    for _ in CALLS:
        x = X.copy()
        for out in x, np.empty((10, 8), "f4").T[::2], np.empty(X.shape, ">f8"):
            x[:] = X
            assert compiled(x, out=out) is out
            assert_array_equal(out, function(X))


def test_out_for_several_results():
    a, b = X.copy(), X + 1
    assert jitgen.jit(lambda a, b: (b, a + b))(a, b, out=(a, b))[1] is b
    assert_array_equal([a, b], [X + 1, 2 * X + 1])


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.empty(10), ValueError, "shape"),
        (np.empty(X.shape, int), TypeError, "dtype"),
        (np.broadcast_to(0.0, X.shape), ValueError, "read-only"),
        ((X.copy(), X.copy()), ValueError, "1 array"),
        ([1], TypeError, "NumPy array"),
    ],
)
def test_a_bad_out_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        scaled(X, out=out)


def test_bad_functions_are_refused():
    for make, message in [
        (lambda: jitgen.jit(3), "takes a function"),
        (lambda: jitgen.jit(lambda x, out: x), "named out"),
        (lambda: jitgen.jit(lambda x: None)(X), "must return"),
        (lambda: jitgen.jit(lambda x: {1, 2})(X), "got set"),
        (lambda: scaled(), "missing"),
    ]:
        with pytest.raises(TypeError, match=message):
            make()


def test_pickling():
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    assert_array_equal(pickle.loads(cloudpickle.dumps(jitgen.jit(lambda x: x + 1)))(X), X + 1)


def test_explain_shows_the_loops_and_the_graph():
    text = jitgen.jit(lambda x: np.exp(x) / x.sum(1, keepdims=True)).explain(np.ones((9, 50)))
    assert text.splitlines() == [
        "kernel 1 of 1",
        "  r0 = sum over i1 < 50 in lanes:",
        "    term = x[i0, i1]",
        "  for i0 < 9, i1 < 50 in lanes:",
        "    out[i0, i1]: float64 = exp(x[i0, i1]) / r0",
    ]
