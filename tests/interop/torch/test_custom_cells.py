"""`Recurrent`, against its cell's own function on float64 tensors."""

import copy
import io
import pickle

import numpy as np
import pytest
import scipy.special
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import jitgen
from jitgen.expr.numpy_functions import LOGICAL, ON_FLOATS
from jitgen.interop import torch as jt
from tests.interop.torch.oracle import assert_close, assert_same_passes, flat
from tests.processes import run_python
from tests.runtime.ops.rnn import custom_cells as cells
from tests.runtime.ops.rnn import oracle

INPUTS, UNITS = 5, 7
BOTH_WAYS = {"num_layers": 2, "bidirectional": True}
tracing = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


class Exact(nn.Module):
    def __init__(self, layer):
        super().__init__()
        options = {name: getattr(layer, name) for name in (*BOTH_WAYS, "bias")}
        self.described = jitgen.Recurrent(layer.cell, INPUTS, UNITS, **options)
        for name, parameter in layer.named_parameters():
            self.register_parameter(name, nn.Parameter(parameter.detach().double()))

    def forward(self, x, hx=None):
        layer, packed = self.described, isinstance(x, PackedSequence)
        x, lengths = pad_packed_sequence(x) if packed else (x, None)
        zeros = x.new_zeros(layer.num_layers * (1 + layer.bidirectional), x.shape[1], UNITS)
        states = flat(hx) or [zeros] * layer.cell.states
        y, finals = oracle.run(layer, dict(self.named_parameters()), x, states, lengths)
        y = y + sum(0 * tensor.sum() for tensor in (*self.parameters(), *states))
        return pack_padded_sequence(y, lengths, enforce_sorted=False) if packed else y, finals


def problem(name, *, packed=False, **options):
    layer = jt.Recurrent(getattr(cells, name), INPUTS, UNITS, **options)
    x, sweeps = torch.randn(4, 3, INPUTS), layer.num_layers * (1 + layer.bidirectional)
    states = tuple(0.5 + torch.rand(sweeps, 3, UNITS) for _ in range(layer.cell.states))
    x = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False) if packed else x
    return layer, Exact(layer), x, states if len(states) > 1 else states[0]


CASES = [
    ("light_gru", {}),
    ("slstm", BOTH_WAYS | {"packed": True}),
    ("indrnn", {"bias": False}),
    ("gapped", BOTH_WAYS),
    ("delay_line", {"packed": True}),
    ("memoryless", {}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_both_passes(name, options):
    layer, exact, x, hx = problem(name, **options)
    assert_same_passes(layer, exact, x, hx)
    assert_same_passes(layer, exact, x)
    with pytest.warns(UserWarning, match="PyTorch runs this Recurrent: .*float64"):
        doubles = tuple(state.double() for state in flat(hx))
        hx = doubles if len(doubles) > 1 else doubles[0]
        assert_same_passes(layer.double(), exact, x.double(), hx, tolerance=1e-12)


@pytest.mark.parametrize("shape", [(3, 4, INPUTS), (4, INPUTS)])
@pytest.mark.parametrize(("cell", "stock"), [(cells.gru, nn.GRU), (cells.lstm, nn.LSTM)])
def test_a_stock_cell_has_the_stock_modules_weights_and_dropout(cell, stock, shape):
    options = INPUTS, UNITS, 2, True, True, 0.5, True
    layer, exact = jt.Recurrent(cell, *options), (torch.manual_seed(0), stock(*options))[1]
    torch.testing.assert_close(layer.state_dict(), exact.state_dict(), rtol=0, atol=0)
    assert [len(own) for own in layer.all_weights] == [4] * 4
    assert_same_passes(layer, exact.double(), torch.randn(shape))


@tracing
def test_clip():
    def clipped_gru(wx, uh, h):
        r, u = (1 / (1 + np.exp(-np.clip(wx[n] + uh[n], -0.3, 0.3))) for n in (0, 1))
        return u * h + (1 - u) * np.tanh(np.clip(wx[2] + r * uh[2], -0.3, 0.3))

    layer, _, x, hx = problem("gru", clip=np.float64(0.3))
    written_out = jt.Recurrent(jitgen.cell(3)(clipped_gru), INPUTS, UNITS)
    written_out.load_state_dict(layer.state_dict())
    exact = Exact(written_out)
    assert_same_passes(layer, exact, x, hx)
    assert repr(layer) == "Recurrent(<cell gru>, 5, 7, clip=0.3)"
    for stored in pickle.loads(pickle.dumps(layer)), torch.jit.trace(layer, x):
        assert_close(stored(x), exact(x.double()))
    with pytest.warns(UserWarning, match="PyTorch runs this Recurrent"):
        assert_close(layer.double()(x.double()), exact(x.double()))
    with pytest.raises(ValueError, match="clip must be positive"):
        jt.Recurrent(cells.gru, 1, 1, clip=0)


def test_double_backward():
    layer, exact, x, hx = problem("gapped", bidirectional=True)

    def penalty_gradients(module, x, hx):
        y = module(x.requires_grad_(), hx)[0]
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*module.parameters()])

    expected = penalty_gradients(exact, x.double(), tuple(state.double() for state in hx))
    with pytest.warns(UserWarning, match="backward pass of this gapped: .*create_graph"):
        assert_close(penalty_gradients(layer, x, hx), expected)


@pytest.mark.filterwarnings("ignore:PyTorch runs")
@pytest.mark.parametrize("name", [*ON_FLOATS, *LOGICAL])
def test_pytorchs_operators_have_every_function_of_a_cell(name):
    function = getattr(np, name, None) or getattr(scipy.special, name)

    def equations(wx, uh, h):
        a, b, c = (wx[0] > 0, wx[1] > 0, None) if name in LOGICAL else wx
        return function(*(a, b, c)[: getattr(function, "nin", 3)]) * 1.0

    layer = jt.Recurrent(jitgen.cell(3)(equations), 3, 1, bias=False, dtype=torch.float64)
    nn.init.eye_(layer.weight_ih_l0)
    x = 2 * torch.randn(1, 40, 3, dtype=torch.float64)
    with np.errstate(invalid="ignore"):
        expected = equations(x[0].numpy().T, None, None)
    np.testing.assert_allclose(layer(x)[0].detach().flatten(), expected, 1e-12)


def test_low_precision():
    layer, exact, x, hx = problem("lstm")
    with torch.autocast("cpu"):
        assert layer(x)[0].dtype == torch.bfloat16
        assert_close(layer(x, hx), exact(x.double(), [state.double() for state in hx]), 0.03)
    assert_same_passes(layer.bfloat16(), exact, x.bfloat16(), tolerance=0.04)


def test_numpy_loads_the_state_dict():
    layer, exact, x, _ = problem("gapped", **BOTH_WAYS)
    exact.described.load_state_dict(layer.state_dict())
    with torch.no_grad():
        np.testing.assert_allclose(exact.described(x.numpy())[0], layer(x)[0], 0, 1e-6)


def test_compiling():
    torch.compiler.reset()
    layer, exact, x, hx = problem("slstm", bidirectional=True)
    module = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_passes(module, exact, x, hx)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_passes(module, exact, torch.randn(9, 3, INPUTS), hx)
    # Another cell with the same sizes, and then the form that PyTorch runs.
    for dtype in torch.float32, torch.float64:
        layer, exact, x, _ = problem("indrnn", dtype=dtype)
        with torch.no_grad():
            y = torch.compile(layer, fullgraph=True, backend="eager")(x[:2].to(dtype))
        assert_close(y, exact(x[:2].double()))


@pytest.mark.fuzz
def test_inductor():
    torch.compiler.reset()
    layer, exact, x, hx = problem("gapped")
    assert_same_passes(torch.compile(layer, fullgraph=True), exact, x, hx)


@tracing
def test_saved_models_load_where_the_cell_is_not_defined(tmp_path):
    layer, exact, x, hx = problem("gapped")
    exported, traced = torch.export.export(layer, (x, hx)), torch.jit.trace(layer, (x, hx))
    assert "jitgen.rnn" in exported.graph_module.code
    for module in exported.module(), traced:
        assert_same_passes(module, exact, x, hx)
    torch.export.save(exported, tmp_path / "exported.pt2")
    traced.save(tmp_path / "traced")
    torch.save((layer, (x, hx)), tmp_path / "pickled")
    source = f"""
        import os, warnings
        import torch
        import jitgen.interop.torch

        os.chdir({str(tmp_path)!r})
        warnings.simplefilter("ignore")
        layer, arguments = torch.load("pickled", weights_only=False)
        for module in layer, torch.jit.load("traced"), torch.export.load("exported.pt2").module():
            print(module(*arguments)[0].tolist())
    """
    assert run_python(source).splitlines() == [str(layer(x, hx)[0].tolist())] * 3


@tracing
def test_onnx_export_records_pytorchs_operators():
    import onnxruntime

    (layer, exact, x, _), file = problem("gapped"), io.BytesIO()
    torch.onnx.export(layer, (x,), file, input_names=["x"], dynamo=False)
    results = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close([*map(torch.from_numpy, results)], exact(x.double()))


def test_copies_and_printing():
    layer, _, x, hx = problem("slstm", num_layers=2)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(twin(x, hx), layer(x, hx), 0)
        assert repr(twin) == "Recurrent(<cell slstm>, 5, 7, num_layers=2)"


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"decorated with @jitgen\.cell"):
        jt.Recurrent(cells.sigmoid, 3, 3)
    with pytest.raises(ValueError, match="hidden_size"):
        jt.Recurrent(cells.gru, 3, 0)
    layer, _, x, hx = problem("slstm")
    for gradients in False, True:
        with torch.set_grad_enabled(gradients):
            for wrong in hx[0], hx[:3], (*hx, hx[0]):
                with pytest.raises(TypeError, match="hx of slstm must be a tuple of 4 states"):
                    layer(x, wrong)
            with pytest.raises(ValueError, match=r"hx\[3\] must have shape \(1, 3, 7\)"):
                layer(x, (*hx[:3], hx[3][:, :1]))
