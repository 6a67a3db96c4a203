"""The time and memory that a fresh process needs to load a model and run it once."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tools.speed.models import Model
from tools.speed.runs import ROUNDS

_PROGRAM = """
import pathlib, re, sys, time
import numpy, onnxruntime
from {package} import InferenceSession
feeds, options = dict(numpy.load(sys.argv[2])), onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
start = time.perf_counter()
session = InferenceSession(sys.argv[1], options)
floats = [given.name for given in session.get_inputs() if given.type == "tensor(float)"]
session.run(None, feeds | {{name: feeds[name].astype("float32") for name in floats}})
seconds, status = time.perf_counter() - start, pathlib.Path("/proc/self/status").read_text()
print(seconds, int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) / 1024)
"""


def measure_loading(model: Model, scratch: Path) -> dict[str, dict[str, float]]:
    """The medians for ONNX Runtime, and for jitgen with its kernel cache empty and warm."""
    np.savez(inputs := scratch / "inputs.npz", **model.feeds)
    rounds = [_one_round(model.path, inputs) for _ in range(ROUNDS)]
    return {
        name: dict(zip(("seconds", "MiB"), map(statistics.median, zip(*runs))))
        for name, runs in zip(("onnxruntime", "empty", "warm"), zip(*rounds))
    }


def _one_round(model: Path, inputs: Path) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JITGEN_CACHE_DIR": cache}
        commands = [
            [sys.executable, "-c", _PROGRAM.format(package=package), model, inputs]
            for package in ("onnxruntime", "jitgen.interop.onnx", "jitgen.interop.onnx")
        ]
        printed = [subprocess.check_output(command, env=environment) for command in commands]
    return [[*map(float, line.split())] for line in printed]
