"""A digest of the source that generates kernels, so that an edit or an upgrade retires them."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import find_spec, source_hash
from typing import NamedTuple

import jitgen.kernels
from jitgen import _import_time_ns
from jitgen.runtime.machine import cache_folder

# The layers that generate code, and this one, which stores it. The build pins PeachPy by its hash.
_PACKAGES = {
    "jitgen": jitgen.__path__[0],
    "jitgen.kernels": jitgen.kernels.__path__[0],
    "jitgen.runtime.machine": os.path.dirname(__file__),
}
_SKIPPED_FOLDERS = {"__pycache__", "_peachpy", "kernels", "runtime", "interop", "benchmarks"}


class _Stamp(NamedTuple):
    """What tells one version of a file from another without reading it."""

    path: str
    inode: int
    size: int
    changed_ns: int  # unlike a modification time, no installer or archive can set it


def _stamp(path: str) -> _Stamp:
    status = os.stat(path)
    return _Stamp(path, status.st_ino, status.st_size, status.st_ctime_ns)


def _modules(package: str, folder: str) -> Iterator[tuple[str, _Stamp]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py") and entry.is_file():
            yield f"{package}.{entry.name[:-3]}", _stamp(entry.path)
        elif entry.name not in _SKIPPED_FOLDERS and entry.is_dir():
            yield from _modules(f"{package}.{entry.name}", entry.path)


def _survey() -> dict[str, _Stamp]:
    with suppress(OSError):  # as in a zip archive
        return dict(sorted(pair for root in _PACKAGES.items() for pair in _modules(*root)))
    return {}


_stamps = _survey()


def covers(module: str) -> bool:
    return module in _stamps


@cache
def digest() -> str | None:
    """Of the source's content and of iced-x86's build. None if either cannot be read."""
    iced = find_spec("iced_x86")
    if __name__ not in _stamps or iced is None or iced.origin is None:
        return None
    with suppress(OSError):
        # Its version is only in its metadata, which is slow to read.
        files = list(os.scandir(os.path.dirname(iced.origin)))
        build = sorted((file.name, file.stat().st_size) for file in files if file.is_file())
        return source_hash(repr(build).encode() + _source_digest()).hex()
    return None


def is_current() -> bool:
    """Whether the files still hold the source that this process started with."""
    return _are_unchanged(_stamps.values())


def imports_are_current() -> bool:
    """Whether the modules in memory are the digested ones, as a stored kernel needs."""
    return _were_unchanged(frozenset(_stamps.keys() & sys.modules.keys()))


@lru_cache(maxsize=1)
def _were_unchanged(modules: frozenset[str]) -> bool:
    """Asked again after each import, which could have read newer source."""
    return _are_unchanged(_stamps[module] for module in modules)


def _are_unchanged(stamps: Iterable[_Stamp]) -> bool:
    with suppress(OSError):
        return all(old == _stamp(old.path) and old.changed_ns < _import_time_ns for old in stamps)
    return False


def _source_digest() -> bytes:
    """The cache remembers it for these stamps, so that only one process reads all the files."""
    key = repr([*map(tuple, _stamps.values())]).encode()
    if (found := cache_folder.read(key)) is None:
        contents = [(module, _content_hash(stamp.path)) for module, stamp in _stamps.items()]
        found = source_hash(repr(contents).encode())
        if is_current():
            cache_folder.write(key, found)
    return found


def _content_hash(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return source_hash(file.readall())
