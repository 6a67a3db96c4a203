"""Fetching what the copies before and after the tiles will touch, while the tiles compute.

Staging and finishing do nothing but wait for memory, and tiles hardly use it. So the lines that
the next of those passes needs are listed, and the tiles work through the list as they go.
"""

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int
from jitgen.kernels.conv.blocks import Cursor, Record, walk
from jitgen.kernels.gemm.tile import CACHE_LINE

CHUNK_BYTES = 4 * CACHE_LINE
MOST_CHUNKS = 4  # at a time


class Prefetcher:
    def __init__(self, asm: Assembler, start: Int) -> None:
        self._asm, self._next, self._end = asm, start.copy(), start.copy()

    def add(self, sweep: Record, origin: Int, axes: int) -> None:
        """List the chunks of a `Sweep`."""
        asm = self._asm
        counts = [asm.integer(sweep[f"count{axis}"]) for axis in range(axes)]
        steps = [sweep[f"step{axis}"] for axis in range(axes)]
        for (chunk,) in walk(asm, counts, Cursor(origin + sweep["offset"], steps)):
            asm.MOV(self._end.at(), chunk)
            self._end += 8

    def close(self) -> None:
        """Repeat the last chunk, so that a burst need not stop at the end of the list."""
        asm = self._asm
        last = asm.integer(self._end.at(-8))
        for extra in range(MOST_CHUNKS - 1):
            asm.MOV(self._end.at(extra, 8), last)

    def fetch(self, chunks: int) -> None:
        asm, chunks = self._asm, min(chunks, MOST_CHUNKS)
        entries = self._next.copy()
        with asm.when(entries < self._end, "all_fetched"):
            for entry in range(chunks):
                chunk = asm.integer(entries.at(entry, 8))
                for line in range(0, CHUNK_BYTES, CACHE_LINE):
                    asm.PREFETCHT1(chunk.at(line).sized(1))
            self._next += 8 * chunks
