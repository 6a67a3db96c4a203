"""A case from its shape, which is written as a report prints it."""

import re
from dataclasses import replace
from typing import Any

from jitgen.benchmarks.cases import Case, Convolution, Recurrent, Reduction
from jitgen.benchmarks.user_files import shape_of

_COUNT, _SIZES = r"[1-9]\d*", r"[1-9]\d*(?:x[1-9]\d*)*"
_REDUCTION = rf"(sum|mean|max) ({_SIZES}) over (\d+(?:,\d+)*)"
_RECURRENT = rf"(LSTM|GRU|AUGRU) ({_COUNT})>({_COUNT}), T=({_COUNT}), N=({_COUNT})"
_CONVOLUTION = (
    rf"(transposed )?({_COUNT})>({_COUNT})(?: g({_COUNT}))?, ({_SIZES}), k({_COUNT})"
    rf"(?: s({_COUNT}))?(?: p(\d+))?(?: d({_COUNT}))?, N=({_COUNT})"
)
EXAMPLES = {
    "reduce": "sum 1000x1000 over 1",
    "rnn": "LSTM 100>200, T=50, N=32",
    "train": "GRU 8>64, T=96, N=32",
    "conv": "64>128 g1, 56x56, k3 s1 p1 d1, N=1",
}


def cases_for(suite: str, text: str, name: str, dtype: str) -> list[Case]:
    if suite not in EXAMPLES:
        raise ValueError(f"--shape is for the suites {', '.join(EXAMPLES)}; got {suite}")
    pattern = {"reduce": _REDUCTION, "conv": _CONVOLUTION}.get(suite, _RECURRENT)
    if not (match := re.fullmatch(pattern, " ".join(text.split()))):
        raise ValueError(f"--shape for {suite} must be like {EXAMPLES[suite]!r}; got {text!r}")
    if suite == "reduce":
        return [_reduction(name, *match.groups())]
    if suite == "conv":
        return _convolutions(name, *match.groups())
    cell: Any = match[1]
    inputs, units, steps, batch = map(int, match.groups()[1:])
    case = Recurrent(name, cell, steps, batch, inputs, units, dtype)
    return [replace(case, task="gradients", group="gradients") if suite == "train" else case]


def _reduction(name: str, operation: Any, sizes: str, over: str) -> Case:
    shape, axes = shape_of(sizes), tuple(sorted(set(map(int, over.split(",")))))
    if axes[-1] >= len(shape):
        raise ValueError(f"--shape {sizes} has no axis {axes[-1]}")
    return Reduction(name, operation, shape, axes)


def _convolutions(name: str, transposed: str | None, *fields: str | None) -> list[Case]:
    size, defaults = shape_of(str(fields[3])), (0, 0, 1, 0, 0, 1, 0, 1, 0)
    numbers = [int(text or n) for text, n in zip((*fields[:3], None, *fields[4:]), defaults)]
    inputs, outputs, groups, _, kernel, stride, padding, dilation, batch = numbers
    case = Convolution(
        name, batch, inputs, outputs, groups, size, kernel, stride, padding, dilation
    )
    case = replace(case, transposed=bool(transposed))
    if len(size) > 3 or inputs % groups or outputs % groups or min(case.out_size) < 1:
        raise ValueError(
            "--shape needs at most three sizes, groups that divide the channels, and an output; "
            f"got {case.describe()}"
        )
    kind = "channels" if transposed else "forward"
    return [
        replace(case, group=f"{kind}-{n}", channels_last=n == "last") for n in ("last", "first")
    ]
