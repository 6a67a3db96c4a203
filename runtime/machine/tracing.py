"""Watching kernels run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar

from jitgen.asm.program import Program

Observer = Callable[[Program], AbstractContextManager[None]]

# Empty unless something watches, so that an unwatched call pays for one test.
observers: list[Observer] = []

operands: ContextVar[tuple[object, ...]] = ContextVar("jitgen_operands", default=())
_traces: ContextVar[tuple[list[Program], ...]] = ContextVar("jitgen_traces", default=())


@contextmanager
def trace() -> Iterator[list[Program]]:
    """Collect each kernel run in this context: `.name`, `.isa`, `.encoder`, `.code`, `.asm`."""
    kernels: list[Program] = []

    @contextmanager
    def record(program: Program) -> Iterator[None]:
        if any(active is kernels for active in _traces.get()):
            kernels.append(program)
        yield

    token = _traces.set((*_traces.get(), kernels))
    observers.append(record)
    try:
        yield kernels
    finally:
        observers.remove(record)
        _traces.reset(token)


@contextmanager
def observed(program: Program) -> Iterator[None]:
    with ExitStack() as stack:
        for observer in tuple(observers):
            stack.enter_context(observer(program))
        yield


@contextmanager
def describing(arguments: tuple[object, ...]) -> Iterator[None]:
    """Tell any observers which arrays the kernels that run in this context work on."""
    token = operands.set(arguments)
    try:
        yield
    finally:
        operands.reset(token)
