"""Float32 transposed convolution and backward-data, against PyTorch in float64."""

from itertools import product

import numpy as np
import pytest
import torch

import jitgen
from jitgen.runtime.machine import tuning
from jitgen.runtime.machine.cpu import CacheSizes
from jitgen.runtime.machine.steps import Steps
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import assert_close, laid_out, normal, random_problem

both_layouts = pytest.mark.parametrize("last", [False, True], ids=["first", "last"])


def check_random_problem(rng, channels, rank, last, place=np.asarray):
    x_shape, weight_shape, options = random_problem(rng, channels, rank)
    x, weight = normal(rng, *x_shape), normal(rng, *weight_shape)
    bias = normal(rng, channels[0] * channels[2])
    y = jitgen.conv_transpose(
        place(laid_out(x, last)), place(weight), place(bias), channels_last=last, **options
    )
    assert y.dtype == np.float32
    assert_close(y, laid_out(oracle.transposed(x, weight, bias, **options), last))


def test_random_arguments(isa, guard, path, fuzz):
    rng, choices = np.random.default_rng([*f"{isa} {path}".encode()]), oracle.CHANNELS[path]
    layers = [*product(choices, (1, 2, 3), (False, True))]
    for channels, rank, last in layers if fuzz else [layers[rng.integers(len(layers))]]:
        for _ in range(20 if fuzz else 3):
            check_random_problem(rng, channels, rank, last, guard)


@both_layouts
def test_whichever_path_is_chosen(last, fuzz):
    rng = np.random.default_rng(last)
    for _ in range(500 if fuzz else 10):
        channels = rng.choice([1, 1, 2, 5]), rng.choice([1, 3, 32]), rng.choice([1, 2, 3, 9, 33])
        check_random_problem(rng, channels, rng.integers(1, 4), last)


@pytest.mark.fuzz
@both_layouts
def test_every_channel_count(isa, guard, last):
    rng = np.random.default_rng(0)
    for count in range(1, 71):
        for channels in (1, 71 - count, count), (count, 1, 1):
            check_random_problem(rng, channels, 1, last, guard)


@both_layouts
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_blocks_of_any_size(guard, block_bytes, path, rank, last, fuzz):
    rng = np.random.default_rng(rank)
    for _ in range(200 if fuzz else 2 if path == "spread" else 12):
        block_bytes(int(2 ** rng.uniform(7, 16)))
        check_random_problem(rng, oracle.CHANNELS[path][2], rank, last, guard)


@both_layouts
def test_results_do_not_depend_on_threads_blocks_or_rounds(monkeypatch, block_bytes, path, last):
    rng, (groups, depth, columns) = np.random.default_rng(0), oracle.CHANNELS[path][2]
    x = laid_out(normal(rng, 2, groups * depth, 40, 150), last)
    weight = normal(rng, groups * depth, columns, 3, 4)
    layer = jitgen.ConvTranspose(weight, stride=2, padding=1, groups=groups, channels_last=last)
    results = []
    for threads, size, work in (1, 2**21, 2**31), (3, 2**19, 2**31), (2, 2**14, 2**19):
        monkeypatch.setattr("jitgen.runtime.machine.threads._requested", threads)
        monkeypatch.setattr(tuning, "SLICE_COST", work)
        block_bytes(size)
        results.append(layer(x))
    assert all(np.array_equal(result, results[0]) for result in results)
    first = np.moveaxis(x, -1, 1) if last else x
    expected = oracle.transposed(first, weight, stride=2, padding=[(1, 1)] * 2, groups=groups)
    assert_close(results[0], laid_out(expected, last))


@both_layouts
def test_backward_data(isa, guard, last):
    rng = np.random.default_rng([*isa.encode(), last])
    rank, channels = rng.integers(1, 4), rng.choice([(1, 5, 16), (37, 1, 1), (2, 9, 2)])
    groups, depth, columns = channels
    for _ in range(3):
        _, weight_shape, options = random_problem(rng, channels, rank)
        stride, dilation = options["stride"], options["dilation"]
        padding, kernel = rng.integers(0, 3, rank).tolist(), np.array(weight_shape[2:])
        size = (kernel - 1) * dilation + rng.integers(1, 6, rank)
        shape, weight = (2, groups * columns, *size.tolist()), normal(rng, *weight_shape)
        forward = (size + 2 * np.array(padding) - (kernel - 1) * dilation - 1) // stride + 1
        gradient = normal(rng, 2, groups * depth, *forward)
        arguments = stride, padding, dilation, groups
        expected = getattr(torch.nn.grad, f"conv{rank}d_input")(
            shape, oracle.as_float64(weight), oracle.as_float64(gradient), *arguments
        )
        expected, gradient = laid_out(expected.numpy(), last), guard(laid_out(gradient, last))
        result = jitgen.conv_backward_data(
            expected.shape, guard(weight), gradient, *arguments, channels_last=last
        )
        assert_close(result, expected)


@pytest.mark.parametrize(("padding", "expected"), [((0, 1), [1, 2, 5, 4]), ((1, 0), [2, 5, 4, 6])])
def test_asymmetric_padding_cuts_the_named_side(padding, expected):
    y = jitgen.conv_transpose([[[1, 2]]], [[[1, 2, 3]]], stride=2, padding=[padding])
    assert y.tolist() == [[expected]]


@both_layouts
def test_an_infinite_input_reaches_only_its_own_outputs(path, last):
    groups, depth, columns = oracle.CHANNELS[path][0]
    x, weight = np.ones((1, groups * depth, 9, 9)), np.ones((groups * depth, columns, 3, 2))
    x[0, :, 4, 8] = np.inf
    y = jitgen.conv_transpose(
        laid_out(x, last), weight, None, (2, 3), groups=groups, channels_last=last
    )
    expected = oracle.transposed(x, weight, stride=(2, 3), groups=groups)
    np.testing.assert_array_equal(y, laid_out(expected, last))


@both_layouts
def test_new_sizes_generate_no_code(last):
    rng = np.random.default_rng(0)
    weight = normal(rng, 8, 16, 4)
    jitgen.conv_transpose(
        laid_out(normal(rng, 1, 8, 2), last), weight, stride=2, channels_last=last
    )
    generated = jitgen.cache_info().generated
    for length in range(2, 2000, 37):
        x = laid_out(normal(rng, 1 + length % 3, 8, length), last)
        jitgen.conv_transpose(x, weight, stride=2, channels_last=last)
    assert jitgen.cache_info().generated == generated


@both_layouts
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((1, 64, 128_000), (64, 32, 4), {"stride": 2}),
        ((1, 256, 640, 64), (256, 8, 2, 2), {"stride": 2}),
        ((16, 64, 320, 32), (64, 3, 4, 4), {"stride": 2}),
        ((1, 256, 160, 160), (256, 16, 3, 3), {"dilation": 60}),
        ((1, 21, 16, 16), (21, 21, 64, 64), {"stride": 32}),
    ],
)
def test_scratch_stays_small(monkeypatch, x_shape, weight_shape, options, last):
    sizes, scratch = [], Steps.scratch
    monkeypatch.setattr("jitgen.runtime.machine.threads._requested", 1)
    monkeypatch.setattr(tuning, "cache_sizes", lambda: CacheSizes(2**15, 2**20, 2**24))
    monkeypatch.setattr(Steps, "run", lambda *_: None)
    monkeypatch.setattr(Steps, "scratch", lambda self, n: sizes.append(n) or scratch(self, n))
    x = np.empty((x_shape[0], *x_shape[2:], x_shape[1]) if last else x_shape, np.float32)
    jitgen.conv_transpose(x, np.zeros(weight_shape, np.float32), channels_last=last, **options)
    assert sizes[-1] < 3 * 2**20


@pytest.mark.fuzz
@both_layouts
@pytest.mark.parametrize("columns", [2, 16])
def test_offsets_past_two_gigabytes(columns, last):
    length = 2**29 // 16 + 1000
    x = np.zeros((1, length, 16) if last else (1, 16, length), np.float32)
    ending = np.moveaxis(x, -1, 1)[..., -50:] if last else x[..., -50:]
    rng = np.random.default_rng(0)
    ending[...], weight, stride = normal(rng, 1, 16, 50), normal(rng, 16, columns, 3), 16 // columns
    y = jitgen.conv_transpose(x, weight, stride=stride, channels_last=last)
    assert min(x.nbytes, y.nbytes) > 2**31
    expected = oracle.transposed(ending, weight, stride=stride)
    assert_close((np.moveaxis(y, -1, 1) if last else y)[..., -expected.shape[-1] :], expected)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [((1, 1, 2), (1, 1, 5000)), ((5, 3, 2, 3), (3, 2, 15, 15)), ((2, 4, 3, 3, 3), (4, 1, 7, 7, 7))],
)
def test_a_kernel_larger_than_the_input(guard, x_shape, weight_shape):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, *x_shape), normal(rng, *weight_shape)
    assert_close(jitgen.conv_transpose(guard(x), weight), oracle.transposed(x, weight))
