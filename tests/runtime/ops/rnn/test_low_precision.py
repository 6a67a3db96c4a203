"""bfloat16, float16 and int8 against float64 with the same roundings."""

import copy
import pickle

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import jitgen
from jitgen import AUGRU, GRU, LSTM, RNN
from tests.guard import guard_allocations, guarded
from tests.runtime.ops.rnn.oracle import (
    Problem,
    as_tuple,
    assert_within,
    named_gradients,
    named_results,
)

LAYERS = {
    "lstm": (LSTM, {"proj_size": 5, "peephole": True, "bidirectional": True}),
    "gru": (GRU, {"reverse": True}),
    "augru": (AUGRU, {"linear_before_reset": False, "bidirectional": True, "merge": "sum"}),
    "rnn": (RNN, {"num_layers": 2}),
}


def problem_of(name, dtype="float32"):
    kind, options = LAYERS[name]
    return Problem(kind(7, 17, rng=2, dtype=dtype, **options), 3, 4, ragged=True)


def to_bfloat16(values):
    return values.float().bfloat16().double()


class Bfloat16Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, operand, weights, bias):
        ctx.save_for_backward(to_bfloat16(operand), weights)
        return to_bfloat16(operand) @ weights.T + bias

    @staticmethod
    def backward(ctx, delta):
        (operand, weights), delta = ctx.saved_tensors, to_bfloat16(delta)
        return delta @ weights, delta.T @ operand, delta.sum(0)


def bfloat16_product(p, key, bias, operand, layer, name):
    return Bfloat16Product.apply(operand, p[key], bias)


def int8_product(p, key, bias, operand, layer, name):
    scale, shift = p[f"{name}_quantization_l{layer}"]
    low, high = (-128, 127) if p["activations_signed"] else (0, 255)
    codes = (operand.float() * scale.float() + shift.float()).round().clamp(low, high)
    return (codes.double() - shift) / scale @ (p[key] / p[f"{key}_scale"][:, None]).T + bias


def results(problem, x=None):
    x = guarded(problem.x if x is None else x, "back")
    return named_results(*problem.layer(x, problem.hx, **problem.options))


@pytest.mark.parametrize("name", LAYERS)
def test_bfloat16_forward_and_backward(isa, name, monkeypatch):
    guard_allocations(monkeypatch, "back")
    problem = problem_of(name, "bfloat16")
    outputs, pullback = problem.layer.vjp(problem.x, problem.hx, **problem.options)
    assert outputs[0].dtype == np.float32
    assert_within(named_results(*outputs), problem.expected(bfloat16_product), 2e-5)
    expected = problem.expected(bfloat16_product, gradients=True)
    gradients = named_gradients(pullback(problem.dy, problem.d_h_n))
    assert_within(gradients, expected, 1e-4, relative=True)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("name", ["lstm", "augru"])
def test_half_input_gives_the_float32_results_rounded_once(isa, name, dtype, monkeypatch):
    guard_allocations(monkeypatch, "back")
    problem = problem_of(name, dtype)
    problem.x = problem.x.astype(dtype).astype(np.float32)
    wide, narrow = results(problem), results(problem, problem.x.astype(dtype))
    assert_within(wide, problem.expected(*[bfloat16_product] * (dtype is bfloat16)), 2e-5)
    for key, value in narrow.items():
        assert value.dtype == dtype
        np.testing.assert_array_equal(value, wide[key].astype(dtype))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lstm", {}),
        ("gru", {"activations": "int8", "per_channel": False}),
        ("augru", {"scale": 40.0, "shift": 127.5}),
    ],
)
def test_int8(isa, name, options, monkeypatch):
    guard_allocations(monkeypatch, "back")
    problem = problem_of(name)
    exact = problem.expected()
    with jitgen.use_isa(jitgen.supported_isas()[0]):  # the same scales for every level
        calibration = {"calibration_input": problem.x, "hx": problem.hx} | problem.options
        problem.layer = problem.layer.quantize(
            **options, **{} if "scale" in options else calibration
        )
    assert_within(results(problem), problem.expected(int8_product), 2e-5)
    assert_within(results(problem), exact, 0.06)


@pytest.mark.parametrize("name", ["gru", "augru"])
@pytest.mark.parametrize("codes", [np.uint8, np.int8])
def test_quantised_input_and_output(name, codes):
    problem = problem_of(name)
    options = {"scale": 32.0, "shift": 128.0 * (codes is np.uint8), "activations": codes}

    def encode(values):
        limits = np.iinfo(codes)
        return np.rint(values * 32 + options["shift"]).clip(limits.min, limits.max).astype(codes)

    layer = problem.layer
    problem.layer = layer.quantize(**options)
    expected = results(problem)
    problem.layer = layer.quantize(**options, quantized_output=True)
    found = results(problem, encode(problem.x))
    assert found["y"].dtype == codes
    np.testing.assert_array_equal(found["y"], encode(expected["y"]))
    np.testing.assert_array_equal(found["h"], expected["h"])


def test_a_quantised_zero_state_is_zero():
    layer = jitgen.GRU(16, 16, rng=0).quantize(scale=63.0, shift=128.0)
    zero = np.full((1, 2, 16), 128, np.uint8)
    y, _ = layer(zero, zero)
    assert abs(y).max() < 0.2
    np.testing.assert_array_equal(y, layer(zero)[0])


@pytest.mark.parametrize("codes", [np.uint8, np.int8])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_quantised_h_is_on_its_layers_scale_and_c_is_not_quantised(codes, bidirectional):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 2, 4), np.float32)
    layer = jitgen.LSTM(4, 5, 2, bidirectional=bidirectional, rng=0).quantize(x, activations=codes)
    h, c = rng.integers(0, 128, (2, 2 + 2 * bidirectional, 2, 5)).astype(codes)
    pairs = [layer.state_dict()[f"hidden_quantization_l{index}"] for index in range(2)]
    scale, shift = np.repeat(pairs, 1 + bidirectional, axis=0).T[..., None, None]
    expected, _ = layer(x, ((h - shift) / scale, c.astype(np.float32)))
    np.testing.assert_array_equal(layer(x, (h, c))[0], expected)
    if not bidirectional:
        step = layer.stream(2)
        step.state = h, c
        np.testing.assert_array_equal([step(frame) for frame in x], expected)


def test_int8_sums_never_saturate(isa):
    layer = RNN(2, 1, nonlinearity="relu", bias=False)
    layer.load_state_dict({"weight_ih_l0": [[127, 127]], "weight_hh_l0": [[0]]})
    y, _ = layer.quantize(scale=1.0, shift=0.0)(np.array([[255, 255]], np.uint8))
    assert y.item() == 64770


def test_calibration_gives_input_and_state_their_own_scales():
    x = np.random.default_rng(0).uniform(0, 100, (9, 2, 4)).astype(np.float32)
    x[4:, 1] = np.nan
    stored = GRU(4, 3, rng=0).quantize(x, lengths=[9, 4]).state_dict()
    np.testing.assert_allclose(stored["input_quantization_l0"], [255 / np.nanmax(x), 0], 1e-6)
    assert stored["hidden_quantization_l0"][0] >= 127


def test_int8_layers_round_trip(tmp_path):
    problem = problem_of("lstm")
    small = problem.layer.quantize(problem.x, activations="int8", quantized_output=True)
    np.savez(tmp_path / "small.npz", **small.state_dict())
    loaded = LSTM(7, 17, dtype="int8", **LAYERS["lstm"][1])
    loaded.load_state_dict(tmp_path / "small.npz")
    expected = named_results(*small(problem.x))
    for twin in loaded, pickle.loads(pickle.dumps(small)), copy.deepcopy(small):
        assert_within(named_results(*twin(problem.x)), expected, 0)


def test_the_documented_int8_form_loads():
    layer = RNN(2, 1, nonlinearity="relu", bias=False, dtype="int8")
    layer.load_state_dict(
        {
            "format_version": 1,
            "activations_signed": 0,
            "quantized_output": 0,
            "weight_ih_l0": np.array([[100, -50]], np.int8),
            "weight_ih_l0_scale": [100.0],
            "weight_hh_l0": np.array([[4]], np.int8),
            "weight_hh_l0_scale": [8.0],
            "input_quantization_l0": [2.0, 10.0],
            "hidden_quantization_l0": [4.0, 0.0],
        }
    )
    y, _ = layer([[3.0, -2.0], [1.0, 0.0]])
    np.testing.assert_allclose(y, [[4], [3]], 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("kind", [GRU, LSTM])
def test_short_half_calls_equal_the_general_path(kind, dtype):
    layer, x = kind(5, 9, 2, dtype=dtype), np.linspace(-3, 3, 30).reshape(3, 2, 5).astype(dtype)
    _, hx = layer(x)
    short, general = named_results(*layer(x, hx)), named_results(*layer(x, hx, lengths=[3, 3]))
    assert all(value.dtype == dtype for value in short.values())
    assert_within(short, {name: value.astype(np.float64) for name, value in general.items()}, 0)


def test_low_precision_streams_carry_exact_states():
    for layer in LSTM(5, 9, dtype="float16"), GRU(5, 9).quantize(scale=50, shift=128):
        x = np.random.default_rng(0).standard_normal((6, 2, 5)).astype(np.float16)
        step, (y, h_n) = layer.stream(2), layer(x)
        np.testing.assert_array_equal([step(frame) for frame in x], y)
        np.testing.assert_array_equal(as_tuple(step.state)[0].astype(y.dtype), as_tuple(h_n)[0])


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda g, x: g.quantize(), TypeError, "either calibration_input, or scale"),
        (lambda g, x: g.quantize(x, scale=2), TypeError, "either calibration_input, or scale"),
        (lambda g, x: g.quantize(scale=0), ValueError, "scales positive"),
        (lambda g, x: g.quantize(x * np.nan), ValueError, "calibration_input must"),
        (lambda g, x: g.quantize(x[:0]), ValueError, "at least one step"),
        (lambda g, x: g.quantize(x, activations="int16"), ValueError, "activations must be one of"),
        (lambda g, x: g.quantize(x).quantize(x), TypeError, "int8 already"),
        (lambda g, x: g.quantize(x).vjp(x), TypeError, "int8 layer is for inference"),
        (lambda g, x: GRU(2, 3, dtype="float16").vjp(x), TypeError, "float16 layer is for infer"),
        (lambda g, x: g.load_state_dict(g.quantize(x).state_dict()), ValueError, "dtype='int8'"),
        (
            lambda g, x: (s := g.quantize(x)).load_state_dict(
                s.state_dict() | {"format_version": 2}
            ),
            ValueError,
            "format_version is 2",
        ),
    ],
)
def test_errors(act, error, message):
    with pytest.raises(error, match=message):
        act(GRU(2, 3), np.ones((4, 1, 2)))


@pytest.mark.parametrize("activations", ["uint8", "int8"])
@pytest.mark.parametrize("kind", [GRU, LSTM])
def test_a_quantized_final_state(kind, activations):
    layer = kind(7, 17, 2, bidirectional=True, rng=0)
    x = Problem(layer, 5, 3).x
    plain = layer.quantize(x, activations=activations)
    small = layer.quantize(x, activations=activations, quantized_state=True)
    loaded, stored = kind(7, 17, 2, bidirectional=True, dtype="int8"), small.state_dict()
    loaded.load_state_dict(stored)
    pairs = np.repeat([stored[f"hidden_quantization_l{n}"] for n in (0, 1)], 2, axis=0)
    limits = np.iinfo(activations)
    for options in {}, {}, {}, {"lengths": [2, 5, 0]}:  # the third call is replayed
        h, *c = as_tuple(plain(x, **options)[1])
        codes = [np.rint(part * scale + shift) for part, (scale, shift) in zip(h, pairs)]
        for each in small, loaded, pickle.loads(pickle.dumps(small)):
            found, *rest = as_tuple(each(x, **options)[1])
            assert found.dtype == activations
            np.testing.assert_array_equal(found, np.clip(codes, limits.min, limits.max))
            np.testing.assert_array_equal(rest, c)
    loaded.load_state_dict(plain.state_dict())
    assert as_tuple(loaded(x)[1])[0].dtype == np.float32


def test_an_lstm_resumes_exactly_from_a_quantized_state():
    x = np.random.default_rng(0).standard_normal((8, 7), np.float32)
    small = LSTM(7, 17, 2, rng=0).quantize(x, quantized_state=True)
    np.testing.assert_array_equal(small(x[3:], small(x[:3])[1])[0], small(x)[0][3:])


PER_ROW = np.linspace(100, 900, 68, dtype=np.float32)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (600, {"ih": 600, "hh": 600, "hr": 600}),
        (PER_ROW, {"ih": PER_ROW, "hh": PER_ROW}),
        ({"weight_hh_l0": PER_ROW, "weight_hr_l0": 64}, {"hh": PER_ROW, "hr": 64}),
    ],
)
def test_the_callers_weight_scales(given, expected):
    layer = LSTM(7, 17, proj_size=5, rng=0)
    problem = Problem(layer, 3, 4)
    problem.layer = layer.quantize(scale=40, shift=128, weight_scales=given)
    stored, automatic = problem.layer.state_dict(), layer.quantize(scale=40).state_dict()
    for part in "ih", "hh", "hr":
        name = f"weight_{part}_l0"
        scales = stored[f"{name}_scale"]
        np.testing.assert_array_equal(scales, expected.get(part, automatic[f"{name}_scale"]))
        codes = np.rint(layer.state_dict()[name] * scales[:, None])
        np.testing.assert_array_equal(stored[name], codes.clip(-128, 127))
    assert stored["weight_hh_l0"].min() == -128
    assert_within(results(problem), problem.expected(int8_product), 2e-5)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (0, ValueError, "weight_scales must be positive and finite"),
        (1e39, ValueError, "weight_scales must be positive and finite"),
        ([1, 2], ValueError, r"weight_scales must be a number or have shape \(15,\)"),
        ({"bias_ih_l0": 1}, ValueError, "may name weight_ih_l0, weight_hh_l0; got 'bias_ih_l0'"),
        ({"weight_ih_l0": "big"}, TypeError, r"weight_scales\['weight_ih_l0'\]"),
    ],
)
def test_bad_weight_scales_are_named(given, error, message):
    with pytest.raises(error, match=message):
        GRU(3, 5).quantize(scale=1, weight_scales=given)
