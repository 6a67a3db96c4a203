"""What an adapter needs to run the operators on another library's memory and threads."""

from jitgen.runtime.machine import arrays, threads
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.dispatch import target
from jitgen.runtime.machine.native import NativeCall, ffi
from jitgen.runtime.machine.pool import MAX_THREADS
from jitgen.runtime.machine.threads import Hosts, hosts

__all__ = ["Array", "Hosts", "address", "arrays", "hosts", "memory_from", "openmp_hosts", "target"]


def memory_from(start: int) -> memoryview:
    """All memory from this address on. Only the parts known to be mapped may be touched."""
    return memoryview(ffi.buffer(ffi.cast("char*", start), 2**62))


def openmp_hosts(parallel_entry: int | None, count: int) -> Hosts:
    """`count` threads of the OpenMP runtime with this `GOMP_parallel`, or else of jitgen's pool."""
    if parallel_entry is None:
        return Hosts(min(count, MAX_THREADS))

    def share(_context: int, job: int, _wanted: int) -> NativeCall:
        # Always the whole team: libgomp ends the workers that a smaller one leaves out.
        return parallel_entry, threads.join_kernel().address, job, count, 0

    return Hosts(min(count, MAX_THREADS), share)
