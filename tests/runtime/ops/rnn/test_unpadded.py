"""Sequences without padding, laid out as a `PackedSequence`'s data."""

import tracemalloc

import numpy as np
import pytest

from jitgen import AUGRU, GRU, LSTM
from jitgen.runtime.ops.rnn import core, inputs
from tests.runtime.ops.rnn.oracle import Problem, assert_within, named_gradients, named_results


def check_against_the_oracle(layer, lengths, place):
    problem = Problem(layer, lengths[0], len(lengths))
    problem.options["lengths"] = lengths
    present = np.arange(lengths[0])[:, None] < lengths
    layout = inputs.unpadded_layout(present.sum(axis=1), sum(lengths))
    weights, scores = layer._launches.weights, problem.options.get("attention")
    workspace = place(np.empty(core.workspace_bytes(weights.spec, sum(lengths)), np.uint8))

    def unpadded(named):
        return {k: v[present] if k in ("x", "y", "attention") else v for k, v in named.items()}

    for kept in (None, workspace):
        results = core.forward(
            weights,
            place(problem.x[present]),
            problem.hx,
            attention=None if scores is None else place(scores[present]),
            workspace=kept,
            layout=layout,
        )
        assert_within(named_results(*results), unpadded(problem.expected()), 1e-5)
    found = core.backward(
        weights, workspace, layout, None, place(problem.dy[present]), problem.d_h_n
    )
    expected = unpadded(problem.expected(gradients=True))
    assert_within(named_gradients(found), expected, 1e-5, relative=True)


def test_a_bidirectional_stack_with_attention(guard):
    check_against_the_oracle(AUGRU(3, 5, 2, bidirectional=True, rng=0), [7, 4, 4, 2, 1], guard)


def test_several_groups_of_rows(two_threads):
    lengths = sorted(np.random.default_rng(0).integers(1, 12, 150).tolist(), reverse=True)
    check_against_the_oracle(LSTM(20, 40, reverse=True, rng=0), lengths, np.asarray)


def test_memory_follows_the_slots_and_not_the_longest_row():
    sizes = [256] * 2 + [1] * 998
    layout = inputs.unpadded_layout(sizes, sum(sizes))
    weights = GRU(16, 16, 2, rng=0)._launches.weights
    x = np.ones((sum(sizes), 16), np.float32)
    core.forward(weights, x, layout=layout)
    tracemalloc.start()
    core.forward(weights, x, layout=layout)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * x.nbytes  # one padded sequence is 170 times x


@pytest.mark.parametrize("sizes", [[], [1, 3], [2, 1], [5, -1], [[2, 2]], [2**62] * 4 + [4]])
def test_batch_sizes_must_describe_the_data(sizes):
    with pytest.raises(ValueError, match="batch_sizes"):
        inputs.unpadded_layout(sizes, 4)
