"""Speak English text into a WAV file with Piper on jitgen, and time it beside ONNX Runtime.

python examples/speak.py [--out speech.wav] [--threads N] TEXT
"""

import argparse
import json
import re
import statistics
import sys
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from jitgen.interop.onnx import InferenceSession

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples.models import piper_config, piper_voice
from examples.pronounce import Pronouncer

# Piper reads IPA, and the pronouncer writes ARPAbet.
IPA = dict(
    pair.split(":")
    for pair in """
    AA:ɑː AE:æ AH:ʌ AH0:ə AO:ɔː AW:aʊ AY:aɪ EH:ɛ ER:ɜː ER0:ɚ EY:eɪ IH:ɪ IY:iː IY0:i OW:oʊ OY:ɔɪ
    UH:ʊ UW:uː B:b CH:tʃ D:d DH:ð F:f G:ɡ HH:h JH:dʒ K:k L:l M:m N:n NG:ŋ P:p R:ɹ S:s SH:ʃ T:t
    TH:θ V:v W:w Y:j Z:z ZH:ʒ
    """.split()  # noqa: SIM905
)
STRESS = {"1": "\N{MODIFIER LETTER VERTICAL LINE}", "2": "\N{MODIFIER LETTER LOW VERTICAL LINE}"}
WARM_UP_RUNS, TIMED_RUNS = 2, 5


def transcribe(text: str) -> str:
    """Words and their punctuation. Anything else is left out."""
    pairs = re.findall(r"([a-z]+)([.,;:!?]?)", text.lower().replace("'", ""))
    if not pairs:
        raise SystemExit(f"TEXT must have a word in English letters; got {text!r}")
    words, marks = zip(*pairs)
    spoken = ("".join(map(symbols, phonemes)) for phonemes in Pronouncer()(words))
    return " ".join(word + mark for word, mark in zip(spoken, marks))


def symbols(phoneme: str) -> str:
    return STRESS.get(phoneme[-1], "") + (IPA.get(phoneme) or IPA.get(phoneme.rstrip("012"), ""))


def feeds_for(transcript: str, config: dict[str, Any]) -> dict[str, NDArray[Any]]:
    numbers = [config["phoneme_id_map"][symbol][0] for symbol in "_".join(f"^{transcript}$")]
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    return {
        "input": np.array([numbers], np.int64),
        "input_lengths": np.array([len(numbers)], np.int64),
        "scales": np.array(scales, np.float32),
    }


def speak(session: Any, feeds: dict[str, NDArray[Any]]) -> tuple[NDArray[np.float32], float]:
    """The samples, and the seconds that each took. The voice's noise varies a run's length."""
    times = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start = time.perf_counter()
        samples = session.run(None, feeds)[0].ravel()
        times.append((time.perf_counter() - start) / samples.size)
    return samples, statistics.median(times[WARM_UP_RUNS:])


def main() -> None:
    parser = argparse.ArgumentParser(description="Speak English text into a WAV file.")
    parser.add_argument("text", metavar="TEXT")
    parser.add_argument("--out", type=Path, default=Path("speech.wav"))
    parser.add_argument("--threads", type=int, default=0, help="default: one for each core")
    arguments = parser.parse_args()
    config = json.loads(piper_config().read_text("utf-8"))
    feeds, rate = feeds_for(transcribe(arguments.text), config), config["audio"]["sample_rate"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads

    for name, load in ("ONNX Runtime", onnxruntime.InferenceSession), ("jitgen", InferenceSession):
        samples, seconds = speak(load(piper_voice(), options), feeds)
        print(f"{name}: real-time factor {seconds * rate:.3f}")
    with wave.open(str(arguments.out), "wb") as file:
        file.setparams((1, 2, rate, samples.size, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"wrote {samples.size / rate:.1f} s to {arguments.out}")


if __name__ == "__main__":
    main()
