"""CPU detection, executable memory, the kernel cache, calls, threads and emulation."""
