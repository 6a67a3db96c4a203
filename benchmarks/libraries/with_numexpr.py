"""numexpr's way to run the fused functions that are one element-wise formula."""

from collections.abc import Iterator
from functools import partial

import numexpr

from jitgen.benchmarks.cases import Arrays, Case, Fused, numbered
from jitgen.benchmarks.formulas import EARTH_DIAMETER
from jitgen.benchmarks.libraries import Job

_FORMULAS = {
    "tiny": "2 * x0 + x1 * x1",
    "snake": "x0 + sin(x1 * x0) ** 2 / x1",
    "haversine": f"{EARTH_DIAMETER} * arcsin(sqrt("
    "sin((x2 - x0) / 2) ** 2 + cos(x0) * cos(x2) * sin((x3 - x1) / 2) ** 2))",
}


def version() -> str:
    return str(numexpr.__version__)


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    numexpr.set_num_threads(threads)
    if isinstance(case, Fused) and (formula := _FORMULAS.get(case.function.__name__)):
        yield Job("evaluate", partial(numexpr.evaluate, formula, data), numbered)
