"""Pretrained models give ONNX Runtime's answers."""

import json
import math
import wave

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from examples import models, speak
from jitgen.interop.onnx import InferenceSession, gains
from jitgen.interop.onnx.selection import NodeSelection
from tests.interop.onnx.models import (
    model_of,
    normal,
    on_onnxruntime,
    options,
    session_of,
    traced_run,
)


def silero_stream(session, dtype=np.float32):
    """Each output for a voice-like signal, in chunks that carry the state."""
    time = np.arange(100 * 576) / 16_000
    pitch = 2 * np.pi * (120 * time + 3 * np.sin(7 * time))
    voice = sum(np.sin(k * pitch) / k for k in range(1, 20)) * np.sin(9 * time).clip(0) / 5
    h = c = np.zeros((1, 1, 128), dtype)
    for chunk in np.split(voice.astype(np.float32).reshape(-1, 576), [*range(1, 20), 28, 36, 44]):
        speech, h, c = session.run(None, {"input": chunk.astype(dtype), "h": h, "c": c})
        yield from (speech, h, c)


def test_silero_vad_streams_with_carried_state(monkeypatch):
    monkeypatch.setattr(gains, "_HAND_OVER", math.inf)  # so both LSTMs get the same features
    path = models.silero_vad()
    ours, theirs = InferenceSession(path, options()), onnxruntime.InferenceSession(path, options())
    assert ours.jitgen_nodes == ["/recurrent/LSTM"]
    for found, expected in zip(silero_stream(ours), silero_stream(theirs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4, strict=True)


def test_all_of_silero_vad_against_float64():
    session, model = InferenceSession(path := models.silero_vad(), options()), onnx.load(path)
    assert {"/recurrent/LSTM", "/stft/Conv"} <= set(session.jitgen_nodes)
    constants = [attribute.t for node in model.graph.node for attribute in node.attribute]
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            wide = numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    exact = silero_stream(ReferenceEvaluator(model), np.float64)
    for found, expected in zip(silero_stream(session), exact, strict=True):
        np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max(initial=1))


@pytest.fixture
def hello():
    numbers = json.loads(models.piper_config().read_text("utf-8"))["phoneme_id_map"]
    phonemes = [numbers[symbol][0] for symbol in "_".join("^həlˈoʊ wˈɜːld$")]
    return {
        "input": np.int64([phonemes]),
        "input_lengths": np.int64([len(phonemes)]),
        "scales": np.float32([0, 1, 0]),  # no noise
    }


def test_piper_speaks(hello):
    session = InferenceSession(models.piper_voice(), options(2))
    assert {"/dec/conv_pre/Conv", "/dec/ups.2/ConvTranspose", "/dec/Tanh"} <= set(
        session.jitgen_nodes
    )
    (expected,) = onnxruntime.InferenceSession(models.piper_voice(), options(2)).run(None, hello)
    peak = np.abs(expected).max()
    assert peak > 0.1
    np.testing.assert_allclose(traced_run(session, hello)[0], expected, 0, 1e-4 * peak, strict=True)


@pytest.mark.fuzz
def test_piper_keeps_its_durations_and_45_db_with_high_precision(hello):
    session = InferenceSession(models.piper_voice(), options(), precision="high")
    (expected,) = onnxruntime.InferenceSession(models.piper_voice(), options()).run(None, hello)
    (found,) = session.run(None, hello)
    assert found.shape == expected.shape
    assert 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(found - expected)) > 45


@pytest.fixture
def phrase():
    rng = np.random.default_rng(0)
    tokens, style = rng.integers(1, 100, (1, 21)), normal(rng, 1, 256, scale=0.1)
    return {"input_ids": tokens, "style": style, "speed": np.float32([1])}


@pytest.mark.fuzz
def test_each_part_of_kokoro_on_onnxruntimes_tensors(phrase):
    """A phase wraps between two regions, so the waveforms differ after any change of rounding."""
    model = onnx.load(models.kokoro())
    parts = NodeSelection(model, "auto", "highest", options(), only_cpu=True).handovers
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    edges = sorted({x for part in parts for x in (*part.inputs, *part.outputs)} - {"", *stored})
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, edges))
    tensors = dict(zip(edges, on_onnxruntime(model, phrase), strict=True))
    assert sum(len(part.members) for part in parts) > 1000
    for part in parts:
        feeds = {name: tensors[name] for name in part.inputs if name in tensors}
        outputs = [name for name in part.outputs if name]
        alone = model_of(part.nodes, feeds, {}, outputs, model.opset_import[0].version)
        alone.graph.initializer.extend(stored[x] for x in set(part.inputs) if x in stored)
        found = traced_run(session_of(alone), feeds)
        for name, array in zip(outputs, found, strict=True):
            expected = tensors[name].astype(np.float64)
            largest = np.abs(expected).max(initial=0)
            np.testing.assert_allclose(array, expected, 0, 1e-4 * largest, err_msg=name)


@pytest.mark.fuzz
def test_kokoros_spectrogram_moves_about_as_far_as_for_one_ulp_of_its_input(phrase):
    def spectrogram(session, feeds):
        """Logarithmic, since a few bursts that come and go with a phase rule a linear one."""
        frames = np.lib.stride_tricks.sliding_window_view(session.run(None, feeds)[0].ravel(), 1024)
        return np.log(np.abs(np.fft.rfft(frames[::256] * np.hanning(1024))) + 1e-3)

    theirs = onnxruntime.InferenceSession(models.kokoro(), options())
    expected = spectrogram(theirs, phrase)
    nudged = spectrogram(theirs, phrase | {"style": np.nextafter(phrase["style"], np.float32(9))})
    found = spectrogram(InferenceSession(models.kokoro(), options()), phrase)
    assert np.abs(found - expected).mean() < 1.5 * np.abs(nudged - expected).mean()


@pytest.mark.fuzz
def test_the_example_writes_speech(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["speak", "Hello, world!", "--out", str(tmp_path / "out.wav")])
    speak.main()
    assert capsys.readouterr().out.count("real-time factor") == 2
    with wave.open(str(tmp_path / "out.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        assert 0.5 < samples.size / file.getframerate() < 4
    assert np.abs(samples).max() > 2000
