"""The calls that PyTorch runs for jitgen's modules, and what the user is told."""

import copy
import io
import logging
import pickle
import warnings
from contextlib import contextmanager

import numpy as np
import onnxruntime
import pytest
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

import jitgen
from jitgen.benchmarks import torch_costs
from jitgen.interop import torch as jt
from jitgen.interop.torch import fallback
from jitgen.runtime.machine import cache
from tests.interop.torch.oracle import assert_close, flat, pair

INPUTS, UNITS = 5, 7
MODULES = {
    "RNN": ({"nonlinearity": "relu"}, (4, 3, INPUTS)),
    "GRU": ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (3, 4, INPUTS)),
    "LSTM": ({"proj_size": 3}, (4, 3, INPUTS)),
    "RNNCell": ({}, (3, INPUTS)),
    "GRUCell": ({"bias": False}, (INPUTS,)),
    "LSTMCell": ({}, (3, INPUTS)),
    "ConvTranspose1d": ({"kernel_size": 4, "stride": 2}, (2, INPUTS, 6)),
    "ConvTranspose2d": ({"kernel_size": 2}, (INPUTS, 3, 4)),
}
RECURRENT = [name for name in MODULES if "Conv" not in name]
every_module = pytest.mark.parametrize("name", MODULES)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def one_thread():
    """PyTorch's workers would spend these tests spinning between tiny operators."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def twins(name):
    """A stock module, its accelerated copy, and an input."""
    options, shape = MODULES[name]
    stock = getattr(nn, name)(INPUTS, UNITS, **options)
    return stock, jt.accelerate(copy.deepcopy(stock)), torch.randn(shape)


@contextmanager
def says(*reasons):
    """The block warns exactly once for each reason."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    said = [str(w.message) for w in caught if str(w.message).startswith("PyTorch runs")]
    assert len(said) == len(reasons), said
    assert all(reason in message for reason, message in zip(reasons, said)), said


def assert_equal(found, expected):
    torch.testing.assert_close(flat(found), flat(expected), rtol=0, atol=0)


def loss_of(module, *arguments):
    return sum(output.square().sum() for output in flat(module(*arguments)))


def gradients(module, *arguments):
    return torch.autograd.grad(loss_of(module, *arguments), list(module.parameters()))


@every_module
def test_float64_and_back(name):
    stock, module, x = twins(name)
    with says(f"this {name}: its input has dtype torch.float64"):
        assert_equal(module.double()(x.double()), stock.double()(x.double()))
        assert_equal(gradients(module, x.double()), gradients(stock, x.double()))
    with jitgen.trace() as kernels:
        assert_close(module.float()(x), stock(x.double()))
    assert kernels


@every_module
def test_another_device(name, caplog):
    stock, module, x = twins(name)
    with caplog.at_level(logging.INFO, "jitgen"), says():
        found = flat(module.to("meta")(x.to("meta")))
    assert [(y.shape, y.is_meta) for y in found] == [(y.shape, True) for y in flat(stock(x))]
    assert f"PyTorch runs this {name}: it is on the meta device" in caplog.messages


@pytest.mark.parametrize("name", RECURRENT)
def test_float16_training(name):
    stock, module, x = twins(name)
    with says("no float16 gradients"):
        assert_equal(gradients(module.half(), x.half()), gradients(stock.half(), x.half()))


def test_sizes_past_the_limits():
    layer, exact = pair("RNN", 2**16 + 1, 1)
    x = torch.randn(2, 1, layer.input_size) / 2**8
    with says("input_size"), torch.no_grad():
        assert_close([layer(x), layer(x)], [exact(x.double())] * 2, 1e-4)


@every_module
def test_transforms_and_forward_mode(name):
    stock, module, x = twins(name)

    def derivatives(module):
        def loss(weights):
            return loss_of(lambda x: torch.func.functional_call(module, weights, x), x)

        slopes = torch.func.grad(loss)(dict(module.named_parameters()))
        with torch.no_grad(), forward_ad.dual_level():
            dual = loss_of(module, forward_ad.make_dual(x, x.cos()))
            return [*slopes.values(), forward_ad.unpack_dual(dual).tangent]

    with says("torch.func", "forward-mode"):
        assert_equal(derivatives(module), derivatives(stock))
    assert_close(module(x), stock(x))


@pytest.mark.parametrize("name", ["GRUCell", "ConvTranspose2d"])
def test_vmap(name):
    stock, module, x = twins(name)
    batch = torch.stack([x, -x])
    with says("torch.func"):
        assert_equal(torch.vmap(module)(batch), torch.vmap(stock)(batch))


def penalty_gradients(module, x, *others):
    data = flat(x)[0].detach().to(next(module.parameters()).dtype).requires_grad_()
    x = x._replace(data=data) if isinstance(x, PackedSequence) else data
    (slope,) = torch.autograd.grad(loss_of(module, x, *others), data, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), [data, *module.parameters()])


@pytest.mark.parametrize("name", RECURRENT)
def test_gradient_penalties(name):
    stock, module, x = twins(name)
    inputs = (
        [x]
        if "Cell" in name
        else [x, pack_padded_sequence(x, [1, 3, 2, 3][: x.shape[1]], False, False)]
    )
    with says("no double backward"):
        for each in inputs:
            assert_close(penalty_gradients(module, each), penalty_gradients(stock.double(), each))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 2, "bidirectional": True},
        {"convention": "dien", "linear_before_reset": False, "bias": False},
    ],
)
def test_pytorchs_operators_stand_in_for_an_augru(options, packed):
    layer, x, scores = (
        jt.AUGRU(INPUTS, UNITS, **options),
        torch.randn(4, 3, INPUTS),
        torch.rand(4, 3),
    )
    exact = copy.deepcopy(layer).double()
    if packed:
        x, scores = (pack_padded_sequence(t, [2, 4, 1], enforce_sorted=False) for t in (x, scores))
    with says("float64", "no double backward"):
        assert_close(gradients(layer, x, None, scores), gradients(exact, x.double(), None, scores))
        assert_close(*[penalty_gradients(module, x, None, scores) for module in (layer, exact)])


def test_batched_gradients():
    stock, module, x = twins("GRU")
    jacobian = torch.autograd.functional.jacobian
    with says("no batched gradients"):
        assert_close(jacobian(module, x, vectorize=True), jacobian(stock.double(), x.double()))


def test_an_input_may_be_overwritten_before_backward():
    stock, module, x = twins("GRU")
    expected, loss = gradients(stock.double(), x.double()), loss_of(module, x)
    x.zero_()
    assert_close(torch.autograd.grad(loss, list(module.parameters()), retain_graph=True), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, list(module.parameters()), create_graph=True)


@every_module
def test_flops_are_counted(name):
    stock, module, x = twins(name)
    counts = []
    for each in (module, stock):
        with FlopCounterMode(display=False) as counter:
            loss_of(each, x).backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.cell = nn.LSTM(INPUTS, UNITS), nn.GRUCell(UNITS, 4)
        self.up = nn.ConvTranspose1d(3, 2, 4, 2)

    def forward(self, x):
        return self.up(self.cell(self.layer(x)[0][-1])[None])


def models():
    stock = Model()
    return stock, jt.accelerate(copy.deepcopy(stock)), torch.randn(4, 3, INPUTS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore:Exporting a model")
@pytest.mark.parametrize("restored", [False, True])
def test_onnx_export(restored):
    stock, model, x = models()
    loss_of(model, x).backward()
    file = io.BytesIO()
    torch.onnx.export(
        jt.restore(model) if restored else model, (x,), file, input_names=["x"], dynamo=False
    )
    (y,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": (-x).numpy()})
    assert_close(torch.from_numpy(y), stock.double()(-x.double()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per")
def test_dynamic_quantization_after_restore():
    stock, model, x = models()
    quantized = [torch.ao.quantization.quantize_dynamic(m) for m in (jt.restore(model), stock)]
    assert type(quantized[0].layer) is torch.ao.nn.quantized.dynamic.LSTM
    assert_equal(*[each(x) for each in quantized])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_and_symbolic_tracing():
    stock, model, x = models()
    traced = fx.symbolic_trace(model)
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == [
        "layer",
        "cell",
        "up",
    ]
    assert_equal(traced(x), model(x))
    with says(*["it is scripted"] * 3):
        assert_equal(torch.jit.script(model)(x), stock(x))


@pytest.mark.parametrize("cost_rule", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(("fault", "released"), [("width", ValueError), ("dtype", TypeError)])
@every_module
def test_errors_have_the_types_of_both_libraries(name, fault, released, gradients):
    stock, module, x = twins(name)
    x = x.double() if fault == "dtype" else x.repeat_interleave(2, MODULES[name][1].index(INPUTS))
    with pytest.raises((RuntimeError, ValueError)) as expected:
        stock(x)
    with torch.set_grad_enabled(gradients), pytest.raises(released) as found:
        module(x)
    for error in (found.value, pickle.loads(pickle.dumps(found.value))):
        assert isinstance(error, released) and isinstance(error, expected.type)
        assert str(error).startswith("input") and str(expected.value) in str(error)


def test_a_process_that_may_not_map_code_tries_once(monkeypatch):
    stock, module, x = twins("GRU")
    attempts = []

    def refuse(*arguments):
        attempts.append(arguments)
        raise PermissionError("executable memory is forbidden")

    monkeypatch.setattr(fallback, "_barred", [])
    monkeypatch.setattr(cache, "load", refuse)
    with says("executable memory is forbidden"), jitgen.use_isa("sse41"):
        assert_equal([module(x), module(x)], [stock(x)] * 2)
    assert len(attempts) == 1


@pytest.mark.parametrize(
    ("make", "shape", "training", "taken"),
    [
        (lambda: nn.LSTMCell(64, 64), (32, 64), True, False),
        (lambda: nn.LSTMCell(64, 64), (32, 64), False, True),
        (lambda: nn.GRUCell(16, 16), (256, 16), False, True),
        (lambda: nn.GRUCell(16, 16).bfloat16(), (1, 16), False, False),
        (lambda: nn.GRU(16, 16), (1, 8, 16), True, False),
        (lambda: nn.GRU(16, 16, batch_first=True), (1, 8, 16), True, True),
        (lambda: nn.GRU(16, 16), (1, 8, 16), False, True),
        (lambda: nn.LSTM(16, 16), (10, 2, 16), True, False),
        (lambda: nn.LSTM(16, 16), (100, 2, 16), True, True),
        (lambda: nn.ConvTranspose1d(514, 1, 1024, 256), (1, 514, 75), True, False),
        (lambda: nn.ConvTranspose1d(514, 1, 1024, 256), (1, 514, 75), False, True),
        (lambda: nn.ConvTranspose1d(4, 4, 4, 2), (1, 4, 8), False, False),
    ],
)
@pytest.mark.parametrize("cost_rule", [True])
def test_small_calls_go_to_pytorch(make, shape, training, taken):
    stock = make()
    module, x = jt.accelerate(copy.deepcopy(stock)), torch.randn(shape).to(next(stock.parameters()))
    reasons = [] if taken else ["would be slower"]
    with torch.set_grad_enabled(training), says(*reasons), jitgen.trace() as kernels:
        for _ in range(2):
            assert_close(module(x), stock(x))
    assert bool(kernels) == taken


@pytest.mark.parametrize("cost_rule", [True])
def test_a_small_call_is_still_checked():
    layer = jt.LSTM(INPUTS, UNITS)
    with pytest.raises(ValueError, match="batch_sizes must not increase"):
        layer(PackedSequence(torch.zeros(3, INPUTS), torch.tensor([2, 2])))
    assert layer(torch.zeros(0, 3, INPUTS))[0].shape == (0, 3, UNITS)  # which PyTorch refuses


@pytest.mark.parametrize("cost_rule", [True])
def test_the_rules_benchmark_says_who_ran_each_case(monkeypatch):
    monkeypatch.setattr(torch_costs, "time_round", lambda *_: 1e-6)
    cell = [case for case in torch_costs.cases() if "LSTMCell(32, 32) on (1," in str(case)]
    assert [torch_costs.measure(case).split()[3] for case in cell] == ["jitgen", "PyTorch"]


@pytest.mark.parametrize("cost_rule", [True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RNNCell", {"nonlinearity": "relu"}),
        ("GRUCell", {"bias": False}),
        ("LSTMCell", {}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
        ("GRU", {"batch_first": True, "num_layers": 2}),
        ("LSTM", {"bias": False}),
    ],
)
def test_small_training_calls_give_the_stock_bits_and_errors(name, options):
    stock = getattr(nn, name)(INPUTS, UNITS, **options)
    module = jt.accelerate(copy.deepcopy(stock))
    x = torch.randn((3, INPUTS) if "Cell" in name else (2, 3, INPUTS))
    hx = stock(x) if "Cell" in name else stock(x)[1]
    with says("would be slower"):
        assert_equal([module(x), module(x, hx)], [stock(x), stock(x, hx)])
    for cut in np.s_[..., :1, :], np.s_[..., :1], np.s_[None]:
        wrong = (hx[0], hx[1][cut]) if "LSTM" in name else hx[cut]
        with pytest.raises(ValueError, match="must have shape"):
            module(x, wrong)
