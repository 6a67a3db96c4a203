"""`jit`: a NumPy function as fused machine code."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from jitgen.runtime.machine.dispatch import levels_named
from jitgen.runtime.machine.launch import Launch, run_once
from jitgen.runtime.ops.checks import real_array, writable
from jitgen.runtime.ops.jit import captures, explaining, planner
from jitgen.runtime.ops.jit.captures import LEAVES, Capture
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

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        if not kwargs:  # the arguments may be as they would be flattened, which saves a look
            result = self._launch.replay((out, self.__wrapped__, None, args))
            if result is not None:
                return result
        if out is None and _holds_stand_ins((*args, *kwargs.values())):
            return self.__wrapped__(*args, **kwargs)
        capture = Capture()
        arguments = self._flattened(capture, args, out, kwargs)
        if capture.opaque is None:
            return self._launch.run(*arguments)
        return run_once(functools.partial(self._plan, numbers_vary=True), *arguments)

    def explain(self, /, *args: Any, out: Any = None, **kwargs: Any) -> str:
        """The graph and the loops of each kernel that such a call runs. Nothing is computed."""
        capture = Capture()
        arguments = self._flattened(capture, args, out, kwargs)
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

    def _flattened(
        self, capture: Capture, args: tuple[Any, ...], out: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        function = self.__wrapped__

        def flattened(parameter: int | str, value: Any) -> Any:
            if type(value) in LEAVES:
                return value
            if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
                return real_array(f"argument {parameter}", value)
            return capture.flattened(value, captures.parameter_uses(function, parameter))

        flat = capture.flattened(function)
        if out is not None:
            out = tuple(map(writable, out)) if isinstance(out, tuple) else writable(out)
        named = tuple([(sys.intern(name), flattened(name, x)) for name, x in kwargs.items()])
        return out, flat, named or None, tuple(map(flattened, range(len(args)), args))


def jit(function: Callable[..., Any], /) -> Jit:
    """Turn a function that is written with NumPy into fused machine code.

    It is run on stand-ins for its arrays, to learn what it computes. Sizes and the values of
    numbers are no part of the code. What cannot be traced raises a `TypeError`.
    """
    return Jit(function)


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return ()


def _holds_stand_ins(values: Any) -> bool:
    if type(values) in (tuple, list, dict):
        return any(map(_holds_stand_ins, values.values() if type(values) is dict else values))
    return isinstance(values, StandIn)
