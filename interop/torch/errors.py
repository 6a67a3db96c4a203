"""Errors that are caught both by code written for jitgen and by code written for PyTorch."""

import functools
from typing import Any

# How jitgen says that it cannot run a call.
REFUSALS = TypeError, ValueError
# What the stock modules raise for wrong arguments.
STOCK_ERRORS = (
    AssertionError,
    AttributeError,
    IndexError,
    NotImplementedError,
    RuntimeError,
    TypeError,
    ValueError,
)


class InconsistentTensorsError(ValueError, RuntimeError):
    """Weights or `batch_sizes` that do not fit. PyTorch's kernels would trust these."""


def both(first: Exception, second: Exception, second_source: str) -> Exception:
    """One error with the types and the messages of two."""
    error = _error_of_types(type(first), type(second), f"{first}\n{second_source}: {second}")
    return error.with_traceback(first.__traceback__)


def _error_of_types(first: Any, second: Any, message: str) -> Exception:
    return _common_subclass(first, second)(message)


@functools.cache
def _common_subclass(first: type[Exception], second: type[Exception]) -> type[Exception]:
    if issubclass(first, second):
        return first
    if issubclass(second, first):
        return second

    def reduce(self: Exception) -> tuple[Any, ...]:
        return _error_of_types, (first, second, str(self))

    name = first.__name__.removesuffix("Error") + second.__name__
    return type(name, (first, second), {"__reduce__": reduce, "__module__": __name__})
