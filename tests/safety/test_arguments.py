"""Arrays in any disguise give the same results, and nonsense is refused, beside guard pages."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import jitgen
from tests.safety.calls import OPERATORS, arrays_in, assert_same, pick

THREADS = (1, 2, 3, 16)
FILLER = 0x7F  # between elements; no result has such bytes

pytestmark = pytest.mark.parametrize("operator", OPERATORS, ids=lambda make: make.__name__)


class Subclass(np.ndarray):
    pass


def scattered(array, rng, guard):
    """A copy with gaps, odd strides and axes in any order and direction, and its guarded bytes."""
    strides, extent = [0] * array.ndim, array.itemsize
    for axis in rng.permutation(array.ndim) if rng.random() < 0.5 else range(array.ndim)[::-1]:
        strides[axis] = extent + pick(rng, 0, 0, 0, 1, array.itemsize, 3 * array.itemsize)
        extent += strides[axis] * max(0, array.shape[axis] - 1)
    memory = guard(np.full(extent, FILLER, np.uint8))
    dtype = array.dtype.newbyteorder() if rng.random() < 0.1 else array.dtype
    view = np.ndarray(array.shape, dtype, memory, 0, strides)
    view = view[(*[slice(None, None, pick(rng, 1, 1, -1)) for _ in strides], ...)]
    view[...] = array
    return view, memory


def as_any_class(array, rng):
    with warnings.catch_warnings(action="ignore", category=PendingDeprecationWarning):
        classes = [np.ndarray, np.ndarray, Subclass, np.matrix if array.ndim == 2 else np.memmap]
        return array.view(pick(rng, *classes))


def disguised(value, rng, guard):
    if isinstance(value, tuple):
        return tuple(disguised(part, rng, guard) for part in value)
    if not isinstance(value, np.ndarray):
        return value
    array = as_any_class(
        guard(value) if rng.random() < 0.3 else scattered(value, rng, guard)[0], rng
    )
    array.flags.writeable = False
    return array


def random_calls(operator, guard, count):
    for seed in range(count):
        rng = np.random.default_rng([seed, guard.keywords["side"] == "back"])
        print("seed", seed)
        call = operator(rng)
        jitgen.set_num_threads(1)
        expected = call()
        jitgen.set_num_threads(pick(rng, *THREADS))
        yield rng, call, expected


def test_layout_class_and_threads_change_no_result(operator, guard, native_isa, fuzz):
    for rng, call, expected in random_calls(operator, guard, 100 if fuzz else 8):
        arguments = {name: disguised(value, rng, guard) for name, value in call.arguments.items()}
        assert_same(call(**arguments), expected)
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                assert_same(value, call.arguments[name])
        if call.takes_out:
            first = arrays_in(expected)[0]
            for check in check_scattered_out, check_out_over_an_input, check_out_over_itself:
                check(call._replace(arguments=arguments), first, rng, guard)


def check_scattered_out(call, expected, rng, guard):
    out, memory = scattered(np.zeros_like(expected), rng, guard)
    if not out.dtype.isnative or rng.random() < 0.3:
        out = guard(np.zeros_like(expected))
    before = memory.copy()
    call(out=as_any_class(out, rng))
    assert_same(out, expected)
    out[...] = 0
    assert (memory == before).all(), "the gaps in out were written"


def check_out_over_an_input(call, expected, rng, guard):
    name = pick(rng, *[name for name, v in call.arguments.items() if isinstance(v, np.ndarray)])
    given = np.asarray(call.arguments[name])
    if given.dtype.kind != "f":  # other bytes could read as NaN, which Accumulate keeps
        return
    shift = 8 * pick(rng, 0, 0, 1, 5)
    memory = guard(np.zeros(max(given.nbytes, shift + expected.nbytes), np.uint8))
    source = np.ndarray(given.shape, given.dtype.newbyteorder("="), memory)
    source[...] = given
    out = np.ndarray(expected.shape, expected.dtype, memory, shift)
    call(**{name: source}, out=out)
    assert_same(out, expected)


def check_out_over_itself(call, expected, rng, guard):
    """Which of the results an element keeps is unspecified, but it is one of them."""
    steps = [pick(rng, 0, 1) for _ in expected.shape]
    count = 1 + sum(step * max(0, size - 1) for step, size in zip(steps, expected.shape))
    memory = guard(np.zeros(count, expected.dtype))
    out = as_strided(memory, expected.shape, [step * expected.itemsize for step in steps])
    call(out=out)
    assert np.isin(out, expected).all()


NONSENSE = [
    *[None, "text", b"bytes", object(), Ellipsis, {}, {1}, len, float, 1j, True],
    *[-1, 0, 1, 2, 2**31, 2**63, -(2**63) - 1, 10**400, 0.5, -0.5, np.nan, np.inf, 1e300],
    *[(), [], [[]], [None], (0, 0), (1, -1), [2**63], [[1, 2], [3]], ["a", "b"], (1,) * 70],
    *[np.array(2.5), np.array([1, 2]), np.array([]), np.zeros((1,) * 40), np.float32(2)],
]
WRONG_DTYPES = ["complex64", "object", "U3", "S2", "V4", "timedelta64[s]", "f4,f4"]
OTHER_DTYPES = ["bool", "uint64", "longdouble"]


def spoiled(value, rng, guard):
    """Something else in place of a valid argument. It may happen to be valid too."""
    if isinstance(value, tuple | list) and value and rng.random() < 0.5:
        index = rng.integers(len(value))
        return (*value[:index], spoiled(value[index], rng, guard), *value[index + 1 :])
    if not isinstance(value, np.ndarray) or rng.random() < 0.3:
        return pick(rng, *NONSENSE)
    shape = list(value.shape) or [1]
    shape[rng.integers(len(shape))] += pick(rng, -1, 1)
    return pick(
        rng,
        lambda: guard(np.ones(np.abs(shape), value.dtype)),
        lambda: guard(np.ones(np.abs(shape), value.dtype)),
        lambda: guard(pick(rng, value.T, value[None], value.ravel(), value.ravel()[:0])),
        lambda: guard(value + pick(rng, -100, 100) * np.ones((), np.int8)),
        lambda: np.zeros(value.shape, pick(rng, *WRONG_DTYPES, *OTHER_DTYPES)),
        lambda: np.ma.masked_array(value),
        lambda: np.broadcast_to(value, value.shape),
    )()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_spoiled_argument_is_refused_or_harmless(operator, guard, fuzz):
    refused = 0
    for rng, call, expected in random_calls(operator, guard, 100 if fuzz else 3):
        out = guard(np.full_like(arrays_in(expected)[0], 77))
        arguments = call.arguments | ({"out": out} if call.takes_out else {})
        changes = [(name, spoiled(arguments[name], rng, guard)) for name in [*arguments] * 4]
        if not refused:
            changes += itertools.product(arguments, NONSENSE)
        for name, value in changes:
            out[...] = 77
            try:
                call(**arguments | {name: value})
            except (TypeError, ValueError):
                refused += 1
                assert (out == 77).all(), f"{name}={value!r} left out half-written"
            except Exception as error:
                error.add_note(f"with {name}={value!r}")
                raise
        assert_same(call(), expected)
    assert refused
