"""The recurrent modules in eager mode, against torch.nn's in float64."""

import copy
import pickle
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from torch.utils.checkpoint import checkpoint

import jitgen
from jitgen.interop import torch as jt
from jitgen.interop.torch import stack
from tests.interop.torch.oracle import assert_close, assert_same_passes, flat, pair
from tests.runtime.ops.rnn import oracle

INPUTS, UNITS = 5, 7
LAYERS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu", "bias": False}),
    ("GRU", {}),
    ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"num_layers": 2, "batch_first": True}),
    ("LSTM", {"proj_size": 3, "bidirectional": True}),
]
CELLS = [
    ("RNNCell", {}),
    ("RNNCell", {"nonlinearity": "relu", "bias": False}),
    ("GRUCell", {}),
    ("LSTMCell", {}),
]


def random_states(exact, x):
    finals = exact(x.double())
    finals = finals if isinstance(exact, nn.RNNCellBase) else finals[1]
    states = tuple(torch.randn(final.shape) for final in flat(finals))
    return states if len(states) == 2 else states[0]


@pytest.mark.parametrize("shape", [(4, 3), (1, 1), (6,)])
@pytest.mark.parametrize(("name", "options"), LAYERS)
def test_layers(name, options, shape):
    layer, exact = pair(name, INPUTS, UNITS, **options)
    x = torch.randn(*shape, INPUTS)
    assert_same_passes(layer, exact, x)
    assert_same_passes(layer, exact, x, random_states(exact, x))
    with torch.no_grad():
        assert layer(x)[0].stride() == exact(x.double())[0].stride() or shape == (1, 1)


@pytest.mark.parametrize("rows", [(), (1,), (7,), (0,)])
@pytest.mark.parametrize(("name", "options"), CELLS)
def test_cells(name, options, rows):
    cell, exact = pair(name, INPUTS, UNITS, **options)
    x = torch.randn(*rows, INPUTS)
    assert_same_passes(cell, exact, x)
    assert_same_passes(cell, exact, x, random_states(exact, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell", "LSTM"])
def test_states_can_be_detached_in_place(name, dtype):
    shape = (2, INPUTS) if "Cell" in name else (3, 2, INPUTS)
    module = getattr(jt, name)(INPUTS, UNITS, dtype=dtype)
    for state in flat(module(torch.randn(shape, dtype=dtype))):
        assert state.requires_grad and not state.detach_().requires_grad


@pytest.mark.parametrize("rows", [30, 150])
def test_a_wide_cell_on_several_threads(rows):
    cell, exact = pair("GRUCell", 99, 130)
    x, before = torch.randn(rows, 99), torch.get_num_threads()
    h, results = random_states(exact, x), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with torch.no_grad():
                results.append(cell(x, h))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    assert_close(results[0], exact(x.double(), h.double()))


@pytest.mark.parametrize("isa", ["sse41", "avx512"], indirect=True)
def test_follows_the_active_isa(isa):
    layer, exact = pair("RNN", INPUTS, UNITS)
    with jitgen.trace() as kernels:
        assert_same_passes(layer, exact, torch.randn(3, 2, INPUTS))
    assert {kernel.isa for kernel in kernels} == {isa}


@pytest.mark.parametrize("lengths", [[5, 3, 3, 1], [2, 5, 1, 4]])
@pytest.mark.parametrize(("name", "options"), [LAYERS[3], LAYERS[5]])
def test_packed_sequences(name, options, lengths):
    layer, exact = pair(name, INPUTS, UNITS, **options)
    x, ordered = torch.randn(5, 4, INPUTS), lengths == sorted(lengths, reverse=True)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=ordered)
    hx = random_states(exact, x.transpose(0, 1) if layer.batch_first else x)
    assert isinstance(layer(packed)[0], PackedSequence)
    assert_same_passes(layer, exact, packed)
    assert_same_passes(layer, exact, packed, hx)


@pytest.mark.parametrize(("name", "options"), LAYERS[3:5])
@torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
def test_dropout_draws_the_masks_that_pytorch_draws(name, options):
    layer, exact = pair(name, INPUTS, UNITS, dropout=0.5, **options)
    x = torch.randn(3, 4, INPUTS)
    assert_same_passes(layer, exact, x, random_states(exact, x))
    assert_same_passes(layer, exact, pack_padded_sequence(x, [3, 3, 2, 1]))
    assert not torch.equal(layer(x)[0], layer(x)[0])
    assert_same_passes(layer.eval(), exact.eval(), x)


class ExactAugru(nn.Module):
    def __init__(self, layer, lengths=None):
        super().__init__()
        options = {name: getattr(layer, name) for name in ("convention", "linear_before_reset")}
        self.described, self.lengths = jitgen.AUGRU(INPUTS, UNITS, **options), lengths
        for name, parameter in layer.named_parameters():
            self.register_parameter(name, nn.Parameter(parameter.double()))

    def forward(self, x, h, attention):
        weights, scores = dict(self.named_parameters()), attention.reshape(x.shape[:2]).t()
        y, (h,) = oracle.run(self.described, weights, x.transpose(0, 1), (h,), self.lengths, scores)
        return y.transpose(0, 1), h


@pytest.mark.parametrize("options", [{}, {"convention": "dien", "linear_before_reset": False}])
def test_augru(options):
    layer = jt.AUGRU(INPUTS, UNITS, batch_first=True, **options)
    layer.load_state_dict(nn.GRU(INPUTS, UNITS).state_dict())
    x, h, scores = torch.randn(3, 4, INPUTS), torch.randn(1, 3, UNITS), torch.rand(3, 4)
    assert_same_passes(layer, ExactAugru(layer), x, h, scores)
    assert_same_passes(layer, ExactAugru(layer), x, h, scores[..., None])

    def pack(sequence, lengths=(2, 4, 1)):
        return pack_padded_sequence(sequence, lengths, batch_first=True, enforce_sorted=False)

    scores.requires_grad_()
    found = layer(pack(x), h, pack(scores))[1]
    expected = ExactAugru(layer, [2, 4, 1])(x.double(), h.double(), scores.double())[1]
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(final.sum(), scores) for final in (found, expected)])
    with pytest.raises(ValueError, match="attention must be packed with the same lengths"):
        layer(pack(x), h, pack(scores, (4, 2, 1)))
    with pytest.raises(ValueError, match=r"attention must have shape \(3, 4\)"):
        layer(x, h, scores.t())
    with pytest.raises(TypeError, match="needs attention"):
        layer(x)


def test_strided_tensors():
    layer, exact = pair("GRU", INPUTS, UNITS)
    layer.weight_hh_l0.data = layer.weight_hh_l0.data.t().contiguous().t()
    negated = torch.randn(4, 3, INPUTS, dtype=torch.complex64).conj().imag
    for x in (torch.randn(INPUTS, 4, 3).permute(1, 2, 0), torch.randn(INPUTS).expand(4, 3, -1)):
        assert_same_passes(layer, exact, x, torch.randn(1, 3, 2 * UNITS)[..., ::2])
    assert_close(layer(negated), exact(negated.double()))


def test_tensors_are_read_in_place_and_stay_resizable(monkeypatch):
    layer, x, seen = jt.GRU(INPUTS, UNITS, batch_first=True), torch.randn(3, 4, INPUTS), []
    forward = stack.launches.record

    def watched(weights, x, *args, **kwargs):
        y, h = forward(weights, x, *args, **kwargs)
        seen.extend(a.ctypes.data for a in (x, y, *weights.parameters.values()))
        return y, h

    monkeypatch.setattr(stack.launches, "record", watched)
    y, _ = layer(x)
    assert seen == [tensor.data_ptr() for tensor in (x, y, *layer.parameters())]
    assert x.resize_(100, INPUTS).shape == (100, INPUTS)


def add_through_data(parameter):
    parameter.data.add_(0.25)


def replace_data(parameter):
    parameter.data = parameter.data + 0.25


def transpose_data(parameter):
    if parameter.shape == (UNITS, UNITS):
        parameter.data = parameter.data.t()


@pytest.mark.parametrize("change", [add_through_data, replace_data, transpose_data])
@pytest.mark.parametrize(
    ("name", "shape"), [("RNNCell", (2,)), ("RNN", (1, 1)), ("RNN", (200, 99))]
)
def test_results_are_never_stale(name, shape, change):
    module, exact = pair(name, INPUTS, UNITS)
    x = torch.randn(*shape, INPUTS)
    hx = random_states(exact, x)
    with torch.no_grad():
        for parameters in zip(module.parameters(), exact.parameters()):
            module(x, hx)
            for parameter in parameters:
                change(parameter)
                parameter.data.mul_(0.5)
            assert_close(module(x, hx), exact(x.double(), hx.double()))


@pytest.mark.parametrize("shape", [(1, 1), (50, 30)])
def test_kept_weights_are_packed_once_and_follow_counted_changes(shape):
    layer, exact = pair("GRU", INPUTS, UNITS)
    x = torch.randn(*shape, INPUTS)

    def packs(module=layer):
        with torch.inference_mode(), jitgen.trace() as kernels:
            assert_close(module(x), exact(x.double()))
        return any(kernel.name.startswith("pack") for kernel in kernels)

    assert jt.keep_packed_weights(layer) is layer
    assert [packs(), packs()] == [True, False]
    exact.reset_parameters()
    layer.load_state_dict(exact.state_dict())
    assert [packs(), packs()] == [True, False]
    for module in (layer, exact):
        nn.init.zeros_(module.bias_hh_l0)
    assert [packs(), packs()] == [True, False]
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert [packs(twin), packs(twin)] == [True, False]
    for module in (layer, exact):
        module.weight_ih_l0.data.mul_(2)
    jt.keep_packed_weights(layer)
    assert packs()
    assert_same_passes(layer, exact, x)
    with pytest.raises(ValueError, match="call accelerate"):
        jt.keep_packed_weights(exact)


@pytest.mark.parametrize(("name", "options"), [LAYERS[5], CELLS[2]])
def test_modules_pickle_and_copy(name, options):
    module, exact = pair(name, INPUTS, UNITS, **options)
    assert isinstance(module, type(exact))
    assert repr(module) == repr(exact)
    x = torch.randn(3, INPUTS)
    with torch.no_grad():
        module(x)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert type(twin) is type(module)
        assert_same_passes(twin, exact, x)


def test_a_graph_keeps_its_workspace_until_it_is_freed():
    layer, exact = pair("GRU", INPUTS, UNITS)
    x = torch.randn(40, 30, INPUTS)
    expected = torch.autograd.grad(exact(x.double())[1].sum(), list(exact.parameters()))
    h = layer(x)[1]
    workspace = weakref.ref(h.grad_fn.saved_tensors[0].untyped_storage())
    for retain in (True, False):
        layer(torch.randn_like(x))[0].sum().backward()
        found = torch.autograd.grad(h.sum(), list(layer.parameters()), retain_graph=retain)
        assert_close(found, expected)
    assert workspace() is None
    h = checkpoint(layer, x, use_reentrant=False)[1]
    assert_close(torch.autograd.grad(h.sum(), list(layer.parameters())), expected)


def test_jacobians():
    layer, exact = pair("GRU", INPUTS, UNITS)
    x = torch.randn(2, 1, INPUTS)
    expected = torch.autograd.functional.jacobian(exact, x.double())
    assert_close(torch.autograd.functional.jacobian(layer, x), expected)


def test_a_weight_changed_before_backward_is_an_error():
    layer = jt.GRU(INPUTS, UNITS)
    y, _ = layer(torch.randn(4, 3, INPUTS))
    nn.init.zeros_(layer.weight_hh_l0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_bfloat16_trains():
    layer, exact = pair("LSTM", INPUTS, UNITS, dtype=torch.bfloat16)
    x = torch.randn(4, 3, INPUTS).bfloat16()
    assert {result.dtype for result in flat(layer(x))} == {torch.bfloat16}
    assert_same_passes(layer, exact, x, tolerance=2e-2)


@torch.no_grad()
def test_float16_inference():
    layer, exact = pair("GRU", INPUTS, UNITS, dtype=torch.float16)
    x = torch.randn(4, 3, INPUTS).half()
    y, h = layer(x)
    assert y.dtype == h.dtype == torch.float16
    assert_close((y, h), exact(x.double()), 2e-3)


@pytest.mark.parametrize(
    ("asked", "used"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)]
)
def test_autocast(asked, used):
    layer, exact = pair("LSTM", INPUTS, UNITS)
    x = torch.randn(4, 3, INPUTS).to(asked)
    with torch.autocast("cpu", asked):
        y, _ = layer(x, random_states(exact, x))
        assert y.dtype == used
        assert_same_passes(layer, exact, x, tolerance=2e-2)


GOOD = torch.zeros(4, 3, INPUTS)


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize(
    ("options", "x", "hx", "error", "message"),
    [
        ({}, GOOD.double(), None, TypeError, "input has dtype torch.float64"),
        ({}, GOOD.bfloat16(), None, TypeError, "but weight_ih_l0 has torch.float32"),
        ({}, GOOD.to("meta"), None, TypeError, "input is on device meta"),
        ({}, GOOD.to_sparse(), None, TypeError, "input is sparse"),
        ({}, GOOD.numpy(), None, TypeError, "input must be a tensor; got ndarray"),
        ({"device": "meta"}, GOOD, None, TypeError, "weight_ih_l0 is on device meta"),
        ({"dtype": torch.float64}, GOOD, None, TypeError, "weight_ih_l0 has dtype torch.float64"),
        ({}, GOOD[..., 1:], None, ValueError, r"input must have shape \(steps, batch, 5\)"),
        ({}, GOOD[0, 0], None, ValueError, r"or \(steps, 5\); got \(5,\)"),
        ({}, GOOD, GOOD, TypeError, "must be a pair"),
        ({}, GOOD, (GOOD, None), TypeError, r"hx\[1\] must be a tensor"),
        ({}, GOOD, (GOOD, GOOD), ValueError, r"hx\[0\] must have shape \(1, 3, 7\)"),
        ({}, PackedSequence(GOOD[0], torch.tensor([1, 2])), None, ValueError, "batch_sizes"),
        ({}, PackedSequence(GOOD[0], torch.tensor([2, 2])), None, ValueError, "batch_sizes"),
    ],
)
def test_bad_calls(options, x, hx, error, message, gradients):
    with torch.set_grad_enabled(gradients), pytest.raises(error, match=message):
        jt.LSTM(INPUTS, UNITS, **options)(x, hx)


def test_a_parameter_of_the_wrong_shape_is_refused():
    layer = jt.GRU(INPUTS, UNITS)
    with torch.no_grad():
        layer(GOOD)
        layer.weight_hh_l0.data = layer.weight_hh_l0.data[:4]
        with pytest.raises(ValueError, match=r"weight_hh_l0 must have shape \(21, 7\)"):
            layer(GOOD)


def test_a_packed_sequence_takes_no_memory_for_padding():
    layer, exact = pair("GRU", 128, 256)
    x = pack_sequence([torch.randn(length, 128) for length in [2000] + [10] * 255])
    with torch.no_grad():
        assert_close(layer(x), exact(x.double()))
        tracemalloc.start()  # it sees NumPy's arrays, which are all that the kernels write to
        try:
            y, _ = layer(x)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert y.data.nbytes <= peak < 18e6
