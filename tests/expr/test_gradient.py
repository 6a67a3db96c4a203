"""Lowered graphs and their derivatives, against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch

from jitgen.dtypes import F32, F64, S32
from jitgen.expr import ops
from jitgen.expr.gradient import gradients
from jitgen.expr.graph import constant, variable
from jitgen.expr.rewrite import fuse_multiply_adds
from tests.expr.running import evaluate, in_torch

a, b, c, g = map(variable, "abcg")
ATTRIBUTES = {"clip": (0.3, 0.7), "relu": (0.25,), "swish": (1.5,)}
SHIFTS = {"absolute": -0.5, "relu": -0.5, "arccosh": 1}  # into the interesting range
STEPS = [
    lambda p, q: p + q,
    lambda p, q: p - q,
    lambda p, q: p * q,
    lambda p, q: -p / (q * q + 1),
    lambda p, q: ops.tanh(p) * q,
    lambda p, q: ops.gate_sigmoid(p - 0.5) + abs(q),
    lambda p, q: ops.where((a < 0.5) & ~(b > c), p, q * 2),
]


def check(root, rng, *, shift=0.0, rewrite=list, overlap=False):
    values = {node: np.float32(rng.uniform(0.05, 0.95, 37) + shift) for node in (a, b, c, g)}
    tensors = {node: torch.tensor(x, dtype=torch.float64) for node, x in values.items()}
    inputs = [tensors[node].requires_grad_() for node in (a, b, c)]
    expected = in_torch(root, tensors)
    slopes = torch.autograd.grad(expected, inputs, tensors[g], materialize_grads=True)
    derived = [constant(0) if d is None else d for d in gradients([(root, g)], [a, b, c])]
    got = evaluate(rewrite([root, *derived]), values, overlap=overlap)
    np.testing.assert_allclose(got, torch.stack([expected, *slopes]).detach(), 2e-5, 2e-6)


@pytest.mark.parametrize(
    "name", [op.name for op in ops.OPS.values() if op.derivative and op.name != "astype"]
)
def test_each_row_of_the_table(name):
    op = ops.OPS[name]
    operands = (a, b, c)[: op.operands] + ATTRIBUTES.get(name, ())
    root = ops.where(a < b, b, c) if name == "where" else op(*operands)
    check(root, np.random.default_rng(0), shift=SHIFTS.get(name, 0))


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs(isa, seed):
    rng, nodes = np.random.default_rng([seed, len(isa)]), [a, b, c]
    for _ in range(12):
        nodes.append(STEPS[rng.integers(len(STEPS))](nodes[-1], nodes[rng.integers(len(nodes))]))
    check(nodes[-1], rng, rewrite=fuse_multiply_adds if seed else list, overlap=seed > 1)


def test_a_gradient_goes_back_through_a_conversion_between_floats_only():
    wide = variable("wide", F64)
    assert gradients([(wide.astype(F32) * b, g)], [wide]) == [(g * b).astype(F64)]
    assert gradients([(a.astype(S32).astype(F32) * b, g)], [a]) == [None]


def test_an_inner_node_can_be_an_input_and_unused_inputs_have_no_gradient():
    inner = ops.exp(a)
    assert gradients([(inner * b, g)], [inner, a, c]) == [g * b, None, None]


def test_an_operation_without_a_derivative_is_refused_only_where_it_is_needed():
    truncated = a & ops.bits(0xFFFF0000, a.dtype)
    assert gradients([(truncated * b, g)], [b]) == [g * truncated]
    with pytest.raises(TypeError, match="bitwise_and has no derivative"):
        gradients([(truncated * b, g)], [a])


def test_bit_operations(isa):
    exponent = ((a.view(S32) >> 23) << 23).view(a.dtype)
    assert evaluate([exponent], {a: [0.3, 5.0, 1024.5]}).tolist() == [[0.25, 4, 1024]]
