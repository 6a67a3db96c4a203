"""The benchmark runs behind the manual's figures, and where they are saved."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SAVED = ROOT / "docs/measured"
ROUNDS = 9  # a shared host has slow spells, and each library needs a turn outside them


class Run(NamedTuple):
    arguments: str  # of `jitgen bench`
    threads: tuple[int, ...] = (1, 2)
    models: tuple[str, ...] = ()  # the groups that the `model` suite is run on


RUNS = {
    "models": Run("model", models=("speech", "images")),
    "models-high": Run("model --precision high", models=("speech",)),
    "jit": Run("jit"),
    "reduce": Run("reduce"),
    "conv": Run("conv"),
    "rnn": Run("rnn"),
    "train": Run("train"),
    "rnn-high": Run("rnn --precision high"),
    "rnn-high-avx2": Run("rnn --precision high --isa avx2", (1,)),
    "train-high": Run("train --precision high --case gradients"),
    "rnn-bfloat16": Run("rnn --dtype bfloat16", (1,)),
    "rnn-float16": Run("rnn --dtype float16", (1,)),
    "rnn-int8": Run("rnn --dtype int8", (1,)),
    "kernels": Run("kernels", (1,)),
}
# These suites have no report, so what they print is saved.
PRINTED = "calls", "start", "server"
LOADED_MODELS = "Piper medium", "Kokoro-82M"  # in the run "loading"


def saved_path(name: str, threads: int) -> Path:
    return SAVED / f"{name}-{threads}.json"
