"""The custom operators, and the modules under torch.compile and the other tracers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from jitgen.interop import torch as jt
from jitgen.interop.torch import operators
from tests.interop.torch.oracle import assert_close, assert_same_passes, pair
from tests.processes import run_python

INPUTS, UNITS = 5, 7


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def compiled(module, backend="aot_eager", **options):
    return torch.compile(module, fullgraph=True, backend=backend, **options)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_opcheck_of_the_recurrent_operators():
    layer = jt.LSTM(INPUTS, UNITS)
    parameters, stack = list(layer.parameters()), operators._options(layer._stack())
    states = [leaf(1, 3, UNITS), leaf(1, 3, UNITS)]
    arguments = leaf(4, 3, INPUTS), states, parameters, None, None, True, *stack
    torch.library.opcheck(torch.ops.jitgen.rnn, arguments)

    with torch.no_grad():
        y, h, _, workspace = torch.ops.jitgen.rnn(*arguments)
    arguments = workspace, [p.detach() for p in parameters], None, y, [h, None], True, *stack
    torch.library.opcheck(torch.ops.jitgen.rnn_backward, arguments)


def test_opcheck_of_packed_attention():
    layer = jt.AUGRU(INPUTS, UNITS)
    tensors = leaf(6, INPUTS), [], list(layer.parameters()), leaf(6), torch.tensor([3, 2, 1])
    stack = operators._options(layer._stack())
    torch.library.opcheck(torch.ops.jitgen.rnn, (*tensors, True, *stack))


@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck_of_the_convolution(channels_last):
    tensors = leaf(2, 4, 5, 4), leaf(4, 3, 3, 2), leaf(6)
    options = [2, 3], [0, 0], [1, 1], 2, [1, 1], channels_last
    torch.library.opcheck(torch.ops.jitgen.conv_transpose, (*tensors, *options))
    tensors = leaf(2, 4, 5, 4), leaf(6, 2, 3, 2), leaf(6)
    options = [2, 1], [1, 0], [0, 0], 2, [1, 1], channels_last
    torch.library.opcheck(torch.ops.jitgen.conv, (*tensors, *options))


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("LSTM", {"num_layers": 2, "batch_first": True, "dropout": 0.5}, (3, 4, INPUTS)),
        ("RNN", {}, (4, INPUTS)),
        ("GRUCell", {}, (3, INPUTS)),
        ("ConvTranspose1d", {"kernel_size": 4, "stride": 2}, (2, INPUTS, 6)),
        ("Conv1d", {"kernel_size": 3, "stride": 2, "padding": 1}, (2, INPUTS, 6)),
    ],
)
def test_whole_graph(name, options, shape):
    module, exact = pair(name, INPUTS, UNITS, **options)
    assert_same_passes(compiled(module), exact, torch.randn(shape))


def test_new_lengths_and_batches_compile_nothing():
    layer, exact = pair("GRU", INPUTS, UNITS)
    module = compiled(layer, dynamic=True)
    for steps, rows in ((4, 3), (9, 2), (6, 8)):
        x, h = torch.randn(steps, rows, INPUTS), torch.randn(1, rows, UNITS)
        with torch.compiler.set_stance("default" if steps == 4 else "fail_on_recompile"):
            assert_same_passes(module, exact, x, h)


def test_packed_sequences():
    layer, exact = pair("GRU", INPUTS, UNITS)
    x = pack_padded_sequence(torch.randn(4, 3, INPUTS), [2, 4, 1], enforce_sorted=False)
    assert_same_passes(compiled(layer), exact, x)
    assert_same_passes(compiled(layer), exact, x, torch.randn(1, 3, UNITS))


def test_stock_layers_compile_as_before():
    layer, x = nn.LSTM(INPUTS, UNITS), torch.randn(4, 3, INPUTS)
    assert_close(torch.compile(layer, backend="aot_eager")(x), layer(x))
    assert not torch._dynamo.config.allow_rnn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(INPUTS, UNITS, batch_first=True)
        self.up = nn.ConvTranspose1d(UNITS, 2, 4, 2)

    def forward(self, x):
        return self.up(self.layer(x)[0].transpose(1, 2))


def forecasters():
    model, exact = jt.accelerate(Forecaster()), Forecaster().double()
    exact.load_state_dict(model.state_dict())
    return model, exact, torch.randn(3, 4, INPUTS)


@pytest.mark.fuzz
def test_inductor():
    model, exact, x = forecasters()
    assert_same_passes(compiled(model, "inductor", dynamic=True), exact, x)


def test_compiled_inference_on_another_thread_sees_new_weights():
    model, exact, x = forecasters()
    module = torch.inference_mode()(compiled(model))
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            assert_close(pool.submit(module, x).result(), exact(x.double()))
            for changed in (model, exact):
                changed.layer.weight_hh_l0.data.mul_(2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_export_and_tracing_record_the_operators():
    model, exact, x = forecasters()
    exported = torch.export.export(model, (x,))
    assert "jitgen.rnn" in exported.graph_module.code
    other = torch.randn_like(x)
    assert_close(exported.module()(other), exact(other.double()))
    with torch.no_grad():
        assert_close(torch.jit.trace(model, x)(other), exact(other.double()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize(("name", "leading"), [("GRU", (4,)), ("LSTMCell", ())])
def test_a_trace_from_either_grad_mode_trains_on_another_batch(name, leading, gradients):
    module, exact = pair(name, 3, 5)
    with torch.set_grad_enabled(gradients):
        traced = torch.jit.trace(module, torch.randn(*leading, 2, 3))
    assert_same_passes(traced, exact, torch.randn(*leading, 7, 3))


def test_an_export_without_gradients_still_trains():
    (layer, exact), x = pair("GRU", 3, 5), torch.randn(4, 2, 3)
    with torch.no_grad():
        exported = torch.export.export(layer, (x,)).module()
    with pytest.warns(UserWarning, match="backward pass of this GRU: .* without gradients"):
        assert_same_passes(exported, exact, x)


OPTIONS = (
    "str kind, int input_size, int hidden_size, int num_layers, bool bias, bool bidirectional, "
    "int proj_size, str nonlinearity, bool linear_before_reset, str convention"
)
RELEASED_SCHEMAS = {
    "rnn": (
        "(Tensor input, Tensor[] states, Tensor[] parameters, Tensor? attention, "
        f"Tensor? batch_sizes, bool training, {OPTIONS}) -> Tensor[]"
    ),
    "rnn_backward": (
        "(Tensor workspace, Tensor[] parameters, Tensor? batch_sizes, Tensor d_output, "
        f"Tensor?[] d_finals, bool input_gradient, {OPTIONS}) -> Tensor[]"
    ),
    "conv_transpose": (
        "(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[] padding, "
        "SymInt[] output_padding, SymInt groups, SymInt[] dilation, bool channels_last) -> Tensor"
    ),
}


@pytest.mark.parametrize("name", RELEASED_SCHEMAS)
def test_the_schemas_are_those_that_saved_programs_name(name):
    schema = getattr(torch.ops.jitgen, name).default._schema
    assert str(schema) == f"jitgen::{name}{RELEASED_SCHEMAS[name]}"


def test_modules_that_pytorch_runs_compile():
    x = torch.randn(4, 3, INPUTS, dtype=torch.float64)
    layer, exact = pair("LSTM", INPUTS, UNITS, dtype=torch.float64)
    with pytest.warns(UserWarning, match="float64"):
        layer(x)
    assert_same_passes(torch.compile(layer, backend="aot_eager"), exact, x)
    cell, exact = pair("GRUCell", INPUTS, UNITS, dtype=torch.float64)
    assert_same_passes(compiled(cell), exact, x[0])


def test_dynamo_is_neither_imported_nor_needed():
    output = run_python("""
        import sys
        import torch
        from jitgen.interop.torch import GRU, dynamo, layers

        layer, x = GRU(3, 5), torch.randn(9, 2, 3)
        y = layer(x)[0]
        y.sum().backward()
        print("torch._dynamo" in sys.modules)
        print(torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x)[0], y))

        del torch._dynamo.variables.builder.VariableBuilder.wrap_module
        dynamo.admit(layers._Layer)  # as importing the adapter does
        print(torch.equal(layer(x)[0], y))
    """)
    assert output.split() == ["False", "True", "True"]
