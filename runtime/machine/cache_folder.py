"""The disk cache's folder: checksummed entries, which many processes may use at once.

Entries hold code, so nobody else may be able to write them. The folder is checked once it is open,
and entries are reached through that descriptor, so no link or rename can swap it for another.
"""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.util import source_hash

from jitgen.runtime.machine import settings

MAX_BYTES, MAX_ENTRIES = 2**26, 4096
# Each first digit of a name has its share of the bounds, so that a write examines few files.
_BUCKETS = 16
_CHECKSUM_BYTES = 8
# An entry, or one that is being written. Other files are never touched.
_OWN_NAME = r"[0-9a-f]{16}\.kernel(\.[0-9a-f]{16})?"


@cache
def path() -> str | None:
    """Where the cache is, or None if it is off."""
    chosen = settings.text("JITGEN_CACHE_DIR")
    if sys.platform == "win32" or (chosen and chosen.lower() == "off"):
        return None  # on Windows, a mode does not say who can write
    with suppress(OSError, RuntimeError):  # there is no working folder, or no home
        if chosen:
            return os.path.abspath(os.path.expanduser(chosen))
        from platformdirs import user_cache_dir

        if os.path.isabs(default := user_cache_dir("jitgen")):
            return default
    return None


def read(key: bytes) -> bytes | None:
    """What was written under `key`, unless it is missing, damaged or not the user's own."""
    name = _file_name(key)
    with suppress(OSError), _opened() as folder:
        with open(name, "rb", buffering=0, opener=partial(_open_in, folder)) as file:
            status = os.fstat(file.fileno())
            _require_private(status)
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES // _BUCKETS:
                return None
            entry = file.readall()
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == source_hash(key + content):
            with suppress(OSError):  # a read-only cache still serves
                os.utime(name, dir_fd=folder)
            return content
    return None


def write(key: bytes, content: bytes) -> None:
    """Store `content` if the folder allows, and evict the least recently used entries."""
    name = _file_name(key)
    unfinished = f"{name}.{os.urandom(8).hex()}"
    with suppress(OSError), _opened(create=True) as folder:
        try:
            with open(unfinished, "xb", opener=partial(_open_in, folder)) as file:
                file.write(source_hash(key + content) + content)
            os.replace(unfinished, name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            _remove(folder, unfinished)
            _evict(folder, bucket=name[0])


def clear() -> int:
    """Remove every entry, and return how many there were."""
    with suppress(FileNotFoundError), _opened() as folder:
        return sum(_remove(folder, name) for name in _entries(folder))
    return 0


def summary() -> str:
    """Where the cache is and what it holds, or why it is not used."""
    if (location := path()) is None:
        return "off"
    sizes = []
    try:
        with suppress(FileNotFoundError), _opened() as folder:
            sizes = [status.st_size for status in _entries(folder).values()]
    except OSError as error:
        return f"{location} (not used: {error.strerror})"
    nearest = location
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    note = "" if os.access(nearest, os.W_OK) else "; not writable"
    held = f"{len(sizes)} entries, {sum(sizes) / 2**20:.1f} of {MAX_BYTES // 2**20} MB"
    return f"{location} ({held}{note})"


@contextmanager
def _opened(*, create: bool = False) -> Iterator[int]:
    if (location := path()) is None:
        raise FileNotFoundError
    if create:
        os.makedirs(location, 0o700, exist_ok=True)
    folder = os.open(location, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _require_private(os.fstat(folder))
        yield folder
    finally:
        os.close(folder)


def _require_private(status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "it belongs to another user", path())
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(errno.EACCES, "other users can write to it", path())


def _file_name(key: bytes) -> str:
    return f"{source_hash(key).hex()}.kernel"


def _open_in(folder: int, name: str, flags: int) -> int:
    """Neither follow a link nor wait for a pipe."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _entries(folder: int, bucket: str = "") -> dict[str, os.stat_result]:
    entries = {}
    for name in os.listdir(folder):
        if name.startswith(bucket) and re.fullmatch(_OWN_NAME, name):
            with suppress(FileNotFoundError):  # another process has just removed it
                entries[name] = os.lstat(name, dir_fd=folder)
    return {name: status for name, status in entries.items() if not stat.S_ISDIR(status.st_mode)}


def _evict(folder: int, bucket: str) -> None:
    entries = _entries(folder, bucket)
    newest_first = sorted(entries, key=lambda name: entries[name].st_mtime_ns, reverse=True)
    kept = kept_bytes = 0
    for name in newest_first:
        size = entries[name].st_size
        if kept < MAX_ENTRIES // _BUCKETS and kept_bytes + size <= MAX_BYTES // _BUCKETS:
            kept, kept_bytes = kept + 1, kept_bytes + size
        else:
            _remove(folder, name)


def _remove(folder: int, name: str) -> bool:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)
        return True
    return False
