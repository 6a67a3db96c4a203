"""Every cell and option, forward and backward, against float64 on every ISA level."""

import numpy as np
import pytest
import torch

import jitgen
from jitgen import AUGRU, GRU, LSTM, RNN
from tests.guard import SIDES, guard_allocations, guarded
from tests.runtime.ops.rnn.oracle import (
    Problem,
    as_tuple,
    assert_within,
    named_gradients,
    named_results,
)

BOTH, RESET_FIRST = {"bidirectional": True}, {"linear_before_reset": False}
SUMMED = BOTH | {"merge": "sum", "num_layers": 2}
# name: layer, inputs, units, options, steps, rows, unequal lengths
CASES = {
    "tanh": (RNN, 7, 130, {}, 3, 1, False),
    "relu": (RNN, 1, 7, {"nonlinearity": "relu", "negative_slope": -0.2, "clip": 1.0}, 4, 9, True),
    "back": (RNN, 17, 1, {"nonlinearity": "sigmoid", "reverse": True, "bias": False}, 4, 5, True),
    "lstm": (LSTM, 130, 36, {}, 3, 2, False),
    "lstm-all": (LSTM, 7, 17, {"proj_size": 7, "peephole": True, "clip": 0.8} | BOTH, 4, 5, True),
    "gru-deep": (GRU, 34, 17, {"num_layers": 3} | BOTH, 4, 7, True),
    "gru-reset-first": (GRU, 7, 7, {"clip": 0.9} | RESET_FIRST | SUMMED, 3, 3, True),
    "augru": (AUGRU, 36, 36, {"num_layers": 2, "mix_directions": False} | BOTH, 3, 3, True),
    "augru-dien": (AUGRU, 1, 17, {"convention": "dien"} | RESET_FIRST, 3, 13, False),
}


def check(problem, place=lambda array: array):
    layer, hx = problem.layer, problem.hx
    hx = tuple(map(place, hx)) if isinstance(hx, tuple) else place(hx)
    options = {name: place(value) for name, value in problem.options.items()}
    results = named_results(*layer(place(problem.x), hx, **options))
    assert_within(results, problem.expected(), 2e-5)
    outputs, pullback = layer.vjp(place(problem.x), hx, **options)
    assert_within(named_results(*outputs), results, 0)
    gradients = named_gradients(pullback(place(problem.dy), problem.d_h_n))
    assert_within(gradients, problem.expected(gradients=True), 1e-4, relative=True)


@pytest.mark.parametrize("case", CASES)
def test_cell_against_guard_pages(isa, case, monkeypatch):
    kind, inputs, units, options, steps, rows, ragged = CASES[case]
    for side in SIDES:
        guard_allocations(monkeypatch, side)
        problem = Problem(kind(inputs, units, rng=1, **options), steps, rows, ragged=ragged)
        check(problem, lambda array, side=side: guarded(array, side))


def random_problem(seed, sizes, **options):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kind, own = pick(
        (RNN, {"nonlinearity": pick("tanh", "relu", "sigmoid")}),
        (LSTM, {"proj_size": pick(0, pick(*sizes)), "peephole": pick(False, True)}),
        (GRU, {"linear_before_reset": pick(False, True)}),
        (AUGRU, {"linear_before_reset": pick(False, True), "convention": pick("onednn", "dien")}),
    )
    grid = pick({}, {"reverse": True}, BOTH, BOTH | {"merge": "sum"})
    grid |= {"mix_directions": pick(True, False), "bias": pick(True, True, False)}
    layer = kind(pick(*sizes), pick(*sizes), pick(1, 1, 2), rng=rng, **options, **own, **grid)
    return Problem(layer, pick(2, 3, 9), pick(1, 2, 3, 8, 29), ragged=pick(False, True), seed=seed)


@pytest.mark.fuzz
@pytest.mark.parametrize("seed", range(25))
def test_random_cells(isa, seed, guard):
    check(random_problem(seed, range(1, 71)), guard)


@pytest.mark.parametrize("seed", range(4))
def test_random_cells_with_threads(seed, two_threads):
    check(random_problem(seed, (64, 130, 200, 257)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("RNN", {}), ("GRU", {}), ("LSTM", {"proj_size": 5})],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_gate_order_and_stacking_are_pytorchs(kind, options):
    options |= {"num_layers": 2, "bidirectional": True, "batch_first": True}
    theirs, ours = getattr(torch.nn, kind)(6, 9, **options), getattr(jitgen, kind)(6, 9, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 5, 6, dtype=torch.float64, requires_grad=True)
    y, h_n = theirs.double()(x)
    outputs, pullback = ours.vjp(x.detach().numpy())
    expected = named_results(y.detach().numpy(), tuple(s.detach().numpy() for s in as_tuple(h_n)))
    assert_within(named_results(*outputs), expected, 2e-5)
    y.sum().backward()
    g = pullback(np.ones(y.shape))
    expected = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
    assert_within(g.params | {"x": g.input}, expected | {"x": x.grad.numpy()}, 1e-4, relative=True)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_one_layer_loads_a_pytorch_cell(kind):
    theirs, ours = getattr(torch.nn, f"{kind}Cell")(3, 5), getattr(jitgen, kind)(3, 5)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, dtype=torch.float64)
    expected = as_tuple(theirs.double()(x))[0].detach().numpy()
    np.testing.assert_allclose(ours(x.numpy()[None])[0][0], expected, 0, 2e-5)
    with pytest.raises(ValueError, match="weight_ih is not a parameter"):
        ours.load_state_dict(ours.state_dict() | theirs.state_dict())
    with pytest.raises(ValueError, match="weight_ih_l0 is missing"):
        getattr(jitgen, kind)(3, 5, 2).load_state_dict(theirs.state_dict())
