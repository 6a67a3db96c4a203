import ctypes
import errno
from pathlib import Path

import pytest

from jitgen.runtime.machine import pages
from jitgen.runtime.machine.pages import ExecutablePages
from tests.processes import run_python

RETURN_42 = bytes.fromhex("b82a000000c3")


def permissions(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, flags = line.split()[:2]
        start, stop = (int(bound, 16) for bound in span.split("-"))
        if start <= address < stop:
            return flags[:3]
    return "unmapped"


@pytest.mark.parametrize("padding", [0, 4090, 4091, 20_000])
@pytest.mark.linux
def test_code_runs_from_pages_that_are_not_writable(padding):
    code = ExecutablePages(b"\x90" * padding + RETURN_42)
    assert code.size == padding + len(RETURN_42)
    assert ctypes.CFUNCTYPE(ctypes.c_int)(code.address)() == 42
    assert permissions(code.address) == permissions(code.address + code.size - 1) == "r-x"


@pytest.mark.linux
def test_pages_are_not_executable_while_they_are_filled(monkeypatch):
    seen = []
    monkeypatch.setattr(pages, "_make_executable", lambda at, size: seen.append(permissions(at)))
    ExecutablePages(RETURN_42)
    assert seen == ["rw-"]


@pytest.mark.linux
def test_pages_go_with_their_owner():
    code = ExecutablePages(RETURN_42)
    address = code.address
    del code
    assert "x" not in permissions(address)


def test_empty_code_is_refused():
    with pytest.raises(ValueError, match="code is empty"):
        ExecutablePages(b"")


@pytest.mark.linux
def test_denied_executable_memory_is_explained_and_leaks_nothing(monkeypatch):
    asked = []

    def deny(address, size, protection):
        asked.append(address)
        ctypes.set_errno(errno.EACCES)
        return -1

    freed = []
    unmap = pages._unmap
    monkeypatch.setattr(pages._system, "mprotect", deny)
    monkeypatch.setattr(pages, "_unmap", lambda at, size: (freed.append(at), unmap(at, size)))
    with pytest.raises(PermissionError, match="denied executable memory"):
        ExecutablePages(RETURN_42)
    assert freed == asked


@pytest.mark.linux
def test_a_memory_cap_raises_memory_error():
    message = run_python("""
        import resource
        from jitgen.runtime.machine.pages import ExecutablePages

        code = bytes(64 << 20)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), resource.RLIM_INFINITY))
        try:
            ExecutablePages(code)
        except MemoryError as error:
            print(error)
    """)
    assert "for generated code" in message


def test_exit_leaves_the_code_of_a_daemon_thread_mapped():
    output = run_python("""
        import atexit, ctypes, threading, time
        atexit.register(lambda: (time.sleep(0.1), print("survived")))  # runs after the others
        from jitgen.runtime.machine.pages import ExecutablePages

        spin = ExecutablePages(bytes.fromhex("ebfe"))
        threading.Thread(target=ctypes.CFUNCTYPE(None)(spin.address), daemon=True).start()
        time.sleep(0.05)
    """)
    assert output == "survived"
