"""`jitgen bench calls`: what a call costs around its kernel, on small and ever-changing shapes."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import jitgen
from jitgen.benchmarks.timing import time_round

_SECONDS = 0.05

Timed = Callable[[], object]


class _Row(NamedTuple):
    name: str
    call: Timed
    beside: str
    other: Timed


class _Scaling(NamedTuple):
    address: int
    length: int
    factor: float


@jitgen.elementwise
def _product_plus_one(v: Any, x: Any, y: Any) -> Any:
    return x * y + 1


@jitgen.custom_kernel(_Scaling)
def _nothing(asm: Any) -> None:
    """Only the call is timed."""


def run(rounds: int) -> int:
    print(f"  {'Microseconds a call':<40}{'jitgen':>9}{'beside':>24}{'':>9}{'ratio':>7}")
    for name, call, beside, other in _rows():
        call(), other()  # code is generated
        times = [[time_round(timed, _SECONDS) for timed in (call, other)] for _ in range(rounds)]
        own, theirs = (1e6 * min(column) for column in zip(*times))
        print(f"  {name:<40}{own:>9.2f}{beside:>24}{theirs:>9.2f}{theirs / own:>7.2f}", flush=True)
    return 0


def _rows() -> Iterator[_Row]:
    x, out = np.ones(16, np.float32), np.zeros((), np.float32)
    plain = partial(jitgen.sum, x)
    yield _Row("sum of 16", plain, "NumPy", x.sum)
    for name, call in {
        "sum of 16, with out=": partial(jitgen.sum, x, out=out),
        "an elementwise kernel on 16": partial(_product_plus_one, x, x),
        "a custom kernel": partial(_nothing, x, 16, 2.0),
    }.items():
        yield _Row(name, call, "the plain sum", plain)

    square = np.ones((300, 300), np.float32)
    by_order = (partial(_product_plus_one, a, a) for a in (square.T, square))
    yield _Row("elementwise on 300x300, Fortran order", next(by_order), "C order", next(by_order))

    if importlib.util.find_spec("torch"):
        import torch

        torch.set_num_threads(jitgen.get_num_threads())
        weight = np.ones((16, 8, 4), np.float32)
        signals = [np.ones((1, 16, length), np.float32) for length in range(20, 520)]
        layer = jitgen.ConvTranspose(weight, stride=2)
        stock = partial(torch.conv_transpose1d, weight=torch.from_numpy(weight), stride=2)
        ours, theirs = itertools.cycle(signals), itertools.cycle(map(torch.from_numpy, signals))
        yield _Row(
            "ConvTranspose, a new length each call",
            lambda: layer(next(ours)),
            "PyTorch",
            lambda: stock(next(theirs)),
        )
