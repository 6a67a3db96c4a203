"""`precision="high"`: convolution in scaled int16, against PyTorch in float64."""

import pickle

import numpy as np
import pytest

import jitgen
from jitgen.isa import isa_named
from jitgen.kernels.conv.config import Layer
from jitgen.kernels.conv.transforms import Transform
from jitgen.runtime.ops.conv.algorithms import ERROR_BOUNDS, with_best_algorithm
from jitgen.runtime.ops.conv.geometry import Dimension
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import assert_close, laid_out, normal

TOLERANCE = 1e-3
both_methods = pytest.mark.parametrize("transform", [Transform(), Transform(4, 3)], ids=str)


def check_random_problem(rng, use_transforms, place):
    rank, last = rng.integers(1, 4), rng.random() < 0.5
    transforms = [Transform()] * rank
    for axis in rng.integers(0, rank, rng.integers(3)):
        transforms[axis] = Transform(*rng.integers(2, 4, 2).tolist())
    *channels, run = [(1, 6, 16, 6), (1, 20, 70, 10), (2, 2, 29, 2), (1, 32, 136, 32)][
        rng.integers(4)
    ]
    use_transforms(*transforms, int16_run=run)
    if rng.random() < 0.5:
        mode = rng.choice(["zeros", "reflect"]).item()
        x_shape, weight_shape, options = oracle.random_forward_problem(rng, channels, rank, mode)
        function, reference = jitgen.conv, oracle.forward
    else:
        while max((problem := oracle.random_problem(rng, channels, rank))[2]["dilation"]) > 1:
            pass  # those stay in float32
        x_shape, weight_shape, options = problem
        function, reference = jitgen.conv_transpose, oracle.transposed
    x, weight = normal(rng, *x_shape), normal(rng, *weight_shape)
    bias = normal(rng, channels[0] * channels[2])
    y = function(*map(place, (laid_out(x, last), weight, bias)), channels_last=last, **options)
    assert_close(y, laid_out(reference(x, weight, bias, **options), last), TOLERANCE)
    alone = function(laid_out(x, last)[-1], weight, bias, channels_last=last, **options)
    assert np.array_equal(alone, y[-1])


def test_random_arguments(isa, guard, use_transforms, block_bytes, fuzz):
    rng = np.random.default_rng([*isa.encode()])
    for _ in range(40 if fuzz else 2):
        block_bytes(int(2 ** rng.uniform(9, 18)))
        check_random_problem(rng, use_transforms, guard)


@both_methods
def test_loud_quiet_and_silent_images_each_keep_their_accuracy(use_transforms, transform):
    use_transforms(transform, int16_run=32)
    rng = np.random.default_rng(0)
    gains = np.float32([1, 0, 1e-7, 1e-25, 1e12, 1e25])[:, None, None]
    x, weight = normal(rng, 6, 32, 21) * gains, normal(rng, 19, 32, 3)
    weight *= np.float32([0, *np.logspace(-6, 6, 18)])[:, None, None]
    y, expected = jitgen.conv(x, weight), oracle.forward(x, weight)
    assert np.all(np.abs(y - expected).max(-1) <= 2 * TOLERANCE * np.abs(expected).max(-1))


def test_a_quiet_pixel_keeps_its_accuracy_beside_a_loud_one(use_transforms):
    use_transforms(Transform(), int16_run=32)
    rng = np.random.default_rng(0)
    x = normal(rng, 1, 64, 30) * np.float32(10 ** rng.uniform(-9, 9, 30))
    weight = normal(rng, 40, 64, 1)
    y, expected = jitgen.conv(x, weight), oracle.forward(x, weight)
    assert np.all(np.abs(y - expected).max(1) <= TOLERANCE * np.abs(expected).max(1))


@both_methods
def test_the_worst_data_overflow_nothing(isa, use_transforms, transform):
    use_transforms(transform, int16_run=512)
    x, weight = np.full((3, 512, 6), 3, np.float32), np.ones((3, 512, 3), np.float32)
    x[1], weight[1] = -3, -1
    x[2, 7], weight[2, 7] = 1e9, 1e9  # one outlier takes the whole of each norm
    y, expected = jitgen.conv(x, weight), oracle.forward(x, weight)
    for image, channel in (0, 0), (0, 1), (1, 0), (1, 1), (2, 2):
        assert_close(y[image, channel], expected[image, channel], TOLERANCE)


@both_methods
@pytest.mark.parametrize("isa", ["sse41", "avx512"], indirect=True)
def test_nan_and_infinity_reach_only_their_own_outputs(isa, guard, use_transforms, transform):
    use_transforms(transform, int16_run=6)
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 6, 40), normal(rng, 19, 6, 3)
    x[0, 1, [0, 17]], x[0, 4, 33], x[0, 0, [17, -1]] = np.inf, np.nan, -np.inf
    weight[3, 2, 1], weight[18, 0, 0] = np.inf, np.nan
    np.testing.assert_allclose(jitgen.conv(guard(x), weight), oracle.forward(x, weight), atol=0.01)


def test_results_do_not_depend_on_threads_blocks_or_the_batch(monkeypatch, block_bytes):
    rng = np.random.default_rng(0)
    x, weight, results = normal(rng, 3, 256, 150), normal(rng, 256, 256, 4), []
    for threads, size in (1, 2**21), (3, 2**18), (2, 2**14):
        monkeypatch.setattr("jitgen.runtime.machine.threads._requested", threads)
        block_bytes(size)
        results.append(jitgen.conv(x, weight, stride=2, precision="high"))
    results.append(np.stack([jitgen.conv(each, weight, stride=2, precision="high") for each in x]))
    assert all(np.array_equal(result, results[0]) for result in results)
    assert_close(results[0], oracle.forward(x, weight, stride=2), TOLERANCE)


def test_a_layer_fuses_streams_and_pickles():
    rng = np.random.default_rng(0)
    x, weight, bias = normal(rng, 1, 256, 40), normal(rng, 256, 256, 1), normal(rng, 256)
    relu = [jitgen.Eltwise("relu")]
    layer = jitgen.Conv(weight, bias, pre_ops=relu, post_ops=relu, scale=0.5, precision="high")
    y = layer(x, residual=x)
    expected = np.maximum(oracle.forward(np.maximum(x, 0), weight / 2, bias) + x, 0)
    assert_close(y, expected, TOLERANCE)
    assert np.array_equal(pickle.loads(pickle.dumps(layer))(x, residual=x), y)
    step, halves = layer.stream(), np.split(x, 2, -1)
    assert_close(np.concatenate([step(h, residual=h) for h in halves], -1), expected, TOLERANCE)


@pytest.mark.parametrize(
    ("level", "channels", "taps", "precision", "in_int16"),
    [
        ("avx2", 512, 1, "high", True),
        ("avx2", 256, 3, "high", True),
        ("avx2", 32, 7, "high", False),
        ("avx2", 512, 1, "highest", False),
        ("avx", 512, 1, "high", False),
        ("avx512", 512, 1, "high", False),
        ("avx512_vnni", 512, 1, "high", True),
    ],
)
def test_int16_is_chosen_only_where_it_is_allowed_and_pays(
    level, channels, taps, precision, in_int16
):
    layer, bound = Layer(1, channels, channels), ERROR_BOUNDS[precision]
    method = with_best_algorithm(layer, [Dimension(taps)], isa_named(level), bound).toom_cook
    assert bool(method and method.in_int16) == in_int16
