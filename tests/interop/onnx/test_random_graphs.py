"""Random graphs around jitgen's nodes give ONNX Runtime's answers."""

import numpy as np
import onnx
import onnxruntime
import pytest

from jitgen.interop.onnx import InferenceSession, model_file, rewriting
from tests.interop.onnx.models import options
from tests.interop.onnx.random_graphs import RandomModel

LEVELS = onnxruntime.GraphOptimizationLevel
QUICK, LONG = 40, 1000
# This pass crashes ONNX Runtime 1.32 on some float16 graphs, with or without jitgen.
SAFE = {"disabled_optimizers": ["MatmulTransposeFusion"]}

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # as a hand-back would give


def agree(found, expected, tolerance):
    """To within `tolerance` of each output's largest value."""
    for one, other in zip(found, expected, strict=True):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        largest = 0 if one.dtype.kind == "i" else np.abs(other[np.isfinite(other)]).max(initial=1)
        if not np.allclose(one, other, rtol=0, atol=tolerance * largest, equal_nan=True):
            return False
    return True


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(n, marks=pytest.mark.fuzz) for n in range(QUICK, LONG))]
)
def test_random_graph(seed, tmp_path, monkeypatch):
    case, chosen = RandomModel(seed), options()
    tolerance = 1e-2 if case.uses_half else 1e-4
    if seed % 2:  # treat these small weights as large ones are treated
        monkeypatch.setattr(model_file, "_LARGE", 300)
        monkeypatch.setattr(rewriting, "_LARGE_WEIGHT", 1)
    if seed % 4 == 0:
        chosen.graph_optimization_level = LEVELS.ORT_DISABLE_ALL

    def saved(model, name):
        external = {"location": f"{name}.data", "size_threshold": 100, "convert_attribute": True}
        onnx.save(model, tmp_path / name, save_as_external_data=seed % 3 == 0, **external)
        return tmp_path / name

    def run_on_onnxruntime(path):
        return onnxruntime.InferenceSession(path, chosen, **SAFE).run(None, case.feeds)

    paths = [saved(case.model, "true.onnx"), saved(case.stale, "stale.onnx")]
    expected = run_on_onnxruntime(paths[0])
    try:
        misled = not agree(run_on_onnxruntime(paths[1]), expected, tolerance)
    except Exception:
        misled = True
    path = paths[0] if misled else paths[1]

    for take in "all", "auto":
        session = InferenceSession(path, chosen, take=take, **SAFE)
        assert take == "auto" or (session.jitgen_nodes and not session.declined_nodes)
        for _ in range(3):  # later runs may not enter Python
            found = session.run(None, case.feeds)
            assert agree(found, expected, tolerance), (found, expected)
