"""bfloat16, float16 and int8, against float64 sums of the same rounded operands."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import jitgen
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import assert_close, laid_out, normal, random_problem

# Depths that fill their last lane group are read in place; the others are staged.
CHANNELS = {
    "channels": [(1, 8, 37), (2, 7, 16)],
    "depthwise": [(21, 1, 1)],
    "planar": [(1, 11, 3), (2, 2, 1)],
    "spread": [(1, 12, 3), (2, 5, 2)],
}


def problems(isa, path, dtype, fuzz):
    """Every layer in both layouts under `make fuzz`, or else one that changes with the ISA."""
    rng = np.random.default_rng([*f"{isa} {path} {np.dtype(dtype)}".encode()])
    cases = [(channels, last) for channels in CHANNELS[path] for last in (False, True)]
    for channels, last in cases * 5 if fuzz else [cases[rng.integers(len(cases))]]:
        yield rng, last, *random_problem(rng, channels, 2 if fuzz else 1)


def integers(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_half_precision(isa, guard, path, dtype, fuzz):
    for rng, last, x_shape, weight_shape, options in problems(isa, path, dtype, fuzz):
        x, weight = normal(rng, *x_shape).astype(dtype), normal(rng, *weight_shape).astype(dtype)
        bias = normal(rng, weight_shape[1] * options["groups"])
        y = jitgen.conv_transpose(
            guard(laid_out(x, last)), guard(weight), bias, channels_last=last, **options
        )
        exact = laid_out(oracle.transposed(x, weight, bias, **options), last)
        # Float32 sums are this near the exact ones, and the result is their nearest neighbour.
        slack = 1e-5 * np.abs(exact).max()
        assert y.dtype == dtype
        assert np.all(((exact - slack).astype(dtype) <= y) & (y <= (exact + slack).astype(dtype)))


def test_bfloat16_weights_round_a_float32_input(isa, path, fuzz):
    for rng, last, x_shape, weight_shape, options in problems(isa, path, np.float32, fuzz):
        x, weight = normal(rng, *x_shape), normal(rng, *weight_shape).astype(bfloat16)
        y = jitgen.conv_transpose(laid_out(x, last), weight, channels_last=last, **options)
        assert y.dtype == np.float32
        assert_close(y, laid_out(oracle.transposed(x.astype(bfloat16), weight, **options), last))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integer_sums_are_exact(isa, guard, path, dtype, fuzz):
    for rng, last, x_shape, weight_shape, options in problems(isa, path, dtype, fuzz):
        x, weight = integers(rng, x_shape, dtype), integers(rng, weight_shape, np.int8)
        y = jitgen.conv_transpose(
            guard(laid_out(x, last)), guard(weight), channels_last=last, **options
        )
        assert y.dtype == np.int32
        np.testing.assert_array_equal(y, laid_out(oracle.transposed(x, weight, **options), last))


def test_no_pair_of_products_saturates(isa):
    for columns in 1, 16:
        x, weight = np.full((1, 2, 1), 255, np.uint8), np.full((2, columns, 1), 127, np.int8)
        assert jitgen.conv_transpose(x, weight).ravel().tolist() == [64770] * columns


def test_sums_beyond_float32_stay_exact():
    x, weight = np.full((1, 1001, 2), 255, np.uint8), np.full((1001, 16, 1), -127, np.int8)
    assert np.all(jitgen.conv_transpose(x, weight) == -1001 * 255 * 127)


def test_scaled_integers_round_alike_everywhere(isa, guard, path, fuzz):
    for rng, last, x_shape, weight_shape, options in problems(isa, path, np.uint8, fuzz):
        x, weight = integers(rng, x_shape, np.uint8), integers(rng, weight_shape, np.int8)
        channels = weight_shape[1] * options["groups"]
        out_dtype = rng.choice([np.float32, np.uint8, np.int8, np.int32])
        scale, bias = normal(rng, channels) / 100, normal(rng, channels) * 10
        sums = laid_out(oracle.transposed(x, weight, **options), True).astype(np.float32)
        expected = sums * scale + bias
        if out_dtype != np.float32:
            expected = np.rint(expected.astype(float)).clip(
                np.iinfo(out_dtype).min, np.iinfo(out_dtype).max
            )
        y = jitgen.conv_transpose(
            *map(guard, (laid_out(x, last), weight, bias)),
            **options,
            channels_last=last,
            scale=guard(scale),
            out_dtype=out_dtype,
        )
        assert y.dtype == out_dtype
        np.testing.assert_array_equal(y if last else np.moveaxis(y, 1, -1), expected)


@pytest.mark.parametrize(
    ("x_dtype", "weight_dtype", "options", "result"),
    [
        (np.float64, np.int64, {}, np.float32),
        (">f4", bool, {}, np.float32),
        (np.uint8, np.float32, {}, np.float32),
        (np.uint8, np.uint8, {}, np.float32),
        (np.float32, np.int8, {"scale": 2}, np.float32),
        (np.float32, np.float16, {}, np.float32),
        (np.float16, bfloat16, {}, np.float32),
        (bfloat16, np.float32, {}, np.float32),
        (bfloat16, bfloat16, {"out_dtype": "float32"}, np.float32),
        (np.float32, np.float32, {"out_dtype": "bfloat16"}, bfloat16),
        (np.int8, np.int8, {"scale": 2}, np.float32),
        (np.int8, np.int8, {"post_ops": [jitgen.Eltwise("relu")]}, np.float32),
        (np.uint8, np.int8, {"out": np.empty((1, 16, 4), np.int8)}, np.int8),
    ],
)
def test_result_types(x_dtype, weight_dtype, options, result):
    x, weight = np.arange(6).reshape(1, 2, 3).astype(x_dtype), np.ones((2, 16, 2), weight_dtype)
    y = jitgen.conv_transpose(x, weight, **options)
    assert y.dtype == result
    assert (y.astype(float) / options.get("scale", 1)).tolist() == [[[3, 8, 12, 7]] * 16]
