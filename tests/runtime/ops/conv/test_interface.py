"""Ordinary and bad arguments, and the life of a `ConvTranspose`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jitgen
from tests.runtime.ops.conv import oracle
from tests.runtime.ops.conv.oracle import assert_close, normal

RNG = np.random.default_rng(0)
X, WEIGHT, BIAS = normal(RNG, 2, 6, 5, 4), normal(RNG, 6, 10, 3, 2), normal(RNG, 10)
Y = oracle.transposed(X, WEIGHT, BIAS, stride=2)


def test_inputs_of_any_strides():
    misaligned = np.ndarray(X.shape, np.float32, np.empty(X.nbytes + 1, np.uint8), 1)
    misaligned[...] = X
    channels_inside = np.moveaxis(oracle.laid_out(X, True), -1, 1)
    for x in (
        np.asfortranarray(X),
        channels_inside,
        misaligned,
        X.repeat(2, 3)[..., ::2],
        X.tolist(),
    ):
        assert_close(jitgen.conv_transpose(x, np.asfortranarray(WEIGHT), BIAS.tolist(), 2), Y)
    y = jitgen.conv_transpose(np.moveaxis(X, 1, -1), WEIGHT, BIAS, 2, channels_last=True)
    assert_close(np.moveaxis(y, -1, 1), Y)


def test_no_batch_and_an_empty_batch():
    layer = jitgen.ConvTranspose(WEIGHT, BIAS, np.int64(2))
    assert_close(layer(X[1]), Y[1])
    assert_close(layer(X[:0]), Y[:0])
    gradient = jitgen.conv_backward_data(Y.shape[1:], WEIGHT, X[1], stride=(2,))
    assert_close(gradient + BIAS[:, None, None], Y[1])


def test_out_may_be_strided_or_overlap_any_input():
    memory = np.zeros((*Y.shape, 2), np.float32)
    assert_close(jitgen.conv_transpose(X, WEIGHT, BIAS, 2, out=memory[..., 0]), Y)
    assert not memory[..., 1].any()
    for index in range(3):
        out, arguments = np.empty(Y.shape, np.float32), [X, WEIGHT, BIAS]
        inside = out.ravel()[: arguments[index].size].reshape(arguments[index].shape)
        inside[...], arguments[index] = arguments[index], inside
        assert_close(jitgen.conv_transpose(*arguments, 2, out=out), Y)


def test_a_layer_keeps_its_own_parameters():
    weight, bias = WEIGHT.copy(), BIAS.copy()
    layer = jitgen.ConvTranspose(weight, bias, 2)
    weight[...] = bias[...] = 0
    assert_close(layer(X), Y)


def test_a_layer_follows_the_active_isa():
    layer = jitgen.ConvTranspose(WEIGHT, BIAS, 2)
    for isa in "sse41", jitgen.active_isa(), "sse41":
        with jitgen.use_isa(isa), jitgen.trace() as kernels:
            assert_close(layer(X), Y)
        assert {kernel.isa for kernel in kernels} == {isa}
    assert [kernel.name for kernel in kernels] == ["conv_transpose"]


def test_pickles_and_copies_hold_only_the_arguments():
    chain = [jitgen.Eltwise("relu"), jitgen.Binary("add", np.arange(6))]
    layer = jitgen.ConvTranspose(
        WEIGHT, BIAS, 2, [(1, 0), 1], post_ops=chain, scale=3, out_dtype=np.float16
    )
    unused = pickle.dumps(layer)
    expected = layer(X)
    assert pickle.dumps(layer) == unused
    assert b"jitgen." not in unused  # no private module
    for twin in pickle.loads(unused), copy.deepcopy(layer), copy.copy(layer):
        np.testing.assert_array_equal(twin(X), expected, strict=True)
    with pytest.raises(ValueError, match="saved in format 2"):
        layer.__setstate__(layer.__getstate__() | {"version": 2})


def test_threads_share_a_layer():
    layer = jitgen.ConvTranspose(WEIGHT, BIAS, 2)
    inputs = [normal(RNG, 1, 6, 20 + index, 60) for index in range(16)]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(layer, inputs * 4))
    expected = [oracle.transposed(x, WEIGHT, BIAS, stride=2) for x in inputs]
    for result, wanted in zip(results, expected * 4, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, "x must have 4 axes"),
        ({"x": X[:, :5]}, ValueError, "x must have 6 channels"),
        ({"x": X[..., :0]}, ValueError, "x must have at least one pixel"),
        ({"x": X.astype(complex)}, TypeError, "x must hold real"),
        ({"x": np.ma.array(X)}, TypeError, "x is a masked array"),
        ({"x": [[1], [2, 3]]}, ValueError, "x must be a rectangular"),
        ({"weight": WEIGHT[0, 0]}, ValueError, "weight must have two channel axes"),
        ({"weight": WEIGHT[:, :0]}, ValueError, "none of them empty"),
        ({"weight": None}, TypeError, "weight must hold real"),
        ({"bias": BIAS[1:]}, ValueError, r"bias must have shape \(10,\)"),
        ({"scale": BIAS[1:]}, ValueError, r"scale must have shape \(10,\)"),
        ({"stride": 0}, ValueError, "stride must be from 1"),
        ({"stride": 2.0}, TypeError, "stride must be an integer"),
        ({"stride": (1, 2, 3)}, ValueError, "stride must be an integer, or have one entry"),
        ({"stride": 2**16 + 1}, ValueError, "stride must be from 1 to 65536"),
        ({"dilation": 2**31 - 1}, ValueError, "too large"),
        ({"dilation": (1, 0)}, ValueError, "dilation must be from 1"),
        ({"padding": -1}, ValueError, "padding must be from 0"),
        ({"padding": "same"}, TypeError, "padding must be an integer"),
        ({"padding": [(1, 2, 3), 0]}, ValueError, "padding must be a pair"),
        ({"padding": 4}, ValueError, "padding .* leaves an output of size"),
        ({"output_padding": 2}, ValueError, "output_padding must be smaller"),
        ({"groups": 4}, ValueError, "groups must divide"),
        ({"groups": True}, TypeError, "groups must be an integer"),
        ({"channels_last": "no"}, TypeError, "channels_last must be True or False"),
        ({"out_dtype": np.float64}, TypeError, "out_dtype must be one of"),
        ({"out": []}, TypeError, "out must be a NumPy array"),
        ({"out": np.empty(Y.shape)}, TypeError, "out's dtype must be one of"),
        ({"out": np.empty(Y.shape, "f4"), "out_dtype": "f2"}, TypeError, "but out_dtype is"),
        ({"out": np.empty(Y.shape[1:], "f4")}, ValueError, "out must have shape"),
        ({"out": np.broadcast_to(np.float32(0), Y.shape)}, ValueError, "out is read-only"),
        ({"post_ops": [jitgen.Accumulate()]}, ValueError, "pass out="),
        ({"post_ops": [jitgen.Binary("add", BIAS)]}, ValueError, "does not broadcast"),
        (
            {"x": np.ones((1, 70_000, 1), "u1"), "weight": np.ones((70_000, 10, 1), "i1")},
            ValueError,
            "70000 int8 products",
        ),
    ],
)
def test_bad_arguments_are_named_before_any_code_runs(changes, error, message):
    with jitgen.trace() as kernels, pytest.raises(error, match=message):
        jitgen.conv_transpose(**{"x": X, "weight": WEIGHT, "bias": BIAS, "stride": 2, **changes})
    assert not kernels


@pytest.mark.parametrize(
    ("input_shape", "error", "message"),
    [
        (7, TypeError, "input_shape must be a sequence"),
        ((2, 10, 11.0, 8), TypeError, "input_shape must be an integer"),
        ((2, 9, 11, 8), ValueError, "input_shape must have 2 spatial axes and 10 channels"),
        ((10, 11), ValueError, "input_shape must have 2 spatial axes"),
        ((2, 10, 2, 8), ValueError, "smaller than the dilated kernel"),
        ((2, 10, 13, 8), ValueError, r"grad_output must have shape \(2, 6, 6, 4\)"),
        ((3, 10, 11, 8), ValueError, "grad_output must have shape"),
    ],
)
def test_bad_input_shapes_are_named(input_shape, error, message):
    with pytest.raises(error, match=message):
        jitgen.conv_backward_data(input_shape, WEIGHT, X, stride=2)
