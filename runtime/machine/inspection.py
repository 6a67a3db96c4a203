"""`JITGEN_VERBOSE`, `JITGEN_DUMP` and `JITGEN_PERF_MAP`. Unset, they add nothing to a call."""

import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jitgen.asm.program import Program
from jitgen.runtime.machine import settings, tracing
from jitgen.runtime.machine.pages import ExecutablePages


class Switches(NamedTuple):
    verbose: bool
    dump: Path | None
    perf_map: bool


_dumped = itertools.count(1)
# A perf map cannot say that an address changed hands, so mapped code is never freed.
_mapped: list[tuple[ExecutablePages, str]] = []


@cache
def switches() -> Switches:
    folder = settings.text("JITGEN_DUMP")
    return Switches(
        settings.flag("JITGEN_VERBOSE"),
        _writable_folder(folder) if folder else None,
        settings.flag("JITGEN_PERF_MAP"),
    )


def report(event: str, program: Program, config: object, seconds: float) -> None:
    """Log and dump a kernel that is about to enter the cache."""
    verbose, folder, _ = switches()
    if verbose:
        if _logged_call not in tracing.observers:
            tracing.observers.append(_logged_call)
        _log(event, program, f"{1e3 * seconds:.1f} ms {len(program.code)} bytes {config}")
    if folder:
        name = "".join(letter if letter.isalnum() else "_" for letter in program.name)
        stem = f"{os.getpid()}-{next(_dumped):03d}-{name}-{program.isa}"
        comment = "".join(f"; {line}\n" for line in str(config).splitlines())
        (folder / f"{stem}.asm").write_text(comment + program.asm, encoding="utf-8")
        (folder / f"{stem}.bin").write_bytes(program.code)


def mapped(program: Program, pages: ExecutablePages) -> None:
    """Tell `perf` the name of new code, the runtime's own included."""
    if switches().perf_map:
        line = f"{pages.address:x} {pages.size:x} jitgen:{program.name}:{program.isa}\n"
        _mapped.append((pages, line))
        _append_to_perf_map(line)


def _writable_folder(name: str) -> Path:
    folder = Path(name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        problem = None if os.access(folder, os.W_OK | os.X_OK) else "Permission denied"
    except OSError as error:
        problem = error.strerror
    if problem:
        raise ValueError(f"JITGEN_DUMP must be a folder to write in; got {name!r}: {problem}")
    return folder


@contextmanager
def _logged_call(program: Program) -> Iterator[None]:
    start = time.perf_counter()
    yield
    microseconds = f"{1e6 * (time.perf_counter() - start):.1f} us"
    _log("call", program, " ".join([microseconds, *_shapes(tracing.operands.get())]))


def _shapes(value: Any) -> Iterator[str]:
    if type(value) is tuple:
        for item in value:
            yield from _shapes(item)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        yield f"{value.dtype}[{','.join(map(str, value.shape))}]"


def _log(event: str, program: Program, details: str) -> None:
    sys.stderr.write(f"jitgen: {event} {program.name} {program.isa} {details}\n")


def _append_to_perf_map(lines: str) -> None:
    def never_through_a_link(path: str, flags: int) -> int:  # anyone may write in /tmp
        return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o644)

    path = f"/tmp/perf-{os.getpid()}.map"
    with open(path, "a", encoding="utf-8", opener=never_through_a_link) as file:
        file.write(lines)


def _map_inherited_code() -> None:
    if _mapped:
        _append_to_perf_map("".join(line for _, line in _mapped))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_map_inherited_code)
