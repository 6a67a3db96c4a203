"""However a signal is cut into chunks, a convolution's stream gives the whole signal's result."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import jitgen
from jitgen import Binary, Conv, ConvTranspose, Eltwise


def oracle(x, weight, bias, stride, dilation, before, after, extra, transposed):
    x, weight, bias = (torch.from_numpy(array).double() for array in (x, weight, bias))
    x = torch.sigmoid(x)  # which is not 0 at 0, so that padding must come after it
    if transposed:
        y = functional.conv_transpose1d(x, weight, None, stride, dilation=dilation)
        y = functional.pad(y, (-before, extra - after))
    else:
        y = functional.conv1d(functional.pad(x, (before, 0)), weight, None, stride, 0, dilation)
    return (y + bias[:, None]).numpy()


@pytest.mark.parametrize("transposed", [False, True])
def test_any_chunks_give_the_whole_signals_result(transposed, fuzz):
    for seed in range(300 if fuzz else 10):
        rng = np.random.default_rng(seed)
        taps, stride, dilation = (int(n) for n in rng.integers(1, [6, 5, 3]))
        before, after, extra = (int(n) for n in rng.integers(0, [9, 9, stride]))
        x, weight, bias = (rng.standard_normal(s, "f4") for s in ((2, 3, 40), (3, 3, taps), 3))
        expected = oracle(x, weight, bias, stride, dilation, before, after, extra, transposed)
        options = {"stride": stride, "dilation": dilation, "pre_ops": [Eltwise("sigmoid")]}
        options["post_ops"] = [Eltwise("tanh")]
        if transposed:
            layer = ConvTranspose(
                weight, bias, padding=[(before, after)], output_padding=extra, **options
            )
        else:
            layer = Conv(weight, bias, padding=[(before, 0)], **options)
        step, cuts = layer.stream(), np.sort([*rng.integers(0, 41, 12), 1, 2, 3])
        chunks = np.split(x, cuts, axis=-1)
        parts = [*map(step, chunks), step.flush()]
        np.testing.assert_allclose(np.concatenate(parts, -1), np.tanh(expected), atol=2e-5)
        if seed % 3 == 0:
            residuals = [rng.standard_normal(part.shape, "f4") for part in parts]
            parts = [step(chunk, residual=r) for chunk, r in zip(chunks, residuals)]
            parts.append(step.flush(residual=residuals[-1]))
            expected = np.tanh(expected + np.concatenate(residuals, -1))
            np.testing.assert_allclose(np.concatenate(parts, -1), expected, atol=2e-5)


def test_flush_gives_outputs_that_no_input_reaches():
    layer = ConvTranspose(np.ones((1, 1, 4), "f4"), [0.5], stride=4, output_padding=3)
    step = layer.stream()
    parts = [step(np.float32([[1, 2]])), step.flush()]
    assert np.concatenate(parts, -1).tolist() == [[1.5] * 4 + [2.5] * 4 + [0.5] * 3]


def test_outputs_come_at_once_and_memory_and_code_level_off():
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((4, 4, 4, 3), "f4"), rng.standard_normal((60, 5, 4), "f4")
    causal = Conv(weight, padding=[(3, 0), (1, 1)], channels_last=True)
    upsampling = ConvTranspose(weight, stride=(2, 1), padding=[(0, 2), (1, 1)], channels_last=True)
    first, second, parts = causal.stream(), upsampling.stream(), []
    for start in range(0, 60, 3):
        if start == 30:
            first, second = pickle.loads(pickle.dumps((first, second)))
            generated = jitgen.cache_info().generated
        parts.append(second(first(x[start : start + 3])))
        assert parts[-1].shape == (6, 5, 4)
    assert jitgen.cache_info().generated == generated
    assert [len(step.__getstate__()["kept"]) for step in (first, second)] == [3, 1]
    np.testing.assert_allclose(np.concatenate(parts), upsampling(causal(x)), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": 1}, "only before"),
        ({"padding": [(2, 0)], "padding_mode": "reflect"}, "with zeros"),
        ({"post_ops": [Binary("add", np.ones(9))]}, "the same at every time"),
    ],
)
def test_a_layer_that_cannot_stream_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Conv(np.ones((2, 2, 3), "f4"), **options).stream()


def test_a_bad_chunk_changes_nothing():
    step = Conv(np.ones((1, 2, 3), "f4"), padding=[(2, 0)]).stream()
    with pytest.raises(ValueError, match="2 channels"):
        step(np.ones((3, 0), "f4"))
    assert step(np.ones((2, 1), "f4")).tolist() == [[2]]
    for bad in np.ones((3, 2), "f4"), np.ones((2, 2)), np.ones(2, "f4"):
        with pytest.raises(ValueError, match="x must"):
            step(bad)
    with pytest.raises(ValueError, match="residual must"):
        step(np.ones((2, 2), "f4"), residual=np.ones((1, 3)))
    assert step(np.ones((2, 2), "f4")).tolist() == [[4, 6]]
