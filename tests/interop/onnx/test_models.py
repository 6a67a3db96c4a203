"""Pretrained models give ONNX Runtime's answers."""

import json
import math
import wave

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from examples import models, speak
from jitgen.interop.onnx import InferenceSession, gains
from tests.interop.onnx.models import options, traced_run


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


def test_piper_speaks():
    numbers = json.loads(models.piper_config().read_text("utf-8"))["phoneme_id_map"]
    phonemes = [numbers[symbol][0] for symbol in "_".join("^həlˈoʊ wˈɜːld$")]
    feeds = {
        "input": np.int64([phonemes]),
        "input_lengths": np.int64([len(phonemes)]),
        "scales": np.float32([0, 1, 0]),  # no noise
    }
    session = InferenceSession(models.piper_voice(), options(2))
    assert {"/dec/conv_pre/Conv", "/dec/ups.2/ConvTranspose", "/dec/Tanh"} <= set(
        session.jitgen_nodes
    )
    (expected,) = onnxruntime.InferenceSession(models.piper_voice(), options(2)).run(None, feeds)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(traced_run(session, feeds)[0], expected, 0, 1e-4, strict=True)


@pytest.mark.fuzz
def test_the_example_writes_speech(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["speak", "Hello, world!", "--out", str(tmp_path / "out.wav")])
    speak.main()
    assert capsys.readouterr().out.count("real-time factor") == 2
    with wave.open(str(tmp_path / "out.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        assert 0.5 < samples.size / file.getframerate() < 4
    assert np.abs(samples).max() > 2000
