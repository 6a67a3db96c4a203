"""Which line of a user's Python is making code or a graph, for listings and warnings."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

_LIBRARIES = frozenset({"jitgen", "numpy", "scipy", "contextlib", "functools"})

# The frame that has called the user's function. Nothing outside it is asked.
_caller: ContextVar[FrameType | None] = ContextVar("jitgen_user_code", default=None)


class Origin(NamedTuple):
    path: str
    line: int


@contextmanager
def running_user_code() -> Iterator[None]:
    token = _caller.set(sys._getframe(2))
    try:
        yield
    finally:
        _caller.reset(token)


def user_frame() -> FrameType | None:
    """The innermost frame of the user's own code, within `running_user_code`."""
    if (caller := _caller.get()) is None:
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not caller:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return frame
        frame = frame.f_back
    return None


def current_origin() -> Origin | None:
    frame = user_frame()
    return frame and Origin(frame.f_code.co_filename, frame.f_lineno)
