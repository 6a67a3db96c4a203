"""Times calls on both sides of the lines that the PyTorch adapter's cost rule draws.

Run `python -m jitgen.benchmarks.torch_costs [TEXT]`, for the cases whose names hold TEXT. Each time
is given as a multiple of stock PyTorch's: with jitgen's kernels forced, and as the rule decides.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import nn

import jitgen
from jitgen.benchmarks.timing import time_round
from jitgen.interop.torch import accelerate, costs

ROUNDS, ROUND_SECONDS = 3, 0.01


class CostCase(NamedTuple):
    module: str
    sizes: tuple[int, ...]
    shape: tuple[int, ...]
    training: bool
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        task = "training" if self.training else "inference"
        return f"{self.module}{self.sizes} on {self.shape}, {str(self.dtype)[6:]} {task}"


def cases() -> Iterator[CostCase]:
    for training in (False, True):
        for rows in (1, 32, 256):
            for units in (32, 256):
                yield CostCase("LSTMCell", (units, units), (rows, units), training)
            yield CostCase("GRUCell", (64, 64), (rows, 64), training, torch.bfloat16)
        for module in ("RNN", "GRU", "LSTM"):
            for steps in (1, 4, 16, 128):
                yield CostCase(module, (64, 64), (steps, 8, 64), training)
        for frames in (60, 90, 400):
            yield CostCase("ConvTranspose1d", (514, 1, 1024, 256), (1, 514, frames), training)
        for pixels in (4, 16, 64):
            for batch in (1, 4):
                shape = batch, 32, pixels, pixels
                yield CostCase("ConvTranspose2d", (32, 16, 2, 2), shape, training)


def _call(module: nn.Module, x: torch.Tensor) -> Callable[[], None]:
    def call() -> None:
        results = module(x)
        y = results[0] if isinstance(results, tuple) else results
        if y.requires_grad:
            y.sum().backward()

    return call


def without_rule() -> AbstractContextManager[Any]:
    """Has jitgen run calls of any size."""

    def never(*_: object, **__: object) -> bool:
        return False

    return mock.patch.multiple(
        costs, recurrence_is_slower=never, convolution_is_slower=never, CELLS_TRAIN_SLOWER=False
    )


def measure(case: CostCase) -> str:
    stock = getattr(nn, case.module)(*case.sizes, dtype=case.dtype)
    x = torch.randn(case.shape, dtype=case.dtype)
    stock_call, call = _call(stock, x), _call(accelerate(copy.deepcopy(stock)), x)

    def seconds(call: Callable[[], None], context: AbstractContextManager[Any]) -> float:
        with context:
            call()
            return time_round(call, ROUND_SECONDS)

    with torch.set_grad_enabled(case.training), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "PyTorch runs")
        with jitgen.trace() as kernels:
            call()
        rounds = [
            (
                seconds(stock_call, nullcontext()),
                seconds(call, without_rule()),
                seconds(call, nullcontext()),
            )
            for _ in range(ROUNDS)
        ]
    base, forced, ruled = map(min, zip(*rounds))
    runner = "jitgen" if kernels else "PyTorch"
    return f"{base * 1e6:9.0f} {forced / base:7.2f} {ruled / base:7.2f}  {runner:8} {case}"


if __name__ == "__main__":
    print(" stock µs  forced   ruled  run by")
    for case in cases():
        if " ".join(sys.argv[1:]) in str(case):
            print(measure(case), flush=True)
