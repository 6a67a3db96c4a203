"""The bounded, thread-safe cache of loaded kernels, in front of the disk cache."""

import functools
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from jitgen import _setup_lock
from jitgen.asm.abi import active_abi
from jitgen.asm.program import Kernel
from jitgen.isa import Isa
from jitgen.runtime.machine import disk_cache, dispatch, inspection, settings
from jitgen.runtime.machine.dispatch import Target
from jitgen.runtime.machine.native import Function

Config = TypeVar("Config", bound=Hashable)
Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")

_DEFAULT_KERNELS = 512
_PLANS = 1024


class CacheInfo(NamedTuple):
    generated: int  # kernels so far, not counting those found on disk
    code_bytes: int  # of those still in memory


_recent: OrderedDict[Hashable, Function] = OrderedDict()
# An evicted kernel lives on while a layer or a running call holds it, and is found here.
_alive: weakref.WeakValueDictionary[Hashable, Function] = weakref.WeakValueDictionary()
# Whatever holds kernels only to save time. Each has a `cache_clear`.
plan_caches: weakref.WeakSet[Any] = weakref.WeakSet()
_generated = 0


def load(
    generate: Callable[[Config, Isa], Kernel], config: Config, target: Target | None = None
) -> Function:
    """The kernel that `generate` makes of `config`, for the active target unless one is given."""
    global _generated
    target = target or dispatch.target()
    key = (
        generate,
        config,
        repr(config),
        target,
        active_abi.get(),
    )  # 0.0 equals -0.0, but their code differs
    with _setup_lock:
        limit = capacity()
        function = _alive.get(key)
        if function is None:
            start = time.perf_counter()
            kernel, is_new = disk_cache.fetch(generate, config, target.isa)
            event = "generate" if is_new else "load"
            inspection.report(event, kernel.program, config, time.perf_counter() - start)
            function = Function(kernel, emulate=target.emulate)
            _alive[key] = function.disarmed() if target.dry else function
            _generated += is_new
        _recent[key] = function
        _recent.move_to_end(key)
        if len(_recent) > limit:
            _recent.popitem(last=False)
            forget_plans()
    return function


def planned(prepare: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Memoise a function whose results hold kernels. An eviction drops them, to free the code."""
    memoised: Any = functools.lru_cache(maxsize=_PLANS)(prepare)
    plan_caches.add(memoised)
    return memoised  # type: ignore[no-any-return]


def forget_plans() -> None:
    with _setup_lock:
        for plans in list(plan_caches):
            plans.cache_clear()


@functools.cache
def capacity() -> int:
    return settings.whole_number("JITGEN_CACHE_SIZE", 1, 1_000_000) or _DEFAULT_KERNELS


def cache_info() -> CacheInfo:
    """How many kernels have been generated, and the size of the code still held."""
    with _setup_lock:
        return CacheInfo(_generated, sum(len(kept.program.code) for kept in _alive.values()))
