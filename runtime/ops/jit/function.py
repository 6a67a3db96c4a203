"""`jit`: a NumPy function as fused machine code."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

from jitgen.runtime.machine.dispatch import levels_named
from jitgen.runtime.machine.launch import Launch, run_once
from jitgen.runtime.ops.checks import writable
from jitgen.runtime.ops.jit import captures, explaining, planner
from jitgen.runtime.ops.jit.captures import Capture
from jitgen.runtime.ops.jit.stand_ins import StandIn


class Jit(captures.Wrapper):
    """Call it as you would the function, and optionally with `out=`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"jit takes a function; got {function!r}")
        functools.update_wrapper(self, function, updated=())
        if isinstance(function, Jit):
            function = self.__wrapped__ = function.__wrapped__
        name = re.sub(r"\W", "", getattr(function, "__name__", "function"), flags=re.ASCII)
        parameters = _parameters(function)
        if type(function) is FunctionType and "out" in parameters:
            raise TypeError(f"{name} cannot have a parameter named out; jit adds one")
        self._plan = functools.partial(planner.plan, planner.Header(name or "function", parameters))
        self._launch = Launch(self._plan)
        self._flatten: Callable[..., tuple[Any, ...]] | None = None  # that suited the last call

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if flatten := self._flatten:
            result = self._launch.replay(flatten(out, args, kwargs))
        else:
            result = self._launch.replay((out, self.__wrapped__, kwargs or None, args))
        return self._inspect_and_call(out, args, kwargs) if result is None else result

    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> str:
        """The graph and the loops of each kernel that such a call runs. Nothing is computed."""
        capture = Capture()
        arguments = capture.of_call(self.__wrapped__, args, kwargs)(_writable(out), args, kwargs)
        return explaining.explain(self._plan, arguments, capture.opaque)

    def listing(
        self, /, *args: Any, isa: str | Sequence[str] | None = None, format: str = "asm"
    ) -> Any:
        """The code that such a call runs, at any ISA level or levels. Nothing is computed."""
        from jitgen.asm.listing import render
        from jitgen.runtime.ops.dumping import kernels_of

        call = functools.partial(self, *args)
        return render([k for level in levels_named(isa) for k in kernels_of(call, level)], format)

    def __get__(self, owner: object, _type: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where another process can import it. cloudpickle takes the rest by value."""
        function = self.__wrapped__
        module, name = (getattr(self, field, "") for field in ("__module__", "__qualname__"))
        if getattr(sys.modules.get(module), name, None) is self:
            if module != "__main__":
                return name
            function.__qualname__ = f"{name}.__wrapped__"  # where pickle can find it
        return Jit, (function,)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def _inspect_and_call(self, out: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, capture = self.__wrapped__, Capture()
        if out is None and _holds_stand_ins((*args, *kwargs.values())):
            return function(*args, **kwargs)
        flatten = capture.of_call(function, args, kwargs)
        _, captured, named, positional = arguments = flatten(_writable(out), args, kwargs)
        if capture.opaque is not None:
            return run_once(functools.partial(self._plan, numbers_vary=True), *arguments)
        self._flatten = (
            None if captured is function and not named and positional is args else flatten
        )
        return self._launch.run(*arguments)


def jit(function: Callable[..., Any], /) -> Jit:
    """Turn a function that is written with NumPy into fused machine code.

    It is run on stand-ins for its arrays, to learn what it computes. Sizes and the values of
    numbers are no part of the code. What cannot be traced raises a `TypeError`.
    """
    return Jit(function)


def _writable(out: Any) -> Any:
    if isinstance(out, tuple):
        return tuple(map(writable, out))
    return None if out is None else writable(out)


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return ()


def _holds_stand_ins(values: Any) -> bool:
    if type(values) in (tuple, list, dict):
        return any(map(_holds_stand_ins, values.values() if type(values) is dict else values))
    return isinstance(values, StandIn)
