"""Each post-op and its derived gradient, against PyTorch's own function in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from jitgen.expr.gradient import gradients
from jitgen.expr.graph import constant
from jitgen.expr.post_ops import BINARY, ELTWISE, OPERAND, VALUE
from tests.expr.running import evaluate

# With alpha and beta, where they are not the defaults.
ELTWISE_CASES = {
    ("relu", 0.25): lambda x: functional.leaky_relu(x, 0.25),
    ("linear", 2, 3): lambda x: 2 * x + 3,
    ("clip", -1, 2): lambda x: x.clamp(-1, 2),
    ("swish",): functional.silu,
    ("gelu",): functional.gelu,
    ("gelu_tanh",): lambda x: functional.gelu(x, approximate="tanh"),
    ("elu", 1.5): lambda x: functional.elu(x, 1.5),
    ("soft_relu", 2): lambda x: functional.softplus(x, 2),
    ("soft_relu", -1): functional.logsigmoid,
    ("mish",): functional.mish,
    ("hardsigmoid",): functional.hardsigmoid,
    ("hardswish",): functional.hardswish,
    **{("pow", 3, n): lambda x, n=n: 3 * x**n for n in (-1, 0, 0.5, 1, 2, 2.5, 3)},
    **{
        (name,): getattr(torch, name)
        for name in ("sigmoid", "tanh", "exp", "log", "sqrt", "square", "abs", "round")
    },
}
BINARY_CASES = {
    "min": torch.minimum,
    "max": torch.maximum,
    "prelu": lambda x, slopes: functional.prelu(x[None], slopes)[0],
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div")},
}
COMPARISONS = {"ge", "gt", "le", "lt", "eq", "ne"}

X = np.float32([*np.linspace(-8.05, 8.05, 100), 0, 25, -25, 200, -200, 1e12, -1e12])


def check(root, function, values):
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in values.values()]
    result = function(*tensors)
    expected = torch.stack([result, *torch.autograd.grad(result.sum(), tensors)]).detach().float()
    slopes = gradients([(root, constant(1))], [*values])
    got = evaluate([root, *(constant(0) if slope is None else slope for slope in slopes)], values)
    np.testing.assert_allclose(got, expected, 1e-5, 2e-6)


@pytest.mark.parametrize("case", ELTWISE_CASES, ids=str)
def test_eltwise(case):
    name, *arguments = case
    check(ELTWISE[name](VALUE, *arguments), ELTWISE_CASES[case], {VALUE: X})


@pytest.mark.parametrize("name", BINARY_CASES)
def test_binary(name):
    operand = np.float32(np.random.default_rng(0).uniform(-2, 2, X.size))
    check(BINARY[name](VALUE, OPERAND), BINARY_CASES[name], {VALUE: X, OPERAND: operand})


@pytest.mark.parametrize("name", sorted(COMPARISONS))
def test_a_comparison_has_no_gradient(name):
    seeds = [(BINARY[name](VALUE, OPERAND), constant(1))]
    assert gradients(seeds, [VALUE, OPERAND]) == [None, None]


def test_every_post_op_has_a_case():
    assert {name for name, *_ in ELTWISE_CASES} == set(ELTWISE)
    assert {*BINARY_CASES, *COMPARISONS} == set(BINARY)
