"""g2p-en's pretrained model on real words."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import jitgen
from examples import models, pronounce
from tests.processes import ROOT
from tests.runtime.ops.rnn.oracle import Problem
from tests.runtime.ops.rnn.test_high_precision import check

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def words():
    return list(np.random.default_rng(0).choice(models.english_words(), 1000, replace=False))


@pytest.fixture(scope="module")
def float32_phonemes(words):
    return pronounce.Pronouncer()(words)


def pronounce_in_float64(model, word):
    def cell(part, index, h):
        weights = (model[f"{part}_{name}"] for name in ("w_ih", "w_hh", "b_ih", "b_hh"))
        return torch.gru_cell(model[f"{part}_emb"][[index]], h, *weights)

    h, chosen, phonemes = torch.zeros(1, 256, dtype=torch.float64), pronounce.START, []
    for letter in [*word, "</s>"]:
        h = cell("enc", pronounce.LETTERS.index(letter), h)
    while len(phonemes) < pronounce.MOST_PHONEMES:
        h = cell("dec", chosen, h)
        chosen = int((h @ model["fc_w"].T + model["fc_b"]).argmax())
        if chosen == pronounce.END:
            break
        phonemes.append(pronounce.PHONEMES[chosen])
    return phonemes


def test_phonemes_equal_a_float64_run(words, float32_phonemes):
    model = {name: torch.tensor(a).double() for name, a in np.load(models.g2p_checkpoint()).items()}
    assert float32_phonemes[:200] == [pronounce_in_float64(model, word) for word in words[:200]]


@pytest.mark.parametrize(("dtype", "least"), [("bfloat16", 990), ("float16", 990), ("int8", 950)])
def test_low_precision_keeps_the_phonemes(words, float32_phonemes, dtype, least):
    same = sum(a == b for a, b in zip(pronounce.Pronouncer(dtype)(words), float32_phonemes))
    print(f"{dtype}: {same} of {len(words)} words")
    assert same >= least


def test_high_precision_keeps_the_phonemes(words, float32_phonemes):
    found = pronounce.Pronouncer(precision="high")(words)
    same = sum(a == b for a, b in zip(found, float32_phonemes))
    print(f"high: {same} of {len(words)} words")
    assert same >= 998


def test_high_precision_on_pretrained_weights(isa, words):
    pronouncer = pronounce.Pronouncer(precision="high")
    letters, lengths = pronouncer._embed(words[: 32 if isa in jitgen.supported_isas() else 1])
    problem = Problem(pronouncer.encoder, *letters.shape[:2])
    problem.x, problem.hx, problem.options = letters, 0 * problem.hx, {"lengths": lengths}
    check(problem)


def test_command():
    command = [sys.executable, ROOT / "examples/pronounce.py", "Cat", "speed"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["Cat K AE1 T", "speed S P IY1 D"]
