"""Running kernels on PyTorch's OpenMP workers.

They spin for a while after each operator, so a second pool would fight them for the cores.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from jitgen.runtime.ops.hosting import Hosts, hosts, openmp_hosts

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_IMPORTING_PROCESS = os.getpid()


def on_torch_threads(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Have the kernels that `function` runs use `torch.get_num_threads()` threads."""

    @functools.wraps(function)
    def hosted(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        token = hosts.set(torch_hosts(torch.get_num_threads()))
        try:
            return function(*args, **kwargs)
        finally:
            hosts.reset(token)

    return hosted


@functools.cache
def torch_hosts(count: int) -> Hosts:
    # OpenMP would wait for ever for workers that a fork left behind.
    entry = _parallel_entry() if count > 1 and os.getpid() == _IMPORTING_PROCESS else None
    return openmp_hosts(entry, count)


def _parallel_entry() -> int | None:
    """The `GOMP_parallel` that PyTorch calls, which LLVM's and Intel's runtimes offer too."""
    if os.name != "posix" or "backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    # In the dynamic linker's order: the global symbols, then PyTorch's own dependencies.
    for library in (None, torch._C.__file__):
        if function := getattr(ctypes.CDLL(library), "GOMP_parallel", None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=torch_hosts.cache_clear)
