"""What the two decorators share: a user's function, its options, and its listing."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from jitgen.asm.assembler import Kernel
from jitgen.isa import Isa, isa_named
from jitgen.kernels.loops.elementwise import Body
from jitgen.runtime.machine import cache, dispatch
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.steps import Steps


class Definition(ABC):
    """Keyword-only parameters of the function are options: each value gets code of its own."""

    def __init__(self, function: Callable[..., Any], reserved: tuple[str, ...] = ()) -> None:
        if not callable(function):
            raise TypeError(f"the decorator takes a function, or only keywords; got {function!r}")
        functools.update_wrapper(self, function)
        self._function = function
        self._name: str = getattr(function, "__name__", type(function).__name__)
        parameters = inspect.signature(function).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise TypeError(f"{self._name} must name each parameter, without *args or **kwargs")
        self._positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
        self._options = {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}
        if taken := self._options.keys() & {"isa", *reserved}:
            raise TypeError(f"{self._name} cannot have an option named {min(taken)!r}")
        self._usual: Launch | None = None  # for calls that give no option

    def __reduce__(self) -> str:
        """Pickle by name, as a function does."""
        return str(getattr(self._function, "__qualname__", self._name))

    def listing(self, isa: str | None = None, **options: Any) -> str:
        """The code for any ISA level, by default the active one. Nothing is run."""
        level = dispatch.target().isa if isa is None else isa_named(isa)
        return self._generate(self._body(options), level).program.asm

    @abstractmethod
    def __call__(self, *values: Any, **options: Any) -> Any: ...

    @abstractmethod
    def _generate(self, body: Body, isa: Isa) -> Kernel: ...

    @abstractmethod
    def _plan(self, body: Body, steps: Steps, *arguments: Any) -> Any: ...

    def _launch(self, options: Mapping[str, Any]) -> Launch:
        launch = _launch_for(self, self._body(options))
        if not options:
            self._usual = launch
        return launch

    def _body(self, given: Mapping[str, Any]) -> Body:
        options = self._options | dict(given)
        for name, value in options.items():
            if name not in self._options:
                known = ", ".join(self._options) or "none"
                raise TypeError(f"{self._name} has no option {name!r}; it has {known}")
            if value is inspect.Parameter.empty:
                raise TypeError(f"{self._name} needs a value for its option {name!r}")
            try:
                hash(value)
            except TypeError:
                raise TypeError(f"option {name} must be hashable; got {value!r}") from None
        spelling = ", ".join([f"{name}={value!r}" for name, value in options.items()])
        return Body(self._name, self._function, tuple(options.items()), spelling)

    def _check_count(self, values: tuple[object, ...], names: list[str]) -> None:
        if len(values) != len(names):
            raise TypeError(
                f"{self._name} takes {len(names)} values ({', '.join(names)}); got {len(values)}"
            )


@cache.planned
def _launch_for(definition: Definition, body: Body) -> Launch:
    return Launch(functools.partial(definition._plan, body))
