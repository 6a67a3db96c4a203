"""A new layer's random weights."""

import numpy as np
import pytest

import jitgen


@pytest.mark.parametrize("inputs", [400, 6000])
def test_unseeded_weights_are_uniform_and_differ_between_layers(inputs):
    first, second = (jitgen.GRU(inputs, 64).state_dict()["weight_ih_l0"] for _ in range(2))
    assert first.dtype == np.float32 and abs(first).max() <= 64**-0.5
    counts, _ = np.histogram(first, bins=8, range=(-(64**-0.5), 64**-0.5))
    assert counts == pytest.approx(first.size / 8, rel=0.1)  # ten standard deviations
    assert (first == second).mean() < 0.001


def test_a_seed_gives_numpys_numbers():
    expected = (2 * np.random.default_rng(3).random((4, 2), np.float32) - 1) / 2
    np.testing.assert_array_equal(jitgen.RNN(2, 4, rng=3).state_dict()["weight_ih_l0"], expected)
