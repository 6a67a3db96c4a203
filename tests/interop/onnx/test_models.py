"""Pretrained models give ONNX Runtime's answers."""

import json
import wave

import numpy as np
import onnxruntime
import pytest

from examples import models, speak
from jitgen.interop.onnx import InferenceSession
from tests.interop.onnx.models import options, traced_run


def test_silero_vad_streams_with_carried_state():
    path = models.silero_vad()
    ours, theirs = InferenceSession(path, options()), onnxruntime.InferenceSession(path, options())
    assert {"/recurrent/LSTM", "/stft/Conv"} <= set(ours.jitgen_nodes)
    time = np.arange(100 * 576) / 16_000
    pitch = 2 * np.pi * (120 * time + 3 * np.sin(7 * time))
    voice = sum(np.sin(k * pitch) / k for k in range(1, 20)) * np.sin(9 * time).clip(0) / 5
    chunks = np.split(voice.astype(np.float32).reshape(-1, 576), [*range(1, 20), 28, 36, 44])

    def stream(session):
        h = c = np.zeros((1, 1, 128), np.float32)
        for chunk in chunks:
            speech, h, c = session.run(None, {"input": chunk, "h": h, "c": c})
            yield speech, h, c

    for found, expected in zip(stream(ours), stream(theirs), strict=True):
        for one, other in zip(found, expected, strict=True):
            largest = np.abs(other).max(initial=1)  # the cell state passes 10
            np.testing.assert_allclose(one, other, rtol=0, atol=1e-4 * largest, strict=True)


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
