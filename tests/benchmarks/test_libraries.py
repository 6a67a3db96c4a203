"""Every library's every way to run each kind of case gives the oracle's result."""

import contextlib
from dataclasses import replace

import pytest

from jitgen.benchmarks import oracles, suites
from jitgen.benchmarks.cases import (
    Convolution,
    Network,
    PostGemm,
    RaggedSums,
    Recurrent,
    Reduction,
    Staging,
)
from jitgen.benchmarks.libraries import LIBRARIES, load_adapter
from jitgen.benchmarks.libraries.settings import environment_for
from jitgen.benchmarks.processes import Worker

KERNELS = [PostGemm("postgemm", 3, 21), Staging("staging", (4, 5, 19), 16, 1)]
REDUCTIONS = [
    Reduction("sum", "sum", (19,), (0,)),
    Reduction("mean", "mean", (3, 4, 5), (0, 2)),
    Reduction("max", "max", (6, 7), (1,)),
]
LSTM, GRU, AUGRU = (Recurrent(cell, cell, 4, 3, 5, 8) for cell in ("LSTM", "GRU", "AUGRU"))
INFERENCE = [LSTM, GRU, *(replace(c, name=f"{c.name}-frame", steps=1) for c in (LSTM, GRU))]
GRADIENTS = [replace(c, name=f"{c.name}-gradients", task="gradients") for c in (LSTM, GRU)]
AUGRU_GRADIENTS = replace(AUGRU, task="gradients")
STEPS = [replace(c, name=f"{c.name}-step", task="step") for c in (LSTM, GRU)]
BFLOAT16, FLOAT16, INT8 = (
    [replace(c, name=f"{c.name}-{dtype}", dtype=dtype) for c in (LSTM, GRU)]
    for dtype in ("bfloat16", "float16", "int8")
)
CONVOLUTIONS = [
    replace(case, name=f"{case.name}-{layout}", channels_last=layout == "last")
    for case in (
        Convolution("1d", 2, 5, 3, 1, (7,), 4, 2, 1),
        Convolution("grouped", 2, 4, 6, 2, (3, 5), 3, 2, 1),
        Convolution("3d", 1, 3, 2, 1, (2, 3, 4), 2, 2, 0),
        Convolution("forward-1d", 2, 5, 3, 1, (17,), 3, 1, 2, 3, transposed=False),
        Convolution("forward-grouped", 2, 4, 6, 2, (6, 5), 3, 2, 1, transposed=False),
    )
    for layout in ("last", "first")
]
COMMON = [*REDUCTIONS, *INFERENCE, *CONVOLUTIONS]
LIGHT_GRU = Recurrent("LiGRU", "LiGRU", 4, 3, 5, 8, task="gradients")
TRAINING = [*GRADIENTS, *STEPS, LIGHT_GRU, replace(LIGHT_GRU, name="LiGRU-step", task="step")]
RAGGED = RaggedSums("ragged", 9, 30)
TRAINING += [
    Convolution("dw", 2, 4, 6, 2, (6, 5), 3, 2, 1, transposed=False, weight_gradient=True),
    Network("unet", "unet", (1, 3, 8, 8)),
    Network("denoiser", "denoiser", (2, 1, 256)),
]
FUSED = [
    replace(case, shapes=tuple(tuple(min(n, 21) for n in shape) for shape in case.shapes))
    for case in suites.FUSED
]
STATISTICS = [replace(case, shape=(9, 20)) for case in suites.STATISTICS]
IN_PROCESS = {
    "numpy": [*FUSED, *STATISTICS, RAGGED, *KERNELS, *REDUCTIONS],
    "torch": [RAGGED, *COMMON, *TRAINING, *BFLOAT16, *FLOAT16, *INT8],
    "onnxruntime": [*COMMON, *FLOAT16, INT8[0]],
    "jitgen": [
        *FUSED,
        *STATISTICS,
        RAGGED,
        *KERNELS,
        *COMMON,
        *TRAINING,
        AUGRU_GRADIENTS,
        BFLOAT16[1],
        FLOAT16[1],
        INT8[1],
    ],
}


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning", "ignore:PyTorch runs")
@pytest.mark.filterwarnings("ignore:.*quantiz.*deprecated")
@pytest.mark.parametrize(
    ("library", "case"),
    [
        pytest.param(library, case, id=f"{library}-{case.name}")
        for library, cases in IN_PROCESS.items()
        for case in cases
    ],
)
def test_every_variant_is_right(library, case):
    reference = oracles.expected(case)
    errors = {
        job.variant: oracles.relative_error(job.read(job.call()), reference)
        for job in load_adapter(library).jobs(case, case.inputs(), 1)
    }
    assert errors
    assert max(errors.values()) <= case.tolerance, errors


@pytest.mark.parametrize(
    ("library", "case"),
    [("torch", AUGRU_GRADIENTS), ("onnxruntime", INT8[1]), ("onnxruntime", BFLOAT16[0])],
)
def test_a_library_without_the_operator_offers_nothing(library, case):
    assert not list(load_adapter(library).jobs(case, case.inputs(), 1))


@pytest.mark.fuzz
@pytest.mark.parametrize("library", ["torch", "jax", "numba", "numexpr", "bottleneck"])
def test_the_compilers_get_the_formulas_right(library):
    if not LIBRARIES[library].installed():
        pytest.skip(LIBRARIES[library].how_to_install)
    cases = [*FUSED, *STATISTICS, LIGHT_GRU]
    with contextlib.closing(Worker(library, 1, None, environment_for(library, 1, None))) as worker:
        worker.version()
        timings = [worker.ask("prepare", c, oracles.expected(c), 0.001) for c in cases]
    assert {timing.right for timing in timings if timing} == {True}


@pytest.fixture(scope="module")
def onednn():
    """It needs a process of its own, for its C++ and OpenMP runtimes."""
    if not LIBRARIES["onednn"].installed():
        pytest.skip(LIBRARIES["onednn"].how_to_install)
    with contextlib.closing(
        Worker("onednn", 1, None, environment_for("onednn", 1, None))
    ) as worker:
        assert worker.version().startswith("3.")
        yield worker


@pytest.mark.parametrize("case", [*COMMON, AUGRU, *GRADIENTS, INT8[0]], ids=lambda case: case.name)
def test_onednn_is_right(onednn, case):
    assert onednn.ask("prepare", case, oracles.expected(case), 1e-3).error <= case.tolerance


def test_onednn_augru_is_flagged_for_its_gradients_alone(onednn):
    reference = oracles.expected(AUGRU_GRADIENTS)
    assert not onednn.ask("prepare", AUGRU_GRADIENTS, reference, 1e-3).right
    assert onednn.ask("prepare", AUGRU_GRADIENTS, {"y": reference["y"]}, 1e-3).right
