"""Training replays its launches, which must serve other weights, lengths and arrays."""

import pytest

import jitgen
from jitgen.runtime.ops.rnn import backprop, sweep
from tests.processes import run_python
from tests.runtime.ops.rnn.oracle import Problem, assert_within, named_gradients, named_results
from tests.runtime.ops.rnn.test_cells import CASES


def check_replays(case):
    kind, inputs, units, options, *_ = CASES[case]

    def both_passes(seed, steps):
        problem = Problem(kind(inputs, units, rng=seed, **options), steps, 5, seed=seed)
        outputs, pullback = problem.layer.vjp(problem.x, problem.hx, **problem.options)
        return named_results(*outputs), named_gradients(pullback(problem.dy, problem.d_h_n))

    with jitgen.trace():  # which makes every call plan
        expected = both_passes(1, 6)
    for steps in 5, 5, 6, 6:
        both_passes(0, steps)
    with pytest.MonkeyPatch.context() as planners:
        planners.delattr(sweep, "run_on_tables")
        planners.delattr(backprop, "plan")
        for found, wanted in zip(both_passes(1, 6), expected):
            assert_within(found, wanted, 0)


def test_replays_give_what_planning_does():
    """In a fresh process, since which call is traced depends on the launch's earlier calls."""
    run_python("""
        from tests.runtime.ops.rnn.test_replays import check_replays

        for case in "lstm-all", "gru-reset-first", "augru":
            check_replays(case)
    """)
