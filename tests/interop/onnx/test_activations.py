"""The recurrent nodes' `activations` and `input_forget`, against ONNX Runtime and float64."""

import numpy as np
import pytest
from onnx import helper

from tests.interop.onnx.models import (
    assert_same,
    assert_taken_and_right,
    model_of,
    recurrent,
    session_of,
    traced_run,
)

# Each function, and how many of alpha and beta it takes.
FUNCTIONS = {
    "Relu": (lambda x: np.maximum(x, 0), 0),
    "Tanh": (np.tanh, 0),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 0),
    "Affine": (lambda x, a, b: a * x + b, 2),
    "LeakyRelu": (lambda x, a=0.01: np.where(x < 0, a * x, x), 1),
    "ThresholdedRelu": (lambda x, a: np.where(x > a, x, 0), 1),
    "ScaledTanh": (lambda x, a, b: a * np.tanh(b * x), 2),
    "HardSigmoid": (lambda x, a=0.2, b=0.5: np.clip(a * x + b, 0, 1), 2),
    "Elu": (lambda x, a=1: np.where(x < 0, a * np.expm1(x), x), 1),
    "Softsign": (lambda x: x / (1 + np.abs(x)), 0),
    "Softplus": (lambda x: np.logaddexp(x, 0), 0),
}
COUNTS = {"RNN": 1, "GRU": 2, "LSTM": 3}


def functions_of(attributes):
    lists = [[*attributes.get(key, ())] for key in ("activation_alpha", "activation_beta")]
    for name in attributes["activations"]:
        function, count = FUNCTIONS[name]
        taken = [values.pop(0) for values in lists[:count] if values]
        yield lambda x, function=function, taken=taken: function(x, *taken)


def exact_step(kind, attributes, functions, x, h, c, w, r, bias, peephole):
    def clip(z):
        return np.clip(z, -attributes.get("clip", np.inf), attributes.get("clip", np.inf))

    (f, *others), (input_bias, hidden_bias) = functions, np.split(bias, 2)
    wx, uh = w @ x + input_bias, r @ h + hidden_bias
    if kind == "RNN":
        return f(clip(wx + uh)), c
    if kind == "GRU":
        update, reset, _ = np.split(f(clip(wx + uh)), 3)
        linear = attributes.get("linear_before_reset")
        recurrent = reset * uh[-len(h) :] if linear else (r @ (reset * h) + hidden_bias)[-len(h) :]
        return (1 - update) * others[0](clip(wx[-len(h) :] + recurrent)) + update * h, c
    (i, o, forget, g), (p_i, p_o, p_forget) = np.split(wx + uh, 4), np.split(peephole, 3)
    i = f(clip(i + p_i * c))
    forget = 1 - i if attributes.get("input_forget") else f(clip(forget + p_forget * c))
    c = forget * c + i * others[0](clip(g))
    return f(clip(o + p_o * c)) * others[1](c), c


def exact(kind, attributes, arrays):
    a = {name: array.astype(np.float64) for name, array in arrays.items()}
    (steps, rows, _), functions, count = a["X"].shape, [*functions_of(attributes)], COUNTS[kind]
    h, c = a["h"], a.get("c", a["h"].copy())
    y, peepholes = np.zeros((steps, *h.shape)), a.get("P", np.zeros((2, 3)))
    for d, row in np.ndindex(len(h), rows):
        own = kind, attributes, functions[d * count : (d + 1) * count]
        weights = a["W"][d], a["R"][d], a["B"][d], peepholes[d]
        length = int(a["lengths"][row]) if "lengths" in a else steps
        for t in range(length)[:: -1 if d or attributes.get("direction") == "reverse" else 1]:
            h[d, row], c[d, row] = exact_step(*own, a["X"][t, row], h[d, row], c[d, row], *weights)
            y[t, d, row] = h[d, row]
        if not length:
            h[d, row] = c[d, row] = 0
    return [result.astype(np.float32) for result in (y, h, c)[: 2 + (kind == "LSTM")]]


def check(kind, given="B h c P", **attributes):
    node, feeds, weights = recurrent(kind, given, (3, 3, 6, 9), **attributes)
    weights = {name: array / 2 for name, array in weights.items()}  # unbounded gates grow fast
    session = assert_taken_and_right(model_of([node], feeds, weights), feeds, tolerance=2e-5)
    for _ in range(3):  # a later run replays the first
        assert_same(session.run(None, feeds), exact(kind, attributes, feeds | weights))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function(name):
    check("RNN", activations=[name], activation_alpha=[0.3], activation_beta=[0.6])


@pytest.mark.parametrize("name", ["LeakyRelu", "HardSigmoid", "Elu"])
def test_default_alphas_and_betas(name):
    check("RNN", activations=[name], direction="reverse")


@pytest.mark.parametrize("given", ["B h c", "B lengths h c P"])
def test_input_forget(given):
    names = ["HardSigmoid", "Tanh", "Softsign"] * 2
    check("LSTM", given, activations=names, input_forget=1, direction="bidirectional")


def check_random_list(seed):
    rng, kind = np.random.default_rng(seed), [*COUNTS][seed % 3]
    attributes = {
        "activations": rng.choice([*FUNCTIONS], 2 * COUNTS[kind]).tolist(),
        "activation_alpha": rng.uniform(0.1, 0.9, 6).tolist(),
        "activation_beta": rng.uniform(0.1, 0.9, 6).tolist(),
        "clip": float(rng.choice([0.5, 100])),
    }
    if kind != "RNN":
        attributes["input_forget" if kind == "LSTM" else "linear_before_reset"] = seed // 6 % 2
    check(kind, "B h c P" + " lengths" * (seed % 2), direction="bidirectional", **attributes)


@pytest.mark.parametrize("seed", range(9))
def test_each_direction_has_its_own_list(seed):
    check_random_list(seed)


@pytest.mark.fuzz
@pytest.mark.parametrize("seed", range(9, 90))
def test_more_lists(seed):
    check_random_list(seed)


def test_two_lists_with_the_batch_first():
    attributes = {"activations": ["Sigmoid", "Elu", "HardSigmoid", "Tanh"]}
    node, feeds, weights = recurrent("GRU", direction="bidirectional", **attributes)
    y, h = exact("GRU", attributes, feeds | weights)
    node.attribute.append(helper.make_attribute("layout", 1))
    feeds = {name: array.swapaxes(0, 1) for name, array in feeds.items()}
    found = traced_run(session_of(model_of([node], feeds, weights)), feeds)
    assert_same(found, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)])
