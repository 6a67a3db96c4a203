"""Offsets past 2^31 bytes work, and so do the stated limits. What is past them is refused."""

import mmap

import numpy as np
import pytest

import jitgen
from jitgen.dtypes import BF16, F32
from jitgen.isa import isa_named
from jitgen.kernels.rnn import backward, cells, forward
from jitgen.kernels.rnn.config import CellConfig
from jitgen.runtime.ops.rnn.spec import MAX_WIDTH
from tests.safety.calls import OPERATORS, arrays_in, assert_same, multiply_add, values

FAR = 2**31 + 2**12
_NO_RESERVE = 0x4000


def far_apart(array, axis):
    """A copy whose first and last parts along `axis` are over 2^32 bytes apart, on fresh pages."""
    strides, length = list(np.ascontiguousarray(array).strides), array.shape[axis]
    strides[axis] = 2 * FAR // (length - 1) // 64 * 64
    memory = mmap.mmap(-1, 2 * FAR + array.nbytes, mmap.MAP_PRIVATE | _NO_RESERVE)
    copy = np.ndarray(array.shape, array.dtype, memory, 0, strides)
    copy[...] = array
    return copy


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda make: make.__name__)
def test_strides_that_span_gigabytes(operator, fuzz):
    def spread(value):
        shape = value.shape if isinstance(value, np.ndarray) and 0 < value.size < 2**13 else ()
        axes = [axis for axis, length in enumerate(shape) if 1 < length <= 64]
        if not axes:
            return value
        axis = rng.choice(axes[:2])
        return (
            np.flip(far_apart(np.flip(value, axis), axis), axis)
            if seed % 2
            else far_apart(value, axis)
        )

    for seed in range(100 if fuzz else 8):
        rng = np.random.default_rng([seed, 0])
        call = operator(rng)
        expected, arguments = call(), {name: spread(v) for name, v in call.arguments.items()}
        if call.takes_out:
            arguments["out"] = spread(np.zeros_like(arrays_in(expected)[0]))
        assert_same(call(**arguments), expected)


def test_recurrent_outputs_past_two_gigabytes():
    layer, x = jitgen.RNN(9, 64, batch_first=True), values(np.random.default_rng(0), 3, 1, 9)
    y, _ = layer(np.broadcast_to(x, (3, FAR // 512, 9)), lengths=[2, 2, 2])
    assert_same(y[:, :2], layer(x.repeat(2, 1))[0])


@pytest.mark.fuzz
def test_a_workspace_and_gradients_past_two_gigabytes():
    layer, steps = jitgen.RNN(MAX_WIDTH, 2, rng=0), FAR // (4 * MAX_WIDTH) + 9
    layer.load_state_dict(layer.state_dict() | {"weight_hh_l0": np.zeros((2, 2))})
    x, dy = np.zeros((steps, MAX_WIDTH), np.float32), np.zeros((steps, 2))
    x[-1], dy[-1] = 1e-3, 1
    whole, last = layer.vjp(x)[1](dy), layer.vjp(x[-1:])[1](dy[-1:])
    assert_same(whole.input[-1:], last.input)
    assert_same(whole.params["weight_ih_l0"], last.params["weight_ih_l0"])


@pytest.mark.fuzz
def test_recurrent_weights_past_two_gigabytes():
    layer = jitgen.RNN(MAX_WIDTH, FAR // (4 * MAX_WIDTH) + 70, bias=False, rng=0)
    x = np.zeros((1, MAX_WIDTH), np.float32)
    x[0, -1] = 1
    expected = np.tanh(layer.state_dict()["weight_ih_l0"][:, -1])
    np.testing.assert_allclose(layer(x)[0][0], expected, atol=1e-6)


@pytest.mark.fuzz
def test_element_wise_results_past_two_gigabytes():
    rows, last = FAR // (12 * 1024) + 1, np.full((1, 3, 1024), 0.25, np.float32)
    gates = np.zeros((rows, 3, 1024), np.float32)
    gates[-1:] = last
    found = jitgen.gru_lbr_bwd_postgemm(gates, *[np.ones((rows, 1024), np.float32)] * 4)
    expected = jitgen.gru_lbr_bwd_postgemm(last, *[np.ones((1, 1024))] * 4)
    assert_same(tuple(array[-1:] for array in found[:3]), expected)
    del found
    assert_same(multiply_add(gates, 2)[-1:], 3 * last)
    image = values(np.random.default_rng(0), 1, 2**10, 17)
    staged = jitgen.conv_bwd_trans(image, 16, ((FAR // 2**16, 0), (0, 0)))
    assert_same(staged[:, -1:], jitgen.conv_bwd_trans(image, 16))


@pytest.mark.parametrize(("level", "weights"), [("avx2", F32), ("avx512_bf16", BF16)])
def test_the_widest_cells_fit_their_displacements(level, weights):
    """The suite decodes every instruction that is generated, and checks its operands."""
    lstm = cells.lstm(projected=True, peephole=True)
    cell = CellConfig(lstm, 2 * MAX_WIDTH, MAX_WIDTH, MAX_WIDTH, weights)
    isa = isa_named(level)
    assert forward.generate(forward.ForwardConfig(cell, training=True, team=True), isa).program.code
    assert backward.generate(backward.BackwardConfig(cell, team=True), isa).program.code


def huge(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


PAST_THE_LIMITS = {
    "input_size": lambda: jitgen.GRU(2**16 + 1, 1),
    "hidden_size": lambda: jitgen.GRU(1, 2**16 + 1),
    "proj_size": lambda: jitgen.LSTM(1, 1, proj_size=2**16 + 1),
    "num_layers": lambda: jitgen.RNN(1, 1, 1025),
    "batch": lambda: jitgen.RNN(1, 1).stream(2**31),
    "32 steps": lambda: jitgen.sum([1.0], post_ops=[jitgen.Eltwise("abs")] * 33),
    "three kernel axes": lambda: jitgen.conv_transpose(huge(*[1] * 6), huge(*[1] * 6)),
    "channels": lambda: jitgen.ConvTranspose(huge(2**24 + 1, 2**24, 1), groups=1),
    "taps": lambda: jitgen.conv_transpose(huge(1, 1), huge(1, 1, 2**22 + 1)),
    "stride must": lambda: jitgen.conv_transpose(huge(1, 1), huge(1, 1, 1), stride=2**16 + 1),
    "too large": lambda: jitgen.conv_transpose(huge(1, 9, 9, 9), huge(*[1] * 5), stride=2**16),
    "int8 products": lambda: jitgen.conv_transpose(
        huge(2**17, 1, dtype=np.uint8), huge(2**17, 1, 1, dtype=np.int8)
    ),
    "block": lambda: jitgen.conv_bwd_trans(huge(1, 1, 1), 2**24 + 1),
    "C <=": lambda: jitgen.conv_bwd_trans(huge(2**10, 2**10, 2**24 + 1), 16),
    "units": lambda: jitgen.gru_lbr_bwd_postgemm(huge(2**20, 3, 2**26 + 1), 0, 0, 0, 0),
    "32 axes": lambda: multiply_add(huge(*[1] * 33), 1),
    "outputs": lambda: jitgen.elementwise(outputs=17)(lambda v, a: a),
}


@pytest.mark.parametrize("complaint", PAST_THE_LIMITS)
def test_what_is_past_a_limit_is_refused_before_any_work(complaint):
    before = jitgen.cache_info().generated
    with pytest.raises(ValueError, match=complaint):
        PAST_THE_LIMITS[complaint]()
    assert jitgen.cache_info().generated == before


def test_reductions_take_all_of_numpys_axes():
    a = values(np.random.default_rng(0), *[2, 1, 1, 1] * 16)[(slice(None, None, -1), ...)]
    axis = tuple(range(0, 64, 8))
    assert_same(jitgen.sum(a, axis), a.sum(axis))
