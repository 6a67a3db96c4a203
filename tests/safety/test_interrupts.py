"""Ctrl-C, signal handlers and finalizers, which can start in the middle of any call."""

import itertools
import signal
import sys

import numpy as np
import pytest

import jitgen
from jitgen.benchmarks.server import LONG_CALLS
from jitgen.runtime.machine import arrays
from tests.safety.calls import OPERATORS, assert_same


def with_intruder(call, moment, intrude):
    """Make the call, and intrude at one of the moments when Python runs signal handlers.

    Returns its result, and whether it lasted until that moment.
    """
    moments = itertools.count()

    def watch(_frame, event, _argument):
        if event in ("call", "c_return") and next(moments) == moment:
            intrude()

    try:
        sys.setprofile(watch)
        result = call()
    except KeyboardInterrupt:
        return None, True
    finally:
        sys.setprofile(None)
    return result, next(moments) > moment


def interrupt():
    raise KeyboardInterrupt


# Python reports and drops an interrupt that lands in a finalizer.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("operator", OPERATORS, ids=lambda make: make.__name__)
def test_an_interrupt_or_a_nested_call_at_any_moment_does_no_harm(operator, fuzz):
    jitgen.set_num_threads(3)
    for seed in range(12 if fuzz else 2):
        rng = np.random.default_rng([seed, 0])
        call, other = operator(rng), operator(rng)
        expected, other_expected = call(), other()

        def nest(other=other, expected=other_expected):
            assert_same(other(), expected)

        moment, lasted = 0, True
        while lasted:
            with_intruder(call, moment, interrupt)
            result, lasted = with_intruder(call, moment, nest)
            assert_same(result, expected)
            moment += 1 if fuzz else 1 + moment // 16


@pytest.mark.parametrize("use", ["call", "reset", "set"])
def test_a_signal_handler_cannot_change_a_stream_in_the_middle_of_a_step(use):
    jitgen.set_num_threads(2)
    step, frame = jitgen.LSTM(256, 256, rng=0).stream(), np.ones((1, 256), np.float32)
    uses = {
        "call": lambda: step(frame),
        "reset": step.reset,
        "set": lambda: setattr(step, "state", None),
    }
    expected, refusals = step(frame), []

    def intrude():
        assert len(step.state) == 2
        try:
            uses[use]()
            step.reset()
        except RuntimeError as error:
            refusals.append(str(error))

    for moment in itertools.count():
        step.reset()
        result, lasted = with_intruder(lambda: step(frame), moment, intrude)
        assert_same(result, expected)
        if not lasted:
            break
    assert refusals and all("middle of a step" in refusal for refusal in refusals)


def test_an_interrupt_while_code_is_generated_does_no_harm(fuzz):
    for index in range(150 if fuzz else 12):
        layer, x = jitgen.RNN(200 + index, 1, bias=False), np.ones((1, 200 + index), np.float32)
        with_intruder(lambda layer=layer, x=x: layer(x), 997 * index + 200, interrupt)
        expected = np.tanh(layer.state_dict()["weight_ih_l0"].sum(dtype=np.float64))
        assert layer(x)[0].item() == pytest.approx(expected, abs=1e-4)


def test_scratch_is_large_enough_though_a_finalizer_returns_some_meanwhile(monkeypatch):
    for moment in range(20):
        sizes = [8, 8, 2**12, 8, 8, 8]
        monkeypatch.setattr(arrays._spare, "buffers", [np.empty(n, np.uint8) for n in sizes])
        taken, _ = with_intruder(
            lambda: arrays.take_scratch(2**12),
            moment,
            lambda: arrays.return_scratch(np.empty(8, np.uint8)),
        )
        assert taken.size >= 2**12


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_ends_a_long_call_between_its_pieces(name):
    """A call in one piece would finish instead. `jitgen bench server` measures the delay."""
    jitgen.set_num_threads(2)
    call = LONG_CALLS[name]()

    def interrupt_once_running(*_):
        if kernels and "pack" not in kernels[-1].name and kernels.count(kernels[-1]) > 1:
            signal.setitimer(signal.ITIMER_PROF, 0)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGPROF, interrupt_once_running)
    try:
        with jitgen.trace() as kernels, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, 0.02, 0.02)
            call()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert jitgen.sum(np.ones(2**20)) == 2**20


def test_a_pullback_returns_to_python_between_slices_of_steps():
    """Its input takes too long to make for the test above."""
    (y, _), pullback = jitgen.RNN(1, 1).vjp(np.ones((2**20, 1), np.float32))
    with jitgen.trace() as kernels:
        pullback(y)
    assert sum("backward" in kernel.name for kernel in kernels) >= 4
