"""`accelerate(model, precision="high")`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from jitgen.interop import torch as jt
from tests.interop.torch.oracle import assert_same_passes, pair

pytestmark = pytest.mark.usefixtures("where_int16_pays")


def differ(one, other):
    """By more than float32's rounding."""
    return bool((one - other).abs().max() > 1e-5 * other.abs().max())


@pytest.mark.parametrize(
    ("name", "shape"), [("LSTM", (6, 8, 96)), ("GRU", (6, 8, 96)), ("GRUCell", (48, 96))]
)
def test_both_passes(name, shape):
    (module, exact), x = pair(name, 96, 96), torch.randn(shape)
    jt.accelerate(module, precision="high")
    assert_same_passes(module, exact, x, tolerance=3e-3)
    assert differ(module(x)[0], exact(x.double())[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_saved_and_compiled_models_keep_it():
    model, x = jt.accelerate(nn.GRU(96, 96), precision="high"), torch.randn(6, 8, 96)

    def passes(layer):
        leaf = x.clone().requires_grad_()
        y = layer(leaf)[0]
        return y, *torch.autograd.grad(y.sum(), leaf)

    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    for other in (
        pickle.loads(pickle.dumps(model)),
        torch.export.load(io.BytesIO(file.getvalue())).module(),
        torch.jit.trace(model, x),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    ):
        torch.testing.assert_close(passes(other), passes(model), rtol=0, atol=0)


@torch.no_grad()
def test_it_is_set_anew_and_restored():
    stock, x = nn.GRU(96, 96), torch.randn(6, 8, 96)
    model = jt.keep_packed_weights(jt.accelerate(copy.deepcopy(stock), precision="high"))
    y = model(x)[0]
    assert differ(y, stock(x)[0])
    assert torch.equal(model(x[:1, :1])[0], y[:1, :1])
    assert not differ(jt.accelerate(model)(x)[0], stock(x)[0])
    assert vars(jt.restore(model)).keys() == vars(stock).keys()
    with pytest.raises(ValueError, match="precision must be one of 'highest', 'high'; got 'low'"):
        jt.accelerate(model, precision="low")
    assert type(model) is nn.GRU
