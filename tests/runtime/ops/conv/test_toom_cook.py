"""Toom-Cook convolution, forward and transposed, against PyTorch in float64."""

from fractions import Fraction

import numpy as np
import pytest
import torch

import jitgen
from jitgen.kernels.conv.transforms import MOST_POINTS, Transform
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import assert_close, laid_out, normal


def check_random_problem(rng, use_transforms, place):
    rank, last = rng.integers(1, 4), rng.random() < 0.5
    transforms = [
        Transform(*rng.integers(2, 6 if rank == 1 else 4, 2).tolist()) for _ in range(rank)
    ]
    if rank == 3 or (rank == 2 and rng.random() < 0.3):
        transforms[rng.integers(rank)] = Transform()
    use_transforms(*transforms)
    channels = [(1, 5, 16), (1, 19, 70), (2, 3, 29), (1, 16, 136), (3, 2, 3), (1, 1, 20)][
        rng.integers(6)
    ]
    if rng.random() < 0.5:
        mode = rng.choice(["zeros", "reflect"]).item()
        x_shape, weight_shape, options = oracle.random_forward_problem(rng, channels, rank, mode)
        function, reference = jitgen.conv, oracle.forward
    else:
        x_shape, weight_shape, options = oracle.random_problem(rng, channels, rank)
        function, reference = jitgen.conv_transpose, oracle.transposed
    x, weight = normal(rng, *x_shape), normal(rng, *weight_shape)
    bias = normal(rng, channels[0] * channels[2])
    y = function(*map(place, (laid_out(x, last), weight, bias)), channels_last=last, **options)
    assert_close(y, laid_out(reference(x, weight, bias, **options), last), 2e-5)


@pytest.mark.parametrize("points", range(3, MOST_POINTS + 1))
def test_the_matrices_convolve_exactly(points):
    for taps in range(2, points):
        transform = Transform(points + 1 - taps, taps)
        a, g, b = (
            np.array(matrix(), object)
            for matrix in (transform.output_matrix, transform.weight_matrix, transform.input_matrix)
        )
        inputs = np.array([Fraction(1, n + 2) for n in range(points)])
        weights = np.array([Fraction(3, n + 7) for n in range(taps)])
        assert (a @ ((g @ weights) * (b @ inputs)) == np.correlate(inputs, weights)).all()


def test_random_arguments(isa, guard, use_transforms, fuzz):
    rng = np.random.default_rng([*isa.encode()])
    for _ in range(40 if fuzz else 2):
        check_random_problem(rng, use_transforms, guard)


def test_blocks_of_any_size(guard, use_transforms, block_bytes, fuzz):
    rng = np.random.default_rng(0)
    for _ in range(300 if fuzz else 10):
        block_bytes(int(2 ** rng.uniform(7, 16)))
        check_random_problem(rng, use_transforms, guard)


@pytest.mark.parametrize("isa", ["sse41", "avx512"], indirect=True)
@pytest.mark.parametrize("size", [(40,), (9, 10)])
def test_nan_and_infinity_reach_only_their_own_outputs(isa, guard, use_transforms, size):
    use_transforms(*[Transform(4, 3)] * len(size))
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 5, *size), normal(rng, 19, 5, *[3] * len(size))
    x[0, 1].flat[[0, 17]], x[0, 4].flat[33], x[0, 0].flat[-1] = np.inf, np.nan, -np.inf
    x[1, 2].flat[21], weight[:, 2] = 3e38, weight[:, 2] / 8  # only the transforms overflow
    y = jitgen.conv(guard(x), weight, padding=1)
    expected = oracle.forward(x, weight, padding=[(1, 1)] * len(size))
    np.testing.assert_allclose(y[0], expected[0], atol=1e-4)
    assert_close(y[1], expected[1], 2e-5)


@pytest.mark.parametrize(
    ("channels", "size", "kernel", "options"),
    [
        (32, (700,), 7, {"dilation": 3}),
        (256, (120,), 11, {}),
        (128, (130,), 3, {"stride": 2}),
        pytest.param(1024, (76,), 3, {}, marks=pytest.mark.fuzz),
        (32, (24, 30), 3, {}),
        pytest.param(256, (14, 14), 3, {}, marks=pytest.mark.fuzz),
        (48, (16, 16), 5, {}),
        (32, (4, 12, 12), 3, {}),
    ],
)
def test_the_chosen_transforms_are_accurate(channels, size, kernel, options, fuzz):
    rng = np.random.default_rng(0)
    x = np.maximum(normal(rng, 1, channels, *size), 0)
    weight = normal(rng, channels, channels, *[kernel] * len(size))
    expected = oracle.forward(x, weight, **options)
    gradient = normal(rng, *expected.shape)
    x64, weight64, gradient64 = map(oracle.as_float64, (x, weight, gradient))
    d_input, d_weight = (
        getattr(torch.nn.grad, f"conv{len(size)}d_{n}") for n in ("input", "weight")
    )
    directions = [
        (jitgen.conv, (x, weight), expected),
        (
            jitgen.conv_backward_data,
            (x.shape, weight, gradient),
            d_input(x.shape, weight64, gradient64, **options).numpy(),
        ),
        (
            jitgen.conv_backward_weights,
            (x, weight.shape, gradient),
            d_weight(x64, weight.shape, gradient64, **options).numpy(),
        ),
    ]
    errors = []
    choices = {"algorithm": "direct"}, {}, {"precision": "high"}
    for choice in choices if fuzz or channels in (48, 128) else choices[:2]:
        results = [
            (function(*given, **options, **choice), exact) for function, given, exact in directions
        ]
        errors.append([np.abs(y - exact).max() / np.abs(exact).max() for y, exact in results])
    print(channels, size, kernel, options, *[f"{error:.1e}" for error in np.ravel(errors)])
    assert np.all(np.max(errors, 1) <= (5e-6, 2e-5, 1e-3)[: len(errors)])
    assert errors[0][0] != errors[1][0]


def test_results_do_not_depend_on_threads_blocks_or_the_batch(monkeypatch, block_bytes):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 3, 32, 30, 50), normal(rng, 32, 32, 3, 3)
    x[1, 0, 7, 9] = np.nan
    results = []
    for threads, size in (1, 2**21), (3, 2**19), (2, 2**14):
        monkeypatch.setattr("jitgen.runtime.machine.threads._requested", threads)
        block_bytes(size)
        results.append(jitgen.conv(x, weight, padding=1))
    results.append(np.stack([jitgen.conv(image, weight, padding=1) for image in x]))
    assert np.isnan(results[0]).sum() == 9 * 32
    assert all(np.array_equal(result, results[0], equal_nan=True) for result in results)


def test_new_lengths_generate_no_code():
    rng = np.random.default_rng(0)
    layer = jitgen.Conv(normal(rng, 64, 64, 3), padding=1)
    layer(x := normal(rng, 1, 64, 2), residual=x)
    generated = jitgen.cache_info().generated
    for length in range(1, 1000, 37):
        layer(x := normal(rng, 1 + length % 3, 64, length), residual=x)
    assert jitgen.cache_info().generated == generated
