"""Which names a function's bytecode reads or assigns to, and which attributes it takes of them."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

# The attributes that code reads of a value, each with its own. None says that the value is used in
# some other way.
Uses = dict[str, "Uses"] | None


def parameter_uses(function: Any, parameter: int | str) -> Uses:
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if isinstance(parameter, int):
        parameter = names[parameter] if parameter < code.co_argcount else ""
    return names_used(code).get(("local", parameter), {}) if parameter in names else None


@functools.lru_cache(maxsize=1024)
def names_used(code: CodeType) -> dict[tuple[str, str], Uses]:
    found: dict[Any, Any] = {}
    for path in _paths(code):
        level = found
        for name in path[:-1]:
            if (level := level.setdefault(name, {})) is None:
                break
        else:
            level[path[-1]] = None
    return found


def _paths(code: CodeType) -> Iterator[list[Any]]:
    """Each name that the code loads or assigns to, then the attributes that it takes in turn."""
    path: list[Any] = []
    for instruction in dis.get_instructions(code):
        opname, argument = instruction.opname, instruction.argval
        if opname == "EXTENDED_ARG":
            continue
        if path and opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(argument)
            continue
        yield from [path] if path else ()
        path = []
        if opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            path = [("global", argument)]
        elif opname in ("STORE_GLOBAL", "STORE_DEREF"):
            yield [("assigned global" if opname == "STORE_GLOBAL" else "assigned cell", argument)]
        elif "LOAD_FAST" in opname or opname == "LOAD_DEREF":
            *others, last = argument if isinstance(argument, tuple) else (argument,)
            yield from ([("local", name)] for name in others)
            path = [("local", last)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)
