"""`gru_lbr_bwd_postgemm` against float64 autograd."""

import string

import ml_dtypes
import numpy as np
import pytest
import torch

import jitgen
from examples import models
from jitgen.isa import isa_named
from jitgen.runtime.machine import threads, tuning

BFLOAT16 = ml_dtypes.bfloat16


def random_inputs(batch, hidden, dtype=np.float32, attention=False):
    rng = np.random.default_rng(hidden)
    gates = rng.uniform(0.02, 0.98, (batch, 3, hidden))
    gates[:, 2] = 2 * gates[:, 2] - 1
    grid, h_prev, d_layer, d_iter = rng.standard_normal((4, batch, hidden))
    inputs = [array.astype(dtype) for array in (gates, grid, h_prev)]
    inputs += [array.astype(np.float32) for array in (d_layer, d_iter)]
    return inputs + [rng.random(batch).astype(dtype)] * attention


def autograd(gates, grid, h_prev, d_layer, d_iter, attention=None):
    """Differentiate the forward step, from the pre-activations that give these gates."""
    attention = np.zeros(len(gates)) if attention is None else attention
    u, r, o = torch.as_tensor(gates.astype(np.float64)).unbind(1)
    grid, h_prev, a = (torch.tensor(x.astype(np.float64)) for x in (grid, h_prev, attention))
    z_u, z_r, x_o = u.logit(), r.logit(), o.atanh() - r * grid
    for leaf in z_u, z_r, x_o, grid, h_prev, a:
        leaf.requires_grad_()
    keep = (1 - a[:, None]) * z_u.sigmoid()
    h = keep * h_prev + (1 - keep) * (x_o + z_r.sigmoid() * grid).tanh()
    h.backward(torch.as_tensor(d_layer.astype(np.float64) + d_iter))
    d_gates, d_cell = (torch.stack([z_u.grad, z_r.grad, last.grad], 1) for last in (x_o, grid))
    return [tensor.numpy() for tensor in (d_gates, d_cell, h_prev.grad, a.grad)]


def assert_matches_autograd(result, inputs):
    dtype, hidden = inputs[0].dtype, inputs[0].shape[2]
    *expected, d_attention = autograd(*inputs)
    for actual, exact, kind in zip(result, expected, (dtype, dtype, np.float32)):
        assert (actual.dtype, actual.shape) == (kind, exact.shape)
        rtol = 2**-8 if kind == BFLOAT16 else 2e-6
        np.testing.assert_allclose(actual.astype(np.float64), exact, rtol=rtol, atol=1e-6)
    if len(inputs) == 5:
        assert result.d_attention is None
    else:
        assert result.d_attention.dtype == np.float32
        np.testing.assert_allclose(result.d_attention, d_attention, 1e-5, 1e-6 * hidden**0.5)


@pytest.mark.parametrize("attention", [False, True], ids=["plain", "attention"])
@pytest.mark.parametrize("tail", ["masked", "scalar"])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_every_tail(isa, guard, dtype, tail, attention, fuzz):
    lanes = isa_named(isa).vector_bytes // 4
    widths = [lanes * (rest % 4) + rest for rest in range(1, lanes)] + [lanes, 3 * lanes]
    for hidden in range(1, 71) if fuzz else widths:
        inputs = random_inputs(3, hidden, dtype, attention)
        assert_matches_autograd(jitgen.gru_lbr_bwd_postgemm(*map(guard, inputs), tail=tail), inputs)


def test_the_attention_gradient_is_the_true_one(isa):
    gates = np.float32([[[0.5], [0.5], [0]]])
    result = jitgen.gru_lbr_bwd_postgemm(gates, [[0]], [[1]], [[1]], [[0]], attention=[0])
    assert result.d_attention.tolist() == [-0.5]  # oneDNN's formula gives -0.125


def test_one_call_covers_any_batch_with_the_same_code():
    jitgen.gru_lbr_bwd_postgemm(*random_inputs(1, 37))
    generated = jitgen.cache_info().generated
    with jitgen.trace() as kernels:
        for batch in 2, 50:
            jitgen.gru_lbr_bwd_postgemm(*random_inputs(batch, 37))
    assert [kernel.name for kernel in kernels] == ["gru_lbr_bwd_postgemm"] * 2
    assert jitgen.cache_info().generated == generated


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_threads_and_parts_change_nothing(dtype, guard, monkeypatch):
    inputs = [guard(array) for array in random_inputs(401, 259, dtype, attention=True)]
    results = []
    for count, units_per_call in (1, 2**23), (3, 2**23), (2, 5000):
        monkeypatch.setattr(threads, "_requested", count)
        monkeypatch.setattr(tuning, "SLICE_COST", units_per_call * 2**10)
        results.append(jitgen.gru_lbr_bwd_postgemm(*inputs))
    assert_matches_autograd(results[0], inputs)
    assert len({b"".join(array.tobytes() for array in result) for result in results}) == 1


def test_ordinary_inputs_are_converted():
    gates, grid, h_prev, d_layer, d_iter = inputs = random_inputs(4, 19)
    backwards = np.ascontiguousarray(h_prev[::-1])[::-1]
    odd = np.asfortranarray(gates, np.float64), grid.tolist(), backwards, d_layer.astype(">f4")
    d_iter.flags.writeable = False
    assert_matches_autograd(jitgen.gru_lbr_bwd_postgemm(*odd, d_iter), inputs)


@pytest.mark.parametrize(("batch", "hidden"), [(0, 5), (2, 0)])
def test_empty_inputs(batch, hidden, guard):
    result = jitgen.gru_lbr_bwd_postgemm(*random_inputs(batch, hidden, attention=True))
    assert result.d_gates.shape == (batch, 3, hidden)
    assert result.d_attention.tolist() == [0] * batch


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("gates", np.ones((2, 4, 5)), ValueError),
        ("gates", np.ones((2, 15)), ValueError),
        ("gates", np.ones((2, 3, 5), int), TypeError),
        ("gates", np.ones((0, 3, 2**27), np.float32), ValueError),
        ("grid", np.ones((2, 6)), ValueError),
        ("h_prev", np.ones((2, 5), complex), TypeError),
        ("d_layer", None, TypeError),
        ("d_iter", np.ones(5), ValueError),
        ("attention", np.ones((2, 1)), ValueError),
        ("tail", "vector", ValueError),
    ],
)
def test_bad_arguments_are_refused_before_code_runs(name, value, error):
    good = dict(zip(["gates", "grid", "h_prev", "d_layer", "d_iter"], random_inputs(2, 5)))
    with jitgen.trace() as kernels, pytest.raises(error, match=f"^{name} "):
        jitgen.gru_lbr_bwd_postgemm(**good | {name: value})
    assert not kernels


@pytest.mark.linux
def test_backpropagation_through_the_g2p_encoder(isa):
    checkpoint = np.load(models.g2p_checkpoint())
    w, u, b_x, b_h = parameters = [checkpoint[f"enc_{n}"] for n in ("w_ih", "w_hh", "b_ih", "b_hh")]
    graphemes = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
    words = "generator", "assembler", "recurrent", "pronounce"
    x = checkpoint["enc_emb"][[[graphemes.index(g) for g in [*word, "</s>"]] for word in words]]
    x = x.swapaxes(0, 1)
    dy = np.random.default_rng(0).standard_normal((*x.shape[:2], u.shape[1]), np.float32)

    layer = torch.nn.GRU(w.shape[1], u.shape[1], dtype=torch.float64)
    layer.load_state_dict(dict(zip(layer.state_dict(), map(torch.as_tensor, parameters))))
    exact_x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    layer(exact_x)[0].backward(torch.as_tensor(dy).double())

    h, steps = np.zeros_like(dy[0]), []
    for x_t in x:
        x_r, x_u, x_o = np.split(x_t @ w.T + b_x, 3, axis=1)
        h_r, h_u, grid = np.split(h @ u.T + b_h, 3, axis=1)
        reset, update = (np.tanh(z / 2) / 2 + 0.5 for z in (x_r + h_r, x_u + h_u))
        candidate = np.tanh(x_o + reset * grid)
        steps.append((np.stack([update, reset, candidate], 1), grid, h))
        h = update * h + (1 - update) * candidate

    d_h, d_x = np.zeros_like(h), np.empty_like(x)
    d_w, d_u, d_b_x, d_b_h = gradients = [np.zeros_like(array) for array in parameters]
    for t in reversed(range(len(x))):
        result = jitgen.gru_lbr_bwd_postgemm(*steps[t], dy[t], d_h)
        # PyTorch keeps the reset gate first.
        d_gates, d_cell = (array[:, [1, 0, 2]].reshape(len(words), -1) for array in result[:2])
        d_x[t], d_h = d_gates @ w, d_cell @ u + result.d_h_prev
        d_w += d_gates.T @ x[t]
        d_u += d_cell.T @ steps[t][2]
        d_b_x += d_gates.sum(0)
        d_b_h += d_cell.sum(0)

    for actual, exact in zip([d_x, *gradients], [exact_x, *layer.parameters()], strict=True):
        assert abs(actual - exact.grad.numpy()).max() < 1e-4 * exact.grad.abs().max()
