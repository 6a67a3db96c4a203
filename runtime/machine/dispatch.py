"""Which ISA level a call uses, and whether it runs on the emulator."""

import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from jitgen import _setup_lock
from jitgen.isa import LEVELS, Isa, isa_named
from jitgen.runtime.machine import cpu, settings


class Target(NamedTuple):
    isa: Isa
    emulate: bool = False
    dry: bool = False  # kernels are generated, but not run

    @property
    def is_native(self) -> bool:
        return not (self.emulate or self.dry)


_chosen: ContextVar[Target | None] = ContextVar("jitgen_target", default=None)
chosen_target = _chosen.get  # None by default. Equal targets are one object, for a launch's guards.
_only = cache(Target)


def target() -> Target:
    """What a call made now runs on."""
    return _chosen.get() or _default_target()


def active_isa() -> str:
    """The name of the ISA level that a call made now uses."""
    return target().isa.name


def levels_named(names: str | Sequence[str] | None) -> list[Isa]:
    """One level or several; by default the active one."""
    if names is None:
        return [target().isa]
    several: Any = names if isinstance(names, list | tuple) else [names]
    return [*map(isa_named, several)]


def supported_isas() -> list[str]:
    """The names of the ISA levels that this machine runs natively, best last."""
    return [level.name for level in _native_levels()]


def use_isa(isa: str, *, emulate: bool = False) -> AbstractContextManager[None]:
    """Use one ISA level in this context. With `emulate`, calls run on the Bochs CPU core."""
    level = isa_named(isa)
    if emulate:
        with _setup_lock:
            from jitgen.runtime.machine import emulator

            emulator.require()
    elif level not in _native_levels():
        missing = ", ".join(sorted(level.features - cpu.features()))
        raise ValueError(
            f"isa {level.name!r} needs {missing}, which this machine lacks; it supports "
            f"{', '.join(supported_isas()) or 'no level'}. Pass emulate=True to emulate it."
        )
    return using(Target(level, bool(emulate)))


@contextmanager
def using(chosen: Target) -> Iterator[None]:
    token = _chosen.set(_only(*chosen))
    try:
        yield
    finally:
        _chosen.reset(token)


def _native_levels() -> list[Isa]:
    return [level for level in LEVELS if level.features <= cpu.features()]


def ceiling() -> Isa:
    """The best level that dispatch may choose by itself."""
    name = settings.text("JITGEN_MAX_ISA")
    return isa_named(name, "JITGEN_MAX_ISA") if name else LEVELS[-1]


@cache
def _default_target() -> Target:
    allowed = LEVELS[: LEVELS.index(ceiling()) + 1]
    levels = [level for level in _native_levels() if level in allowed]
    if not levels:
        raise RuntimeError(
            f"jitgen runs x86-64 code with SSE4.1 or later, which this {platform.machine()} "
            "process cannot execute. `jitgen dump` still works, and so does "
            "`use_isa(..., emulate=True)` with the emulate extra."
        )
    return Target(levels[-1])
