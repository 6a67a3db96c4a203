"""A launch gives what its planner gives, whichever trace serves the call."""

import gc
import math
import operator
import pickle
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitgen
from jitgen.runtime.machine import cache, launch, python_recording, tuning
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.symbols import larger, smaller
from tests.runtime.machine.test_threads import Task, generate

F32 = np.dtype(np.float32)

OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    smaller,
    larger,
    min,
    max,
    lambda a, b: a // (b or 7),
    lambda a, b: a % (b or 8),
    lambda a, b: -(-a // 16) + b // 3,
    lambda a, b: (a >> 2) + (b << 1) + a % 4,
    lambda a, b: abs(a).bit_length() - divmod(b, 5)[1],
    lambda a, b: a if a <= b else 3,
    lambda a, b: 2 * a + 1 if a == b or -3 * a + 1 > 7 else b,
    lambda a, b: (a >= 0) + (b != 1) + (a < math.inf) + int(a % 2 * 0.5),
]


class Counted:
    """A launch that traces every call that no trace fits, and counts them."""

    def __init__(self, plan):
        self.planned = 0

        def counting(*arguments):
            self.planned += 1
            return plan(*arguments)

        self.run = Launch(counting).run


@pytest.fixture(autouse=True)
def trace_at_once(monkeypatch):
    monkeypatch.setattr(launch, "_MISSES_PER_TRACE", 1)


def test_traced_arithmetic_is_pythons(fuzz):
    calls = planned = 0
    for seed in range(2000 if fuzz else 100):
        rng = np.random.default_rng(seed)
        program = [(rng.choice(OPERATIONS), *rng.integers(0, 6 + n, 2)) for n in range(7)]

        def plan(_steps, *values, program=program):
            values = [*values, 1, 6, -4]
            for operation, left, right in program:
                values.append(operation(values[left], values[right]))
            return tuple(values)

        traced = Counted(plan)
        for _ in range(60):
            values = [
                int(n) for n in rng.integers(-1, 2, 3) * rng.integers(0, 2 ** rng.integers(9))
            ]
            values[0] += int(rng.integers(3))
            assert traced.run(*values) == plan(None, *values), (seed, values)
        calls, planned = calls + 60, planned + traced.planned
    assert planned < calls / 2


def test_arithmetic_that_overflows_is_left_to_python():
    traced = Counted(lambda _, a, b: (a * b, 5 * a, a + b > 0))
    for a, b in (3, 4), (2**40, 2**40), (2**62, 2**62), (2**63 - 1, 1), (2**70, 1), (5, 6):
        assert traced.run(a, b) == (a * b, 5 * a, True)


def copy_plan(steps, x):
    if not x.is_dense:
        x = steps.converted(x, x.dtype)
    result, nbytes = steps.empty(x.shape, x.dtype), x.size * x.dtype.itemsize
    steps.copy(between := steps.scratch(nbytes), x.address, nbytes)
    steps.copy(result.address, between, nbytes)
    return result


def test_one_trace_serves_a_family_and_no_other_call():
    traced, values = Counted(copy_plan), np.arange(10**5, dtype=np.float32)
    for length in range(2, 300):
        np.testing.assert_array_equal(traced.run(values[5 : 5 + length]), values[5 : 5 + length])
    traced.run(pickle.loads(pickle.dumps(values[:9])))  # with a dtype object of its own
    assert traced.planned == 1
    for other in (
        values,
        values[::3],
        values.reshape(-1, 4).T,
        values.view(">f4"),
        values.view("i4"),
    ):
        for _ in range(2):
            np.testing.assert_array_equal(traced.run(other), other, strict=True)
    assert traced.planned == 6


def test_a_replay_leaks_and_holds_nothing():
    def plan(steps, x, length):
        steps.before(operator.floordiv, 1, length)
        return steps.empty((length,), x.dtype), x, (length,)

    traced, x = Counted(plan), np.ones(3, np.float32)
    traced.run(x, 1000)
    gc.collect()
    before = sys.getrefcount(x), sys.getrefcount(x.dtype), sys.getallocatedblocks()
    for _ in range(500):
        assert traced.run(x, 1001)[1] is x
        for length, error in (0, ZeroDivisionError), (-1, ValueError), (2**60, MemoryError):
            with pytest.raises(error):
                traced.run(x, length)
    gc.collect()
    assert traced.planned == 1
    assert (sys.getrefcount(x), sys.getrefcount(x.dtype)) == before[:2]
    assert sys.getallocatedblocks() < before[2] + 100
    alive = weakref.ref(x)
    del x
    assert alive() is None


def count_plan(steps, counters, runs, trips):
    function, stack = cache.load(generate, None), steps.table([0])
    for _ in range(runs):
        starts = [counters.address + 8 * n for n in range(counters.shape[0])]
        steps.run(function, [Task(start, trips, stack) for start in starts], trips * 50)
    return counters


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("runs", [2, python_recording.FRAME_WORDS])
def test_each_task_runs_once_even_in_a_plan_too_long_to_record(threads, runs, monkeypatch):
    monkeypatch.setattr("jitgen.runtime.machine.threads._requested", threads)
    traced = Counted(count_plan)
    for trips in 5, 6, 7:
        assert traced.run(np.zeros(3, np.int64), runs, trips).tolist() == [runs * trips] * 3
    assert traced.planned == (1 if runs == 2 else 3)


def test_threads_share_a_launch_while_its_traces_come_and_go(monkeypatch):
    monkeypatch.setattr(launch, "MOST_COMMANDS", 400)
    traced = Counted(count_plan)

    def count(n):
        return traced.run(np.zeros(1 + n % 7, np.int64), 2, 20_000 + n).min()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(300))) == [2 * (20_000 + n) for n in range(300)]


@pytest.mark.linux
def test_signals_are_handled_between_the_slices_of_a_replay(monkeypatch):
    monkeypatch.setattr(tuning, "SLICE_COST", 1)
    traced, counters = Counted(count_plan), np.zeros(1, np.int64)
    traced.run(np.zeros(1, np.int64), 100, 1)

    def interrupt(*_):
        if counters[0]:
            signal.setitimer(signal.ITIMER_PROF, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGPROF, interrupt)
    try:
        signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
        with pytest.raises(KeyboardInterrupt):
            traced.run(counters, 100, 10**7)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert traced.planned == 1
    assert 0 < counters[0] < 100 * 10**7


def test_a_replay_follows_the_isa_level_and_is_seen_by_trace():
    traced = Counted(lambda _: jitgen.active_isa())
    for _ in range(2):
        for name in jitgen.supported_isas():
            with jitgen.use_isa(name):
                assert traced.run() == name
    assert traced.planned == len(jitgen.supported_isas())
    x = np.ones(9, np.float32)
    jitgen.sum(x), jitgen.sum(x)
    with jitgen.trace() as kernels:
        jitgen.sum(x)
    assert len(kernels) == 1


@jitgen.elementwise
def scaled_sum(v, x, y, scale):
    return (x + y) * scale


def random_view(rng, shape, dtype):
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    stored = rng.integers(-9, 9, [2 * shape[n] + 1 for n in order]).astype(dtype)
    if rng.random() < 0.6:
        return stored[tuple(slice(shape[n]) for n in order)].copy().transpose(np.argsort(order))
    whole = stored.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]
    return whole[tuple(map(slice, shape))]


@pytest.mark.parametrize("threads", [1, 2])
def test_operators_are_right_on_shapes_that_share_traces(threads, fuzz, monkeypatch):
    monkeypatch.setattr("jitgen.runtime.machine.threads._requested", threads)
    for seed in range(20_000 if fuzz else 500):
        rng = np.random.default_rng(seed)
        rank = rng.integers(1, 3)
        shape = [int(2 ** rng.uniform(0, 18 / rank)) for _ in range(rank)]
        x, axis = random_view(rng, shape, F32), rng.choice([None, *range(rank)])
        expected = x.sum(axis, np.float64)
        np.testing.assert_array_equal(jitgen.sum(x, axis), expected)
        out = np.empty_like(expected, F32)
        np.testing.assert_array_equal(jitgen.sum(x, axis, out=out), expected)
        y = random_view(rng, [rng.choice([1, n]) for n in shape], F32)
        np.testing.assert_array_equal(scaled_sum(x, y, seed / 4), (x + y) * (seed / 4))
