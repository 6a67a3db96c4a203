"""The calling conventions, and which of them code is generated for."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

MOST_ARGUMENTS = 6


class Abi(NamedTuple):
    name: str
    argument_gprs: tuple[int, ...]
    volatile_gprs: tuple[int, ...]
    saved_gprs: tuple[int, ...]
    saved_vectors: tuple[int, ...]


SYSTEM_V = Abi(
    "sysv", (7, 6, 2, 1, 8, 9), (0, 1, 2, 6, 7, 8, 9, 10, 11), (3, 5, 12, 13, 14, 15), ()
)
WINDOWS = Abi(
    "windows",
    (1, 2, 8, 9),
    (0, 1, 2, 8, 9, 10, 11),
    (3, 5, 6, 7, 12, 13, 14, 15),
    tuple(range(6, 16)),
)
HOST_ABI = WINDOWS if sys.platform == "win32" else SYSTEM_V
ABIS = {abi.name: abi for abi in (SYSTEM_V, WINDOWS)}

active_abi = ContextVar("jitgen_abi", default=HOST_ABI)


@contextmanager
def use_abi(abi: Abi) -> Iterator[None]:
    """Generate for this convention. The runtime can call only kernels made for the host's."""
    token = active_abi.set(abi)
    try:
        yield
    finally:
        active_abi.reset(token)
