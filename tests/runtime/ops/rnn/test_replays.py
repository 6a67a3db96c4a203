"""Training replays its launches, which must serve other weights, lengths and arrays."""

import pytest

import jitgen
from jitgen.runtime.machine import launch
from jitgen.runtime.ops.rnn import backprop, sweep
from tests.runtime.ops.rnn.oracle import Problem, assert_within, named_gradients, named_results
from tests.runtime.ops.rnn.test_cells import CASES


@pytest.mark.parametrize("case", ["lstm-all", "gru-reset-first", "augru"])
def test_replays_give_what_planning_does(case, monkeypatch):
    kind, inputs, units, options, *_ = CASES[case]

    def both_passes(seed, steps):
        problem = Problem(kind(inputs, units, rng=seed, **options), steps, 5, seed=seed)
        outputs, pullback = problem.layer.vjp(problem.x, problem.hx, **problem.options)
        return named_results(*outputs), named_gradients(pullback(problem.dy, problem.d_h_n))

    with jitgen.trace():  # which makes every call plan
        expected = both_passes(1, 6)
    # Workspaces of several sizes are reused, so even a repeated call may look new.
    for steps in [5, 6] * launch._MISSES_PER_TRACE:
        both_passes(0, steps)
    monkeypatch.delattr(sweep, "run_on_tables")
    monkeypatch.delattr(backprop, "plan")
    for found, wanted in zip(both_passes(1, 6), expected):
        assert_within(found, wanted, 0)
