"""Which weights a call reads, and when it packs them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import jitgen
from jitgen.interop import torch as jt
from jitgen.interop.torch import packed
from tests.interop.torch.oracle import assert_close, assert_same_passes, flat, pair

CALLS = [
    ("GRU", (8, 32), (1, 1, 8)),
    ("GRU", (8, 32), (40, 30, 8)),
    ("LSTMCell", (64, 64), (100, 64)),
    ("ConvTranspose1d", (8, 4, 4, 2), (2, 8, 9)),
]


class ThroughData(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad.sign(), alpha=0.1)


def packs(module, exact, x):
    """Whether a call without gradients packs weights. Its results must follow them either way."""
    exact.load_state_dict(module.state_dict())
    with torch.no_grad(), jitgen.trace() as kernels:
        assert_close(module(x), exact(x.double()))
    return any("pack" in kernel.name for kernel in kernels)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    "optimiser",
    [
        lambda parameters: torch.optim.Adam(parameters, 0.1, fused=True),
        lambda parameters: torch.optim.SGD(parameters, 0.01, foreach=True),
        ThroughData,
    ],
)
@pytest.mark.parametrize(("name", "sizes", "shape"), CALLS)
def test_packed_weights_follow_every_optimiser(name, sizes, shape, optimiser, keep):
    (module, exact), x = pair(name, *sizes), torch.randn(shape)
    optimiser = optimiser(jt.keep_packed_weights(module, keep).parameters())
    for _ in range(3):
        packs(module, exact, x)
        assert not packs(module, exact, x)
        flat(module(x))[0].square().mean().backward()
        optimiser.step()


@pytest.mark.parametrize(("name", "sizes", "shape"), CALLS[1:])
def test_a_default_call_packs_only_after_a_change(name, sizes, shape, monkeypatch):
    (module, exact), x = pair(name, *sizes), torch.randn(shape)
    for parameter in module.parameters():
        parameter.detach().numpy().flat[-1] += 1
        assert [packs(module, exact, x), packs(module, exact, x)] == [True, False]
    monkeypatch.setattr(packed, "MOST_COMPARED_BYTES", 100)
    assert packs(module, exact, x)


def test_kept_weights_follow_a_parametrization():
    module, exact = map(parametrizations.weight_norm, pair("ConvTranspose1d", 8, 4, 4, 2))
    jt.keep_packed_weights(module)
    x = torch.randn(2, 8, 9)
    for _ in range(3):
        module.parametrizations.weight.original0.data.mul_(2)
        assert [packs(module, exact, x), packs(module, exact, x)] == [True, False]


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 8), (40, 30, 8)])
def test_flat_weights_are_read_as_pytorch_reads_them(shape, keep):
    (layer, exact), x = pair("GRU", 8, 32), torch.randn(shape)
    packs(jt.keep_packed_weights(layer, keep), exact, x)
    dropped = nn.functional.dropout(layer.weight_hh_l0.detach(), 0.5)
    layer._flat_weights[1], exact._flat_weights[1] = dropped, dropped.double()
    packs(layer, exact, x)
    assert_close(layer(x), exact(x.double()))
    for module in (layer, exact):
        module.bias_hh_l0 = nn.Parameter(torch.ones_like(module.bias_hh_l0))
    assert_same_passes(layer, exact, x)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_cell_reads_biases_that_were_added_later(gradients):
    (cell, exact), x = pair("GRUCell", 8, 32, bias=False), torch.randn(3, 8)
    for module in (cell, exact):
        module.bias_ih = module.bias_hh = nn.Parameter(torch.ones_like(module.weight_ih[:, 0]))
    with torch.set_grad_enabled(gradients):
        assert_close(cell(x), exact(x.double()))
