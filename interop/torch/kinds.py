"""The operators' `kind` argument: a built-in cell's name, or a user's cell and `clip` as JSON.

A saved program holds the equations in that way, so it loads where the cell is not defined.
"""

import json
from functools import lru_cache

from jitgen.interop.torch import dynamo
from jitgen.runtime.ops.rnn.cell_function import CellFunction

_BUILT_IN_STATES = {"rnn": 1, "gru": 1, "augru": 1, "lstm": 2}


def is_custom(kind: str) -> bool:
    return kind.startswith("{")


def kind_of(cell: CellFunction, clip: float | None = None) -> str:
    options = {} if clip is None else {"clip": clip}
    return json.dumps(cell.__getstate__() | options, separators=(",", ":"))


def clip_of(kind: str) -> float | None:
    return json.loads(kind).get("clip")  # type: ignore[no-any-return]


@lru_cache(maxsize=256)
def cell_of(kind: str) -> CellFunction:
    cell = object.__new__(CellFunction)
    cell.__setstate__(json.loads(kind))
    return cell


@dynamo.constant
def name_of(kind: str) -> str:
    return cell_of(kind).__name__ if is_custom(kind) else kind.upper()


@dynamo.constant
def state_count(kind: str) -> int:
    return _BUILT_IN_STATES.get(kind) or cell_of(kind).states
