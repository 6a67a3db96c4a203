"""The values to store are as few as any choice could be."""

from itertools import combinations

import numpy as np
import pytest

from jitgen.expr import ops
from jitgen.expr.checkpoints import checkpoints
from jitgen.expr.graph import CONSTANT, VARIABLE, ordered, variable

X, Y, Z = map(variable, "xyz")


def recomputable(node):
    return node.op not in (VARIABLE, "tanh")


def suffices(stored, needed):
    reached = ordered(needed, stored.__contains__)
    return all(node in stored or recomputable(node) for node in reached)


def test_the_cut_leaves_the_least_to_compute():
    assert checkpoints([X * 2 + 1], (), recomputable) == [X * 2 + 1]
    assert checkpoints([X * 2, X + 1], (), recomputable) == [X]
    assert checkpoints([X + Y], {X, Y}, recomputable) == []
    assert checkpoints([X + Y < 0], (), recomputable) == [X + Y]  # a mask cannot be stored


@pytest.mark.parametrize("seed", range(20))
def test_no_smaller_set_suffices(seed):
    rng, nodes = np.random.default_rng(seed), [X, Y, Z]
    for _ in range(9):
        a, b = (nodes[index] for index in rng.integers(len(nodes), size=2))
        nodes.append([a + b, a * b, a - 1, ops.tanh(a)][rng.integers(4)])
    needed = [nodes[index] for index in rng.integers(3, len(nodes), size=5)]
    stored = checkpoints(needed, {Z}, recomputable)
    assert suffices({*stored, Z}, needed)
    candidates = [node for node in ordered(needed) if node.op != CONSTANT]
    for fewer in combinations(candidates, len(stored) - 1) if stored else ():
        assert not suffices({*fewer, Z}, needed)
