"""However a recurrent layer's work is cut up, the kernels stay in bounds and get it right."""

from functools import cache

import numpy as np
import pytest
import torch

import jitgen
from jitgen.runtime.machine import cpu, tuning
from jitgen.runtime.machine.cache import forget_plans
from jitgen.runtime.ops.rnn import schedule
from tests.runtime.ops.rnn.oracle import Problem, assert_within, named_gradients, named_results
from tests.safety.calls import pick

LAYERS = {
    "lstm": lambda: jitgen.LSTM(9, 70, proj_size=50, peephole=True, bidirectional=True, rng=0),
    "augru": lambda: jitgen.AUGRU(70, 67, linear_before_reset=False, reverse=True, rng=0),
}


@cache
def layer_named(name):
    return LAYERS[name]()


@pytest.fixture
def tune(monkeypatch):
    """Gives small layers the schedules of large ones, and of other CPUs."""

    def at_random(rng):
        l2_bytes = pick(rng, 2**15, 2**17, 2**20)
        monkeypatch.setattr(tuning, "cache_sizes", lambda: cpu.CacheSizes(2**15, l2_bytes, 2**25))
        monkeypatch.setattr(tuning, "SLICE_COST", pick(rng, 1, 10**6, 10**7, 10**9))
        monkeypatch.setattr(schedule, "_LIGHT_GRADIENT_BYTES", pick(rng, 0, 2**19))
        monkeypatch.setattr(tuning, "THREAD_COST", pick(rng, 1, 200_000))
        monkeypatch.setattr(tuning, "TEAM_STEP_COST", pick(rng, 1, 60_000))
        forget_plans()

    before = torch.get_num_threads()
    torch.set_num_threads(1)  # the oracle's workers would spin beside jitgen's
    yield at_random
    torch.set_num_threads(before)
    forget_plans()


@pytest.mark.parametrize("name", LAYERS)
def test_any_schedule_gives_the_bits_of_one_thread(name, guard, native_isa, tune, fuzz):
    layer = layer_named(name)
    for seed in range(50 if fuzz else 8):
        print("seed", seed)
        rng = np.random.default_rng([seed, guard.keywords["side"] == "back"])
        tune(rng)
        steps, rows = pick(rng, 1, 2, 7, 30), pick(rng, 1, 1, 2, 5, 17, 33, 145, 300)
        problem = Problem(
            layer, min(steps, 1500 // rows), rows, ragged=rng.random() < 0.6, seed=seed
        )
        if "lengths" in problem.options and rng.random() < 0.5:  # a few long rows among short ones
            lengths = problem.options["lengths"]
            lengths[lengths < lengths.max()] %= 2
        x, dy, runs = guard(problem.x), guard(problem.dy), []
        for count in 1, 2, int(rng.integers(3, 17)):
            jitgen.set_num_threads(count)
            outputs, pullback = layer.vjp(x, problem.hx, **problem.options)
            results = named_results(*layer(x, problem.hx, **problem.options))
            runs.append((results, named_gradients(pullback(dy, problem.d_h_n))))
            assert_within(named_results(*outputs), results, 0)
            for found, alone in zip(runs[-1], runs[0]):
                assert_within(found, alone, 0)
        assert_within(runs[0][0], problem.expected(), 2e-5)
        assert_within(runs[0][1], problem.expected(gradients=True), 1e-4, relative=True)
