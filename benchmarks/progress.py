"""A one-line progress bar. It has no thread of its own, which would disturb the timing."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from typing import TextIO

BAR_WIDTH = 24


@contextlib.contextmanager
def progress_line(stream: TextIO) -> Iterator[Callable[[float, str], None]]:
    """Yield a function of the share done and the activity. It is silent off a terminal."""
    width = shutil.get_terminal_size().columns - 1

    def write(line: str) -> None:
        if stream.isatty():
            print(f"\r{line:{width}.{width}}\r", end="", file=stream, flush=True)

    def show(share: float, activity: str) -> None:
        write(f"[{'#' * round(share * BAR_WIDTH):.<{BAR_WIDTH}}] {share:4.0%}  {activity}")

    try:
        yield show
    finally:
        write("")
