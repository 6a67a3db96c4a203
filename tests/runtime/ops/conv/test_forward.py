"""Forward convolution by the direct method, against PyTorch in float64."""

import copy
import pickle

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import jitgen
from jitgen import Accumulate, Binary, Eltwise
from jitgen.kernels.conv.config import PADDING_MODES
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import assert_close, laid_out, normal, random_forward_problem

both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def check_random_problem(rng, channels, rank, last, mode="zeros", place=np.asarray):
    x_shape, weight_shape, options = random_forward_problem(rng, channels, rank, mode)
    x, weight, bias = (
        normal(rng, *x_shape),
        normal(rng, *weight_shape),
        normal(rng, weight_shape[0]),
    )
    y = jitgen.conv(*map(place, (laid_out(x, last), weight, bias)), channels_last=last, **options)
    assert_close(y, laid_out(oracle.forward(x, weight, bias, **options), last))


def test_random_arguments(isa, guard, path, fuzz):
    rng, choices = np.random.default_rng([*f"{isa} {path}".encode()]), oracle.CHANNELS[path]
    for _ in range(20 if fuzz else 1):
        channels, rank = choices[rng.integers(len(choices))], rng.integers(1, 4)
        last, mode = rng.random() < 0.5, rng.choice(PADDING_MODES).item()
        for _ in range(1 if path == "spread" else 3):
            check_random_problem(rng, channels, rank, last, mode, guard)


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_padding_in_blocks_of_any_size(guard, block_bytes, path, mode, fuzz):
    rng = np.random.default_rng([*f"{mode} {path}".encode()])
    for _ in range(12 if fuzz else 1):
        rank, last = rng.integers(1, 4), rng.random() < 0.5
        for _ in range(2 if path == "spread" else 10):  # each of its kernels has code of its own
            block_bytes(int(2 ** rng.uniform(7, 16)))
            check_random_problem(rng, oracle.CHANNELS[path][-1], rank, last, mode, guard)


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 2), (31, 1)])
def test_depthwise_rows_of_any_width_have_the_same_bits(isa, guard, taps, stride):
    rng, channels = np.random.default_rng(0), 21
    x, weight = normal(rng, 1, channels, 3, taps + 13 * stride), normal(rng, channels, 1, 2, taps)
    options = {"stride": (1, stride), "groups": channels}
    layer = jitgen.Conv(weight, **options, channels_last=True)
    whole = layer(guard(laid_out(x, True)))
    assert_close(whole, laid_out(oracle.forward(x, weight, **options), True))
    for width in 1, 2, 3, 4, 7, 10:  # too narrow to slide along, and with each kind of last tile
        part = layer(guard(laid_out(x[..., : taps + (width - 1) * stride], True)))
        np.testing.assert_array_equal(part, whole[:, :, :width])


@both_layouts
@pytest.mark.parametrize("taps", [1, 3])
def test_a_layer_so_deep_that_each_panel_is_a_section(guard, taps, last):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, 1024, 60), normal(rng, 100, 1024, taps)
    y = jitgen.conv(guard(laid_out(x, last)), guard(weight), channels_last=last)
    assert_close(y, laid_out(oracle.forward(x, weight), last))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_padding_by_name(padding):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 3, 9, 8), normal(rng, 16, 3, 4, 3)
    expected = torch.conv2d(*map(oracle.as_float64, (x, weight)), padding=padding, dilation=(1, 2))
    assert_close(jitgen.conv(x, weight, padding=padding, dilation=(1, 2)), expected.numpy())


@both_layouts
@pytest.mark.parametrize("isa", ["sse41", "avx512"], indirect=True)
def test_padding_follows_pre_ops_and_the_residual_precedes_post_ops(isa, guard, path, last):
    rng, (groups, depth, columns) = np.random.default_rng(0), oracle.CHANNELS[path][0]
    x, weight = normal(rng, 2, groups * depth, 3, 11), normal(rng, groups * columns, depth, 2, 3)
    gain, whole = normal(rng, 1, groups * depth, 1, 1), normal(rng, *x.shape)
    mask, residual = normal(rng, 2, 1, 3, 11), normal(rng, 2, groups * columns, 4, 11)
    options = {"padding": [(1, 1), (0, 2)], "groups": groups}

    def placed(array):
        return guard(laid_out(array, last))

    pre_ops = [Binary("mul", placed(gain)), Eltwise("relu", 0.1), Binary("add", placed(whole))]
    pre_ops += [Binary("sub", placed(mask)), Eltwise("linear", 1, 2)]
    layer = jitgen.Conv(
        weight, **options, channels_last=last, pre_ops=pre_ops, post_ops=[Eltwise("abs")]
    )
    staged = np.maximum(x * gain, 0.1 * x * gain) + whole - mask + 2
    expected = np.abs(oracle.forward(staged, weight, **options) + residual)
    assert_close(layer(placed(x), residual=placed(residual)), laid_out(expected, last))


@both_layouts
@pytest.mark.parametrize("path", ["spread_planes"], indirect=True)
def test_the_planar_path_spreads_its_input_in_place(isa, guard, block_bytes, path, last, fuzz):
    rng = np.random.default_rng([*isa.encode(), last])
    for _ in range(30 if fuzz else 1):
        block_bytes(int(2 ** rng.uniform(9, 18)))
        channels = [(1, 64, 1), (2, 9, 2), (1, 53, 3), (1, 100, 4)][rng.integers(4)]
        rank, mode = rng.integers(1, 4), rng.choice(PADDING_MODES).item()
        check_random_problem(rng, channels, rank, last, mode, guard)
        x_shape, weight_shape, options = oracle.random_problem(rng, channels, rng.integers(1, 3))
        x, weight = normal(rng, *x_shape), normal(rng, *weight_shape)
        y = jitgen.conv_transpose(guard(laid_out(x, last)), weight, channels_last=last, **options)
        assert_close(y, laid_out(oracle.transposed(x, weight, **options), last))


def test_pointwise_planes_give_what_pixels_do(isa, guard, block_bytes, fuzz):
    rng = np.random.default_rng([*isa.encode()])
    for _ in range(30 if fuzz else 1):
        groups, depth, columns = [(1, 5, 140), (2, 19, 28), (1, 8, 12)][rng.integers(3)]
        weight, bias = normal(rng, groups * columns, depth, 1, 1), normal(rng, groups * columns)
        options = {"groups": groups, "post_ops": [Eltwise("relu")]}
        for size in (2, 3), (3, rng.integers(32, 48)), (1, rng.integers(200, 300)):
            block_bytes(int(2 ** rng.uniform(16, 18)))
            x = normal(rng, 2, groups * depth, *size)
            y = jitgen.conv(
                guard(x), weight, bias, out=guard(np.ones((2, len(bias), *size), "f4")), **options
            )
            assert_close(y, np.maximum(oracle.forward(x, weight, bias, groups=groups), 0))
            pixel = jitgen.conv(x[..., -1:, -1:].copy(), weight, bias, **options)
            assert np.array_equal(y[..., -1:, -1:], pixel)


@pytest.mark.parametrize("size", [(1, 1), (3, 1)])
@pytest.mark.parametrize("gain_shape", [(19, 1, 1), (2, 19, 1, 1), ()])
def test_planes_of_one_pixel_or_one_column(guard, size, gain_shape):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 19, *size), normal(rng, 19, 19, 1, 1)
    gain = np.asarray(normal(rng, *gain_shape))
    ops = {name: [Binary("mul", guard(gain))] for name in ("pre_ops", "post_ops")}
    for residual in normal(rng, *x.shape), np.broadcast_to(normal(rng, 19, 1, 1), x.shape):
        y = jitgen.conv(guard(x), weight, residual=residual, **ops)
        assert_close(y, (oracle.forward(x * gain, weight) + residual) * gain)


@both_layouts
def test_operands_and_the_input_may_each_be_in_either_layout(last):
    rng = np.random.default_rng(0)
    x, whole, residual = (normal(rng, 2, 16, 21) for _ in range(3))
    weight = normal(rng, 16, 16, 1)
    expected = laid_out(oracle.forward(x * whole, weight) + residual, last)

    def seen(array, stored_last):
        stored = np.moveaxis(laid_out(array, True), -1, 1) if stored_last else array
        return np.moveaxis(stored, 1, -1) if last else stored

    for x_last, operands_last in (False, True), (True, False):
        y = jitgen.conv(
            seen(x, x_last),
            weight,
            channels_last=last,
            pre_ops=[Binary("mul", seen(whole, operands_last))],
            residual=seen(residual, operands_last),
        )
        assert_close(y, expected)


@both_layouts
def test_numpy_functions_with_arrays_of_their_own(last):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 32, 90), normal(rng, 32, 32, 3) / 8
    alpha, gain = rng.uniform(0.5, 2, (2, 1, 32, 1))

    def snake(x, alpha=laid_out(alpha, last)):  # noqa: B008
        return x + np.sin(alpha * x) ** 2 / alpha

    post_ops = [Binary("mul", laid_out(gain, last)), snake, np.tanh]
    layer = jitgen.Conv(weight, channels_last=last, pre_ops=[snake], post_ops=post_ops)
    expected = np.tanh(snake(gain * oracle.forward(snake(x, alpha), weight), alpha))
    for twin in layer, copy.deepcopy(layer):
        assert_close(twin(laid_out(x, last)), laid_out(expected, last), 1e-4)
    with pytest.raises(TypeError, match="sum cannot be traced"):
        jitgen.Conv(weight, pre_ops=[np.sum])


def test_out_may_be_the_residual_or_the_input():
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, 16, 300), normal(rng, 16, 16, 3)
    layer, sums = jitgen.Conv(weight, padding=1), oracle.forward(x, weight, padding=[(1, 1)])
    total = x.copy()
    assert layer(x, total, residual=total) is total
    assert_close(total, sums + x)
    total = x.copy()
    assert_close(layer(total, total, residual=total), sums + x)


def test_transposed_layers_take_pre_ops_and_a_residual():
    rng = np.random.default_rng(0)
    x, weight, residual = normal(rng, 1, 8, 20), normal(rng, 8, 16, 4), normal(rng, 1, 16, 42)
    expected = oracle.transposed(np.exp(x), weight, stride=2) + residual
    layer = jitgen.ConvTranspose(weight, stride=2, pre_ops=[Eltwise("exp")])
    assert_close(layer(x, residual=residual), expected)


@pytest.mark.parametrize("isa", ["avx512_bf16"], indirect=True)
def test_narrow_types(isa, path):
    rng, (groups, depth, columns) = np.random.default_rng(0), oracle.CHANNELS[path][0]
    x = rng.integers(0, 256, (2, groups * depth, 13), np.uint8)
    weight = rng.integers(-128, 128, (groups * columns, depth, 3), np.int8)
    options = {"stride": 2, "padding": [(2, 1)], "groups": groups, "padding_mode": "reflect"}
    expected = oracle.forward(x, weight, **options)
    np.testing.assert_array_equal(jitgen.conv(x, weight, **options), expected)
    # The pre-op's result is rounded again.
    x, weight, pre_ops = x.astype(bfloat16), weight.astype(bfloat16), [Eltwise("square")]
    y = jitgen.conv(x, weight, **options, pre_ops=pre_ops, out_dtype=np.float32)
    assert_close(y, oracle.forward((x.astype(float) ** 2).astype(bfloat16), weight, **options))


def test_a_pickle_holds_the_arguments():
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 1, 8, 20), normal(rng, 16, 8, 4)
    layer = jitgen.Conv(weight, padding="same", padding_mode="circular", pre_ops=[np.abs])
    stored = pickle.dumps(layer)
    assert b"jitgen." not in stored
    np.testing.assert_array_equal(pickle.loads(stored)(x), layer(x))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((1, 4, 5))}, ValueError, "x must have 3 channels"),
        ({"x": np.ones((1, 3, 2))}, ValueError, "leaves an output of size"),
        ({"padding": "full"}, ValueError, "padding must be one of 'same', 'valid'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"padding_mode": "wrap"}, ValueError, "padding_mode must be one of"),
        ({"padding": 5, "padding_mode": "reflect"}, ValueError, "less than the input's size"),
        ({"padding": 6, "padding_mode": "circular"}, ValueError, "at most the input's size"),
        ({"algorithm": "fft"}, ValueError, "algorithm must be one of"),
        ({"precision": "low"}, ValueError, "precision must be one of"),
        ({"residual": np.ones((1, 4, 5))}, ValueError, r"residual must have shape \(1, 4, 3\)"),
        ({"pre_ops": [Accumulate()]}, ValueError, "pre_ops cannot have an Accumulate"),
        ({"pre_ops": ["relu"]}, TypeError, r"pre_ops\[0\] must be"),
        ({"pre_ops": [Binary("add", np.ones(4))]}, ValueError, "pre_ops .* does not broadcast"),
    ],
)
def test_bad_arguments_are_named_before_any_code_runs(changes, error, message):
    with jitgen.trace() as kernels, pytest.raises(error, match=message):
        jitgen.conv(**{"x": np.ones((1, 3, 5)), "weight": np.ones((4, 3, 3)), **changes})
    assert not kernels


@both_layouts
def test_a_traced_call_serves_other_sizes(last):
    rng = np.random.default_rng(0)
    weight, bias = normal(rng, 32, 32, 3), normal(rng, 32)
    layer = jitgen.Conv(weight, bias, padding=1, channels_last=last)
    for length in [*rng.integers(1, 40, 20), *rng.integers(40, 3000, 20)]:
        x = normal(rng, 1 + length % 2, 32, length)
        expected = laid_out(oracle.forward(x, weight, bias, padding=[(1, 1)]) + x, last)
        x = laid_out(x, last)
        for _ in range(3):
            assert_close(layer(x, residual=x), expected, 2e-5)
            y = jitgen.conv(x, weight, bias, padding=1, channels_last=last, residual=x)
            assert_close(y, expected, 2e-5)
