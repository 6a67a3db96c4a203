"""NumPy's way to run each case."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from jitgen.benchmarks.cases import (
    Arrays,
    Case,
    Fused,
    PostGemm,
    RaggedSums,
    Reduction,
    Staging,
    Statistic,
    aligned_copy,
    numbered,
)
from jitgen.benchmarks.libraries import Job
from jitgen.benchmarks.oracles import gate_gradients, staged


def version() -> str:
    return np.__version__


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    match case:
        case Fused():
            yield Job("function", partial(case.function, *data.values()), numbered)
        case Statistic():
            yield Job("function", partial(getattr(np, case.operation), data["x"], case.axis))
        case RaggedSums():
            pieces = case.pieces(data)
            yield Job(
                "a call each", lambda: [*map(np.ndarray.sum, pieces)], lambda y: {"y": np.array(y)}
            )
        case Reduction():
            # The method skips the dispatch that the function of the same name goes through.
            yield Job("method", partial(getattr(data["x"], case.operation), case.axes))
        case PostGemm():
            yield Job("array expressions", partial(gate_gradients, **data), dict)
        case Staging():
            yield Job("plain copy of the result", aligned_copy(staged(case, data["d_out"])).copy)
