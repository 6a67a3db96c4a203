"""x86-64 kernels for recurrent layers, convolution and reductions, made at run time."""

import gc
import importlib
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# In a checkout, the other layers are folders beside this one rather than inside it.
if not os.path.isdir(os.path.join(__path__[0], "runtime")):
    __path__.append(os.path.dirname(__path__[0]))

# Source that changes after this moment may differ from the modules in memory.
_import_time_ns = time.time_ns()

# Held while jitgen imports a module or generates code. A fork waits for it: the child would inherit
# import locks that none of its threads can release.
_setup_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_setup_lock.acquire,
        after_in_parent=_setup_lock.release,
        after_in_child=_setup_lock.release,
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Imports and generators make many objects, which set off collections that free nothing."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _imported(module: str, name: str) -> Any:
    with _setup_lock, _collector_paused():
        return getattr(importlib.import_module(module), name)


# Each public name, and the module that is imported when the name is first used.
_EXPORTS = {
    "AUGRU": "jitgen.runtime.ops.rnn.layers",
    "Accumulate": "jitgen.runtime.ops.post_ops",
    "Binary": "jitgen.runtime.ops.post_ops",
    "CellFunction": "jitgen.runtime.ops.rnn.cell_function",
    "Conv": "jitgen.runtime.ops.conv.layers",
    "ConvStream": "jitgen.runtime.ops.conv.stream",
    "ConvTranspose": "jitgen.runtime.ops.conv.layers",
    "Eltwise": "jitgen.runtime.ops.post_ops",
    "GRU": "jitgen.runtime.ops.rnn.layers",
    "LSTM": "jitgen.runtime.ops.rnn.layers",
    "RNN": "jitgen.runtime.ops.rnn.layers",
    "Recurrent": "jitgen.runtime.ops.rnn.recurrent",
    "Stream": "jitgen.runtime.ops.rnn.stream",
    "active_isa": "jitgen.runtime.machine.dispatch",
    "all": "jitgen.runtime.ops.reduce.statistics",
    "any": "jitgen.runtime.ops.reduce.statistics",
    "argmax": "jitgen.runtime.ops.reduce.statistics",
    "argmin": "jitgen.runtime.ops.reduce.statistics",
    "benchmark": "jitgen.benchmarks.functions",
    "cache_info": "jitgen.runtime.machine.cache",
    "cell": "jitgen.runtime.ops.rnn.cell_function",
    "conv": "jitgen.runtime.ops.conv.api",
    "conv_backward_data": "jitgen.runtime.ops.conv.api",
    "conv_backward_weights": "jitgen.runtime.ops.conv.weight_gradient",
    "conv_bwd_trans": "jitgen.runtime.ops.conv.trans",
    "conv_transpose": "jitgen.runtime.ops.conv.api",
    "count_nonzero": "jitgen.runtime.ops.reduce.statistics",
    "custom_kernel": "jitgen.runtime.ops.custom.whole",
    "elementwise": "jitgen.runtime.ops.custom.elementwise",
    "get_num_threads": "jitgen.runtime.machine.threads",
    "gru_lbr_bwd_postgemm": "jitgen.runtime.ops.postgemm",
    "jit": "jitgen.runtime.ops.jit.function",
    "logsumexp": "jitgen.runtime.ops.reduce.statistics",
    "max": "jitgen.runtime.ops.reduce.api",
    "mean": "jitgen.runtime.ops.reduce.api",
    "measure_bandwidth": "jitgen.runtime.ops.limits",
    "measure_fma_peak": "jitgen.runtime.ops.limits",
    "min": "jitgen.runtime.ops.reduce.api",
    "nanmax": "jitgen.runtime.ops.reduce.statistics",
    "nanmean": "jitgen.runtime.ops.reduce.statistics",
    "nanmin": "jitgen.runtime.ops.reduce.statistics",
    "nanstd": "jitgen.runtime.ops.reduce.statistics",
    "nansum": "jitgen.runtime.ops.reduce.statistics",
    "nanvar": "jitgen.runtime.ops.reduce.statistics",
    "prod": "jitgen.runtime.ops.reduce.api",
    "set_num_threads": "jitgen.runtime.machine.threads",
    "softmax": "jitgen.runtime.ops.reduce.statistics",
    "std": "jitgen.runtime.ops.reduce.statistics",
    "sum": "jitgen.runtime.ops.reduce.api",
    "supported_isas": "jitgen.runtime.machine.dispatch",
    "trace": "jitgen.runtime.machine.tracing",
    "use_isa": "jitgen.runtime.machine.dispatch",
    "var": "jitgen.runtime.ops.reduce.statistics",
    "vector_norm": "jitgen.runtime.ops.reduce.api",
}

if TYPE_CHECKING:
    from jitgen.benchmarks.functions import benchmark as benchmark
    from jitgen.runtime.machine.cache import cache_info as cache_info
    from jitgen.runtime.machine.dispatch import active_isa as active_isa
    from jitgen.runtime.machine.dispatch import supported_isas as supported_isas
    from jitgen.runtime.machine.dispatch import use_isa as use_isa
    from jitgen.runtime.machine.threads import get_num_threads as get_num_threads
    from jitgen.runtime.machine.threads import set_num_threads as set_num_threads
    from jitgen.runtime.machine.tracing import trace as trace
    from jitgen.runtime.ops.conv.api import conv as conv
    from jitgen.runtime.ops.conv.api import conv_backward_data as conv_backward_data
    from jitgen.runtime.ops.conv.api import conv_transpose as conv_transpose
    from jitgen.runtime.ops.conv.layers import Conv as Conv
    from jitgen.runtime.ops.conv.layers import ConvTranspose as ConvTranspose
    from jitgen.runtime.ops.conv.stream import ConvStream as ConvStream
    from jitgen.runtime.ops.conv.trans import conv_bwd_trans as conv_bwd_trans
    from jitgen.runtime.ops.conv.weight_gradient import (
        conv_backward_weights as conv_backward_weights,
    )
    from jitgen.runtime.ops.custom.elementwise import elementwise as elementwise
    from jitgen.runtime.ops.custom.whole import custom_kernel as custom_kernel
    from jitgen.runtime.ops.jit.function import jit as jit
    from jitgen.runtime.ops.limits import measure_bandwidth as measure_bandwidth
    from jitgen.runtime.ops.limits import measure_fma_peak as measure_fma_peak
    from jitgen.runtime.ops.post_ops import Accumulate as Accumulate
    from jitgen.runtime.ops.post_ops import Binary as Binary
    from jitgen.runtime.ops.post_ops import Eltwise as Eltwise
    from jitgen.runtime.ops.postgemm import gru_lbr_bwd_postgemm as gru_lbr_bwd_postgemm
    from jitgen.runtime.ops.reduce.api import max as max
    from jitgen.runtime.ops.reduce.api import mean as mean
    from jitgen.runtime.ops.reduce.api import min as min
    from jitgen.runtime.ops.reduce.api import prod as prod
    from jitgen.runtime.ops.reduce.api import sum as sum
    from jitgen.runtime.ops.reduce.api import vector_norm as vector_norm
    from jitgen.runtime.ops.reduce.statistics import all as all
    from jitgen.runtime.ops.reduce.statistics import any as any
    from jitgen.runtime.ops.reduce.statistics import argmax as argmax
    from jitgen.runtime.ops.reduce.statistics import argmin as argmin
    from jitgen.runtime.ops.reduce.statistics import count_nonzero as count_nonzero
    from jitgen.runtime.ops.reduce.statistics import logsumexp as logsumexp
    from jitgen.runtime.ops.reduce.statistics import nanmax as nanmax
    from jitgen.runtime.ops.reduce.statistics import nanmean as nanmean
    from jitgen.runtime.ops.reduce.statistics import nanmin as nanmin
    from jitgen.runtime.ops.reduce.statistics import nanstd as nanstd
    from jitgen.runtime.ops.reduce.statistics import nansum as nansum
    from jitgen.runtime.ops.reduce.statistics import nanvar as nanvar
    from jitgen.runtime.ops.reduce.statistics import softmax as softmax
    from jitgen.runtime.ops.reduce.statistics import std as std
    from jitgen.runtime.ops.reduce.statistics import var as var
    from jitgen.runtime.ops.rnn.cell_function import CellFunction as CellFunction
    from jitgen.runtime.ops.rnn.cell_function import cell as cell
    from jitgen.runtime.ops.rnn.layers import AUGRU as AUGRU
    from jitgen.runtime.ops.rnn.layers import GRU as GRU
    from jitgen.runtime.ops.rnn.layers import LSTM as LSTM
    from jitgen.runtime.ops.rnn.layers import RNN as RNN
    from jitgen.runtime.ops.rnn.recurrent import Recurrent as Recurrent
    from jitgen.runtime.ops.rnn.stream import Stream as Stream
else:
    # These classes are there for pickles to name, and a star import is to hide no more built-ins.
    _UNLISTED = "CellFunction", "ConvStream", "Stream", "all", "any"
    __all__ = [name for name in _EXPORTS if name not in _UNLISTED]

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'jitgen' has no attribute {name!r}")
        value = globals()[name] = _imported(_EXPORTS[name], name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "all", "any", "__version__"]
