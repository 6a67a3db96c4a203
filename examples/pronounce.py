"""Print the phonemes of English words, by g2p-en's pretrained GRU encoder and decoder.

python examples/pronounce.py [--dtype float32|bfloat16|float16|int8] [--precision high] WORD...
"""

import argparse
import string
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import jitgen

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from examples.models import g2p_checkpoint

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
STRESSED = [vowel + stress for vowel in VOWELS.split() for stress in "012"]
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted([*STRESSED, "UW", *CONSONANTS.split()])]
START, END = PHONEMES.index("<s>"), PHONEMES.index("</s>")
MOST_PHONEMES = 20
CALIBRATION = "the quick brown fox jumps over a lazy dog extraordinarily unquestionable rhythm"


class Pronouncer:
    def __init__(self, dtype: str = "float32", precision: str = "highest") -> None:
        self.model = dict(np.load(g2p_checkpoint()))
        float_type = "float32" if dtype == "int8" else dtype
        self.encoder, self.decoder = (
            self._gru(part, float_type, precision) for part in ("enc", "dec")
        )
        if dtype == "int8":
            letters, lengths = self._embed(CALIBRATION.split())
            _, meaning = self.encoder(letters, lengths=lengths)
            every_phoneme = np.repeat(self.model["dec_emb"][:, None], len(lengths), axis=1)
            self.encoder = self.encoder.quantize(letters, lengths=lengths)
            self.decoder = self.decoder.quantize(every_phoneme, meaning)

    def _gru(self, part: str, dtype: str, precision: str) -> jitgen.GRU:
        layer = jitgen.GRU(256, 256, dtype=dtype, precision=precision)
        layer.load_state_dict(
            {
                f"{kind}_{source}_l0": self.model[f"{part}_{kind[0]}_{source}"]
                for kind in ("weight", "bias")
                for source in ("ih", "hh")
            }
        )
        return layer

    def _embed(self, words: Sequence[str]) -> tuple[NDArray[np.float32], list[int]]:
        lengths = [len(word) + 1 for word in words]
        letters = np.zeros((max(lengths), len(words)), int)
        for row, word in enumerate(words):
            known = [letter if letter in LETTERS else "<unk>" for letter in map(str.lower, word)]
            letters[: lengths[row], row] = [LETTERS.index(letter) for letter in [*known, "</s>"]]
        return self.model["enc_emb"][letters], lengths

    def __call__(self, words: Sequence[str]) -> list[list[str]]:
        letters, lengths = self._embed(words)
        step = self.decoder.stream(batch=len(words))
        _, step.state = self.encoder(letters, lengths=lengths)
        chosen, spoken = np.full(len(words), START), []
        for _ in range(MOST_PHONEMES):
            h = step(self.model["dec_emb"][chosen])
            chosen = (h @ self.model["fc_w"].T + self.model["fc_b"]).argmax(axis=1)
            spoken.append(chosen)
        rows = [[*row, END] for row in np.transpose(spoken).tolist()]
        return [[PHONEMES[index] for index in row[: row.index(END)]] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the phonemes of English words.")
    parser.add_argument("words", nargs="+", metavar="WORD")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16", "int8"], default="float32"
    )
    parser.add_argument("--precision", choices=["highest", "high"], default="highest")
    options = parser.parse_args()
    pronouncer = Pronouncer(options.dtype, options.precision)
    for word, phonemes in zip(options.words, pronouncer(options.words)):
        print(word, *phonemes)


if __name__ == "__main__":
    main()
