"""What the CPU and the operating system support, by CPUID and XGETBV."""

import platform
import struct
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from jitgen.deferred import DeferredModule
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.native import ffi

if TYPE_CHECKING:
    from jitgen.kernels.system import cpuid
else:
    cpuid = DeferredModule("jitgen.kernels.system.cpuid")

Query = Callable[[int, int], tuple[int, ...]]

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000  # the first of the extended leaves
_OSXSAVE = 1 << 27
# The XCR0 bits of the registers that the operating system must save.
_XMM, _YMM, _ZMM = 0, 0x06, 0xE6

# feature: leaf, subleaf, register, bit, saved state
_FEATURES = {
    "sse": (1, 0, _EDX, 25, _XMM),
    "sse2": (1, 0, _EDX, 26, _XMM),
    "sse3": (1, 0, _ECX, 0, _XMM),
    "ssse3": (1, 0, _ECX, 9, _XMM),
    "sse4_1": (1, 0, _ECX, 19, _XMM),
    "sse4_2": (1, 0, _ECX, 20, _XMM),
    "avx": (1, 0, _ECX, 28, _YMM),
    "fma": (1, 0, _ECX, 12, _YMM),
    "f16c": (1, 0, _ECX, 29, _YMM),
    "avx2": (7, 0, _EBX, 5, _YMM),
    "avx_vnni": (7, 1, _EAX, 4, _YMM),
    "avx512f": (7, 0, _EBX, 16, _ZMM),
    "avx512dq": (7, 0, _EBX, 17, _ZMM),
    "avx512bw": (7, 0, _EBX, 30, _ZMM),
    "avx512vl": (7, 0, _EBX, 31, _ZMM),
    "avx512_vnni": (7, 0, _ECX, 11, _ZMM),
    "avx512_bf16": (7, 1, _EAX, 5, _ZMM),
    "popcnt": (1, 0, _ECX, 23, _XMM),
    "lzcnt": (_EXTENDED + 1, 0, _ECX, 5, _XMM),
    "bmi1": (7, 0, _EBX, 3, _XMM),
    "bmi2": (7, 0, _EBX, 8, _XMM),
    "gfni": (7, 0, _ECX, 8, _XMM),
    "avx512_vbmi": (7, 0, _ECX, 1, _ZMM),
    "avx512_vbmi2": (7, 0, _ECX, 6, _ZMM),
    "avx512_bitalg": (7, 0, _ECX, 12, _ZMM),
    "avx512_vpopcntdq": (7, 0, _ECX, 14, _ZMM),
}
_TOPOLOGY_EXTENSIONS = 1 << 22
_NO_MORE_CACHES, _INSTRUCTION_CACHE = 0, 2
_MAX_CACHES = 16  # in case a hypervisor's list never ends


class CacheSizes(NamedTuple):
    """The bytes in each cache that one core reads. Other cores may share it, as they do L3."""

    l1_data: int
    l2: int
    l3: int  # 0 on a CPU that has none


_TYPICAL_SIZES = CacheSizes(2**15, 2**19, 2**23)


def is_x86_64() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and sys.maxsize > 2**32


@cache
def features() -> frozenset[str]:
    return usable_features(_stub("CPUID"), _stub("XGETBV")) if is_x86_64() else frozenset()


@cache
def cache_sizes() -> CacheSizes:
    return reported_cache_sizes(_stub("CPUID")) if is_x86_64() else _TYPICAL_SIZES


def reported_cache_sizes(identify: Query) -> CacheSizes:
    """What CPUID says, or typical sizes where a hypervisor hides them."""
    for sizes in _cache_descriptions(identify):
        if sizes.get(2):
            return CacheSizes(sizes.get(1) or _TYPICAL_SIZES.l1_data, sizes[2], sizes.get(3, 0))
    return _TYPICAL_SIZES


def _cache_descriptions(identify: Query) -> Iterator[dict[int, int]]:
    """Bytes by cache level, from each leaf that this CPU has, the most reliable first."""
    last_extended = identify(_EXTENDED, 0)[_EAX]
    if last_extended >= 0x8000001D and identify(0x80000001, 0)[_ECX] & _TOPOLOGY_EXTENSIONS:
        yield _listed_caches(identify, 0x8000001D)  # AMD
    if identify(0, 0)[_EAX] >= 4:
        yield _listed_caches(identify, 4)  # Intel
    if last_extended >= 0x80000006:  # older AMD; many Intel CPUs understate L2 here
        inner, outer = identify(0x80000005, 0), identify(0x80000006, 0)
        yield {1: inner[_ECX] >> 24 << 10, 2: outer[_ECX] >> 16 << 10, 3: outer[_EDX] >> 18 << 19}


def _listed_caches(identify: Query, leaf: int) -> dict[int, int]:
    sizes = {}
    for index in range(_MAX_CACHES):
        eax, ebx, ecx, _ = identify(leaf, index)
        kind, level = eax & 0x1F, eax >> 5 & 7
        if kind == _NO_MORE_CACHES:
            break
        if kind != _INSTRUCTION_CACHE:
            ways, partitions, line = (ebx >> 22) + 1, (ebx >> 12 & 0x3FF) + 1, (ebx & 0xFFF) + 1
            sizes[level] = ways * partitions * line * (ecx + 1)
    return sizes


def usable_features(identify: Query, control_register: Query) -> frozenset[str]:
    """The features that the CPU has and whose registers the operating system saves."""
    last_leaf = identify(0, 0)[_EAX]
    leaves = {(leaf, 0): identify(leaf, 0) for leaf in (1, _EXTENDED + 1)}  # every x86-64 has both
    if last_leaf >= 7:
        leaves[7, 0] = identify(7, 0)
        if leaves[7, 0][_EAX] >= 1:
            leaves[7, 1] = identify(7, 1)
    saved = control_register(0, 0)[_EAX] if leaves[1, 0][_ECX] & _OSXSAVE else 0
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in _FEATURES.items()
        if leaves.get((leaf, subleaf), (0,) * 4)[register] >> bit & 1 and saved & state == state
    )


@cache
def _stub(instruction: str) -> Query:
    function = system_function(cpuid.generate, instruction)

    def query(eax: int, ecx: int) -> tuple[int, ...]:
        answer = ffi.new("uint32_t[4]")
        function.run_unobserved(function.pack(eax, ecx, int(ffi.cast("uintptr_t", answer))))
        return struct.unpack("4I", ffi.buffer(answer))

    return query
