"""`conv_backward_weights`, against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import jitgen
from jitgen.kernels.conv.config import PADDING_MODES
from jitgen.kernels.conv.transforms import Transform
from jitgen.runtime.machine import tuning
from jitgen.runtime.machine.cache import forget_plans
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import as_float64, assert_close, laid_out, normal

CHANNELS = [(1, 5, 16), (1, 19, 70), (2, 3, 29), (1, 8, 136), (1, 21, 1), (37, 1, 1), (150, 1, 1)]


def expected_gradient(x, shape, gradient, *, padding=None, padding_mode="zeros", **options):
    function = getattr(torch.nn.grad, f"conv{len(shape) - 2}d_weight")
    padded = as_float64(oracle.padded(x, padding or [(0, 0)] * (len(shape) - 2), padding_mode))
    return function(padded, tuple(map(int, shape)), as_float64(gradient), **options).numpy()


def check_random_problem(rng, place, use_transforms=None):
    rank, last, mode = rng.integers(1, 4), rng.random() < 0.5, rng.choice(PADDING_MODES).item()
    if use_transforms:
        sizes = rng.integers(2, 4 if rank > 1 else 6, (rank, 2)).tolist()
        use_transforms(*[Transform(), *(Transform(*pair) for pair in sizes[-2:])][-rank:])
    channels = CHANNELS[rng.integers(5 if use_transforms else len(CHANNELS))]
    x_shape, shape, options = oracle.random_forward_problem(rng, channels, rank, mode)
    x = normal(rng, *x_shape)
    gradient = normal(rng, *oracle.forward(x, np.zeros(shape), **options).shape)
    result = jitgen.conv_backward_weights(
        place(laid_out(x, last)),
        shape,
        place(laid_out(gradient, last)),
        channels_last=last,
        **options,
    )
    assert result.dtype == np.float32
    assert_close(result, expected_gradient(x, shape, gradient, **options), 2e-5)


@pytest.mark.parametrize("toom_cook", [False, True])
def test_random_arguments(isa, guard, use_transforms, toom_cook, fuzz):
    rng = np.random.default_rng([*isa.encode(), toom_cook])
    for _ in range(40 if fuzz else 1):
        check_random_problem(rng, guard, toom_cook and use_transforms)


@pytest.mark.parametrize("toom_cook", [False, True])
def test_blocks_of_any_size(guard, use_transforms, block_bytes, toom_cook, fuzz):
    rng = np.random.default_rng(toom_cook)
    for _ in range(200 if fuzz else 8):
        block_bytes(int(2 ** rng.uniform(7, 16)))
        check_random_problem(rng, guard, toom_cook and use_transforms)


@pytest.mark.parametrize(("groups", "size"), [(1, (9000,)), (1, (50, 60)), (32, (50, 60))])
def test_results_do_not_depend_on_threads_or_slices(monkeypatch, groups, size):
    rng, shape = np.random.default_rng(0), (32, 32 // groups, *[3] * len(size))
    x, gradient = np.maximum(normal(rng, 3, 32, *size), 0), normal(rng, 3, 32, *size)
    results = []
    for threads, cost in (1, 2**31), (3, 2**31), (2, 2**20):
        monkeypatch.setattr("jitgen.runtime.machine.threads._requested", threads)
        monkeypatch.setattr(tuning, "SLICE_COST", cost)
        forget_plans()
        for _ in range(3):  # planned, traced and replayed
            results.append(jitgen.conv_backward_weights(x, shape, gradient, 1, "same", 1, groups))
    forget_plans()
    assert all(np.array_equal(result, results[0]) for result in results)
    padding = [(1, 1)] * len(size)
    assert_close(results[0], expected_gradient(x, shape, gradient, padding=padding, groups=groups))


def test_an_infinity_reaches_only_its_own_taps():
    rng = np.random.default_rng(0)
    x, gradient = normal(rng, 1, 32, 200), normal(rng, 1, 32, 198)
    x[0, 3, 0] = np.inf
    expected = expected_gradient(x, (32, 32, 3), gradient)
    assert np.isinf(expected).sum() == 32
    for _ in range(3):
        result = jitgen.conv_backward_weights(x, (32, 32, 3), gradient)
        np.testing.assert_allclose(result, expected, atol=1e-3)


def test_other_types_layouts_and_batches():
    rng, shape = np.random.default_rng(0), (6, 5, 3)
    x, gradient = normal(rng, 2, 5, 20).astype(bfloat16), rng.integers(-9, 9, (2, 18, 6))
    gradient = gradient.swapaxes(1, 2)
    for taken in slice(None), 0:
        expected = expected_gradient(
            x[taken].reshape(-1, 5, 20), shape, gradient[taken].reshape(-1, 6, 18)
        )
        assert_close(jitgen.conv_backward_weights(x[taken], shape, gradient[taken]), expected)
    empty = jitgen.conv_backward_weights(x[:0], shape, gradient[:0])
    np.testing.assert_array_equal(empty, np.zeros(shape, np.float32), strict=True)


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        (7, TypeError, "weight_shape must be a sequence"),
        ((6, 5), ValueError, "weight_shape must have two channel axes"),
        ((6, 4, 3), ValueError, "x must have 4 channels"),
        ((6, 5, 4), ValueError, r"grad_output must have shape \(2, 6, 17\)"),
    ],
)
def test_bad_shapes_are_named(shape, error, message):
    with pytest.raises(error, match=message):
        jitgen.conv_backward_weights(np.ones((2, 5, 20)), shape, np.ones((2, 6, 18)))
