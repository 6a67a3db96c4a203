"""What the two decorators share: a user's function, its options, and its listing."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jitgen.asm.assembler import Kernel
from jitgen.asm.program import Program
from jitgen.isa import EXTRA_FEATURES, Isa, extended
from jitgen.origins import running_user_code
from jitgen.runtime.machine import cache, cpu, dispatch
from jitgen.runtime.machine.dispatch import levels_named
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.steps import Steps


class Body(NamedTuple):
    """A user's function, with the values of its keyword-only parameters."""

    name: str
    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    spelling: str  # tells apart options that are only equal, as 0.0 and -0.0 are

    def __repr__(self) -> str:
        return f"{self.name}({self.spelling})"

    def emit(self, *arguments: object) -> Any:
        with running_user_code():
            return self.function(*arguments, **dict(self.options))


class Definition(ABC):
    """Keyword-only parameters of the function are options: each value gets code of its own."""

    def __init__(
        self, function: Callable[..., Any], reserved: tuple[str, ...] = (), features: object = ()
    ) -> None:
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
        self._features = _checked_features(features)
        self._usual: Launch | None = None  # for calls that give no option

    def __reduce__(self) -> str:
        """Pickle by name, as a function does."""
        return str(getattr(self._function, "__qualname__", self._name))

    def listing(self, isa: str | Sequence[str] | None = None, **options: Any) -> Any:
        """The code for any ISA level or levels, by default the active one. Nothing is run.

        `format=` is "asm", "gas", "html" or "bin", unless the kernel has an option of that name.
        """
        from jitgen.asm.listing import render

        form = "asm" if "format" in self._options else options.pop("format", "asm")
        return render([self._program(level, options) for level in levels_named(isa)], form)

    @abstractmethod
    def __call__(self, *values: Any, **options: Any) -> Any: ...

    @abstractmethod
    def _generate(self, body: Body, isa: Isa) -> Kernel: ...

    @abstractmethod
    def _plan(self, body: Body, steps: Steps, *arguments: Any) -> Any: ...

    def _program(self, level: Isa, options: Mapping[str, Any]) -> Program:
        return self._generate(self._body(options), self._extended(level)).program

    def _extended(self, level: Isa) -> Isa:
        wide = [feature for feature in self._features if feature.startswith("avx512")]
        if wide and not level.avx512:
            raise ValueError(f"{self._name} needs {wide[0]}, and so an avx512 level; got {level}")
        return extended(level, self._features)

    def _target(self) -> dispatch.Target:
        target = dispatch.target()
        if target.is_native and (missing := sorted(set(self._features) - cpu.features())):
            raise RuntimeError(
                f"{self._name} needs {', '.join(missing)}, which this CPU lacks. "
                "`use_isa(..., emulate=True)` can run it."
            )
        return target._replace(isa=self._extended(target.isa))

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


def _checked_features(features: Any) -> tuple[str, ...]:
    names = [features] if isinstance(features, str) else features
    if not isinstance(names, list | tuple | set) or not all(n in EXTRA_FEATURES for n in names):
        raise ValueError(f"features must be among {', '.join(EXTRA_FEATURES)}; got {features!r}")
    return tuple(sorted(set(names)))


@cache.planned
def _launch_for(definition: Definition, body: Body) -> Launch:
    return Launch(functools.partial(definition._plan, body))
