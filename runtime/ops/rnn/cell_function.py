"""`jitgen.cell`: a recurrent cell written as a NumPy function."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from jitgen.expr import ops, storing
from jitgen.expr.graph import Node, variables
from jitgen.expr.tracing import Element, TraceError, Tracer, result_node
from jitgen.kernels.rnn.cell import Cell, diagonal, state
from jitgen.kernels.rnn.custom import custom_cell, product_variables
from jitgen.origins import running_user_code
from jitgen.runtime.ops.checks import integer

MAX_GATES = 16  # with the widest layer, offsets in a panel of weights still fit in 32 bits
MAX_STATES = 64  # and diagonals
MAX_COST = 2000  # about 20 LSTMs; generating more would take many seconds
_PICKLE_VERSION = 1


def cell(
    gates: int, states: int = 1, *, diagonals: int = 0
) -> Callable[[Callable[..., Any]], CellFunction]:
    """Make an element-wise NumPy function `f(wx, uh, *states)` into a cell for `Recurrent`.

    `wx[k]` is `W_k x + b_ih_k`, and `uh[k]` is `U_k h + b_hh_k`. The function returns the new
    state, or a tuple of them; the first is `h`, the output. With `diagonals`, a last argument holds
    so many learned vectors, each with one weight for each unit.
    """
    counts = (
        integer("gates", gates, 1, MAX_GATES),
        integer("states", states, 1, MAX_STATES),
        integer("diagonals", diagonals, 0, MAX_STATES),
    )
    return lambda function: CellFunction(function, *counts)


class CellFunction:
    """What `jitgen.cell` returns. It can still be called, and `print` shows its equations.

    The function runs once, so numbers that it reads from outside are fixed from then on.
    """

    __module__ = "jitgen"  # so that a pickle names nothing private

    def __init__(
        self, function: Callable[..., Any], gates: int, states: int, diagonals: int
    ) -> None:
        if not callable(function):
            raise TypeError(f"jitgen.cell decorates a function; got {type(function).__name__}")
        name = getattr(function, "__name__", type(function).__name__)
        self._define(name, gates, _trace(function, name, gates, states, diagonals), diagonals)
        functools.update_wrapper(self, function, updated=())

    def _define(self, name: str, gates: int, next_states: list[Node], diagonals: int) -> None:
        if (cost := ops.cost(next_states)) > MAX_COST:
            raise ValueError(f"{name} takes about {cost} instructions; the limit is {MAX_COST}")
        if set(product_variables("wx", gates)).isdisjoint(variables(next_states)):
            raise ValueError(f"{name} ignores its input; some state must depend on wx")
        self.__name__, self._next_states = name, next_states
        self.gates, self.states, self.diagonals = gates, len(next_states), diagonals

    def _graph(self, clip: float | None = None) -> Cell:
        symbol = re.sub(r"\W|^(?=\d)", "_", self.__name__, flags=re.ASCII)  # it names the kernels
        return custom_cell(symbol, self.gates, self._next_states, self.diagonals, clip)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "__wrapped__" not in vars(self):
            raise TypeError("a pickle holds a cell's equations, not its function; use Recurrent")
        return vars(self)["__wrapped__"](*args, **kwargs)

    def __repr__(self) -> str:
        return f"<cell {self.__name__}>"

    def __str__(self) -> str:
        return str(self._graph())

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """The equations as they were written, and no code."""
        return {
            "version": _PICKLE_VERSION,
            "name": self.__name__,
            "gates": self.gates,
            "diagonals": self.diagonals,
            "graph": storing.to_plain(self._next_states),
        }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        if stored["version"] != _PICKLE_VERSION:
            raise ValueError(f"this cell has pickle version {stored['version']}; upgrade jitgen")
        next_states = storing.from_plain(stored["graph"])
        self._define(stored["name"], stored["gates"], next_states, stored["diagonals"])


def checked_cell(cell: object) -> CellFunction:
    if not isinstance(cell, CellFunction):
        raise TypeError(
            "cell must be a function decorated with @jitgen.cell(gates=..., states=...); "
            f"got {type(cell).__name__}"
        )
    return cell


def _trace(
    function: Callable[..., Any], name: str, gates: int, states: int, diagonals: int
) -> list[Node]:
    arguments: list[Tracer] = [_stacked(product_variables(each, gates)) for each in ("wx", "uh")]
    arguments += [Element(state(index)) for index in range(states)]
    arguments += [_stacked(map(diagonal, range(diagonals)))] if diagonals else []
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        wanted = f"wx, uh, {states} state{'s' * (states > 1)}" + ", diagonals" * bool(diagonals)
        raise TypeError(f"{name} must take ({wanted}): {error}") from None
    with running_user_code():
        returned = function(*arguments)
    if returned is None:
        raise TypeError(f"{name} must return its new states; got None")
    results = [*returned] if isinstance(returned, tuple | list | _Stacked) else [returned]
    if len(results) != states:
        raise ValueError(f"{name} has states={states}, but returns {len(results)}")
    return [*map(result_node, results)]


def _stacked(nodes: Iterable[Node]) -> _Stacked:
    return _Stacked([*map(Element, nodes)])


class _Stacked(Tracer):
    """Stands in for an array `(gates, ...)`. Only its first axis can be indexed."""

    rank = 1

    def __init__(self, elements: list[Element]) -> None:
        self._elements = elements

    def operate(self, name: str, operands: tuple[Any, ...]) -> _Stacked:
        counts = {len(operand) for operand in operands if isinstance(operand, _Stacked)}
        if len(counts - {1}) > 1:
            raise ValueError(f"{name} cannot broadcast {min(counts)} and {max(counts)} gates")
        results = []
        for index in range(max(counts) if min(counts) else 0):
            each = tuple(x[index % len(x)] if isinstance(x, _Stacked) else x for x in operands)
            results.append(self._elements[0].operate(name, each))
        return _Stacked(results)

    def assign(self, value: Any) -> Self:
        for element, new in zip(self, value, strict=True):
            element.assign(new)
        return self

    def __len__(self) -> int:
        return len(self._elements)

    def __iter__(self) -> Iterator[Element]:
        return iter(self._elements)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Stacked(self._elements[index])
        if not hasattr(index, "__index__"):
            raise TraceError(f"the index {index!r}", "a number or a slice picks the gates")
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no index {index} among {len(self)} gates or diagonals")
        return self._elements[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        target = self[index]
        target.assign(target.operate("full_like", (target, value)))

    def __repr__(self) -> str:
        return f"<{len(self)} traced gates>"
