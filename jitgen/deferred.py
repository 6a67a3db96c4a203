"""Functions whose modules are imported at their first call.

A kernel from the disk cache needs none of the code that generated it, which is slow to import.
"""

from collections.abc import Callable
from typing import Any

from jitgen import _imported


class DeferredFunction:
    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name
        self._function: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        function = self._function = self._function or _imported(self.module, self.name)
        return function(*arguments, **keywords)


class DeferredModule:
    """Stands in for a module of functions. Import the real one under `TYPE_CHECKING`."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> DeferredFunction:
        if name.startswith("_"):
            raise AttributeError(name)
        function = vars(self)[name] = DeferredFunction(self.__name__, name)
        return function
