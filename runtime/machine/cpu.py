"""What the CPU and the operating system support, by CPUID and XGETBV."""

import platform
import struct
import sys
from collections.abc import Callable
from functools import cache

from jitgen import _setup_lock
from jitgen.kernels.system import cpuid
from jitgen.runtime.machine.native import Function, ffi

Query = Callable[[int, int], tuple[int, ...]]

_EAX, _EBX, _ECX, _EDX = range(4)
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
}
_CACHE_SIZES_LEAF = 0x80000006
_TYPICAL_L2_BYTES = 2**19


def is_x86_64() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and sys.maxsize > 2**32


@cache
def features() -> frozenset[str]:
    return usable_features(_stub("CPUID"), _stub("XGETBV")) if is_x86_64() else frozenset()


@cache
def l2_bytes() -> int:
    """The size of one core's level-2 cache."""
    kilobytes = _stub("CPUID")(_CACHE_SIZES_LEAF, 0)[_ECX] >> 16 if is_x86_64() else 0
    return 1024 * kilobytes or _TYPICAL_L2_BYTES


def usable_features(identify: Query, control_register: Query) -> frozenset[str]:
    """The features that the CPU has and whose registers the operating system saves."""
    last_leaf = identify(0, 0)[_EAX]
    leaves = {(1, 0): identify(1, 0)}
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
    with _setup_lock:
        function = Function(cpuid.generate(instruction))

    def query(eax: int, ecx: int) -> tuple[int, ...]:
        answer = ffi.new("uint32_t[4]")
        function.run_unobserved(function.pack(eax, ecx, int(ffi.cast("uintptr_t", answer))))
        return struct.unpack("4I", ffi.buffer(answer))

    return query
