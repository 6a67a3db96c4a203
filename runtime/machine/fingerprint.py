"""A digest of the source that generates kernels, so that an edit or an upgrade retires them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, source_hash

import jitgen.kernels
from jitgen import _import_time_ns

# The layers that generate code, and this one, which stores it. The build pins PeachPy by its hash.
_PACKAGES = {
    "jitgen": jitgen.__path__[0],
    "jitgen.kernels": jitgen.kernels.__path__[0],
    "jitgen.runtime.machine": os.path.dirname(__file__),
}
_SKIPPED_FOLDERS = {"__pycache__", "_peachpy", "kernels", "runtime", "interop", "benchmarks"}


def _modules(package: str, folder: str) -> Iterator[tuple[str, str]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py") and entry.is_file():
            yield f"{package}.{entry.name[:-3]}", entry.path
        elif entry.name not in _SKIPPED_FOLDERS and entry.is_dir():
            yield from _modules(f"{package}.{entry.name}", entry.path)


def _change_times(paths: dict[str, str]) -> list[int]:
    """Unlike a modification time, this is one that no installer or archive can set."""
    return [os.stat(path).st_ctime_ns for path in paths.values()]


def _survey() -> tuple[dict[str, str], list[int]]:
    with suppress(OSError):  # as in a zip archive
        paths = dict(sorted(pair for root in _PACKAGES.items() for pair in _modules(*root)))
        return paths, _change_times(paths)
    return {}, []


_paths, _first_change_times = _survey()


def covers(module: str) -> bool:
    return module in _paths


@cache
def digest() -> str | None:
    """Of the source's content and of iced-x86's build. None if either cannot be read."""
    iced = find_spec("iced_x86")
    if __name__ not in _paths or iced is None or iced.origin is None:
        return None
    with suppress(OSError):
        # Its version is only in its metadata, which is slow to read.
        files = list(os.scandir(os.path.dirname(iced.origin)))
        build = sorted((file.name, file.stat().st_size) for file in files if file.is_file())
        sources = [(module, _content_hash(path)) for module, path in _paths.items()]
        return source_hash(repr((build, sources)).encode()).hex()
    return None


def is_current() -> bool:
    """Whether the files still hold the source that this process has imported."""
    with suppress(OSError):
        times = _change_times(_paths)
        return times == _first_change_times and max(times, default=0) < _import_time_ns
    return False


def _content_hash(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return source_hash(file.readall())
