"""`jitgen.benchmark`: any call, timed at each ISA level beside what it replaces."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import jitgen
from jitgen.benchmarks.cases import TOLERANCES, Arrays
from jitgen.benchmarks.oracles import relative_error
from jitgen.benchmarks.results import Contender, Report, Row, Timing, cpu_name
from jitgen.benchmarks.table import report_text
from jitgen.benchmarks.timing import time_round

Function = Callable[..., Any]

_TOLERANCES = TOLERANCES | {"float64": 1e-10, "int8": 0}


class Benchmark(NamedTuple):
    """The figures, by ISA level and by the names in `against`. It prints as a table."""

    seconds: dict[str, float]
    ratios: dict[str, float]  # for each level that is right: the fastest other time over its own
    errors: dict[str, float]  # relative to the largest entry of the first result
    agree: bool
    report: Report

    def __repr__(self) -> str:
        return report_text(self.report)


def benchmark(
    function: Function,
    *args: Any,
    isas: Sequence[str] | None = None,
    against: Function | Mapping[str, Function] | None = None,
    rounds: int = 3,
    seconds: float = 0.06,
) -> Benchmark:
    """Time `function(*args)` at each ISA level, and check that the results agree.

    `isas` are by default all that the CPU runs. `against` is another function of the same
    arguments, or several by name; for a `jit` function it is the plain NumPy one unless given.
    Each takes `rounds` turns of `seconds`. Arrays that a function writes count as its results.
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {function!r}")
    if not (rounds >= 1 and 0 < seconds < math.inf):
        raise ValueError(f"rounds and seconds must be positive; got {rounds} and {seconds}")
    calls = {Contender(name, name, "peer"): f for name, f in _others(function, against).items()}
    calls |= {Contender(f"jitgen {n}", "jitgen", "jitgen", n): function for n in _levels(isas)}

    sizes = ["x".join(map(str, arg.shape)) for arg in args if getattr(arg, "shape", None)]
    row = Row(_name_of(function), "", ", ".join(sizes), 0, 0)
    timed, reference = {}, None
    for contender, call in calls.items():
        own = [copy.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        with _level(contender):
            results = dict(_arrays("result", call(*own))) or dict(_arrays("arguments", own))
        results = {name: array.copy() for name, array in results.items()}
        reference = reference or results
        error = relative_error(results, {name: _wide(a) for name, a in reference.items()})
        row.timings[contender.label] = Timing("", error, error <= _tolerance(results))
        timed[contender] = partial(call, *(args if _unchanged(args, own) else own))
    for _ in range(rounds):
        for contender, call in timed.items():
            with _level(contender):
                row.timings[contender.label].rounds.append(time_round(call, seconds))

    report = Report("function", "float32", jitgen.get_num_threads(), cpu_name(), list(calls))
    report.rows, report.versions = [row], {"jitgen": jitgen.__version__, "NumPy": np.__version__}
    timings = {each.isa or each.label: row.timings[each.label] for each in calls}
    ratios = {each.isa: row.ratio(each.label, report.labels("peer")) for each in calls}
    return Benchmark(
        {name: timing.seconds for name, timing in timings.items()},
        {isa: ratio for isa, ratio in ratios.items() if isa and ratio},
        {name: timing.error for name, timing in timings.items()},
        all(timing.right for timing in timings.values()),
        report,
    )


def _others(function: Function, against: object) -> Mapping[str, Function]:
    if against is None:
        is_jit = hasattr(function, "explain") and hasattr(function, "__wrapped__")
        return {"NumPy": vars(function)["__wrapped__"]} if is_jit else {}
    others: Any = against if isinstance(against, Mapping) else {_name_of(against): against}
    if not all(map(callable, others.values())):
        raise TypeError(f"against must be a function, or functions by name; got {against!r}")
    return {str(name): other for name, other in others.items()}


def _levels(isas: Sequence[str] | None) -> list[str]:
    native = jitgen.supported_isas()
    asked = native if isas is None else [isas] if isinstance(isas, str) else isas
    levels = list(dict.fromkeys(str(name).lower() for name in asked))
    if not levels or not set(levels) <= set(native):
        raise ValueError(
            f"isas must be among the levels that this CPU runs ({', '.join(native)}), since a time "
            f"under emulation means nothing; got {isas!r}"
        )
    return levels


def _level(contender: Contender) -> contextlib.AbstractContextManager[None]:
    return jitgen.use_isa(contender.isa) if contender.isa else contextlib.nullcontext()


def _name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray[Any, Any]]]:
    if isinstance(value, tuple | list | Mapping):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from _arrays(f"{name}[{key}]", item)
    elif value is not None:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        if array.dtype.kind in "fiub" or array.dtype.name == "bfloat16":
            yield name, array


def _wide(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array.astype(np.float64)


def _tolerance(results: Arrays) -> float:
    return max((_TOLERANCES.get(array.dtype.name, 0) for array in results.values()), default=0)


def _unchanged(given: Sequence[Any], copies: Sequence[Any]) -> bool:
    """The caller's own arrays are timed, for their strides, unless the function writes to them."""
    pairs = [(a, b) for a, b in zip(given, copies) if isinstance(a, np.ndarray)]
    return all(a.tobytes() == b.tobytes() for a, b in pairs)
