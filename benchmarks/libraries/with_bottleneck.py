"""Bottleneck's way to compute a statistic. It has only the forms that skip NaN."""

from collections.abc import Iterator
from functools import partial

import bottleneck

from jitgen.benchmarks.cases import Arrays, Case, Statistic
from jitgen.benchmarks.libraries import Job


def version() -> str:
    return str(bottleneck.__version__)


def jobs(case: Case, data: Arrays, threads: int) -> Iterator[Job]:
    if isinstance(case, Statistic):
        name = f"nan{case.operation.removeprefix('nan')}"
        yield Job(name, partial(getattr(bottleneck, name), data["x"], case.axis))
