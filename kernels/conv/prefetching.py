"""Fetching, while the tiles compute, what will be needed next.

Staging and finishing do nothing but wait for memory, and tiles hardly use it. So the lines that
the next of those passes needs are listed, and the tiles work through the list as they go.
"""

from collections.abc import Sequence

from jitgen.asm.arguments import FIELD_BYTES
from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Source
from jitgen.isa import CACHE_LINE
from jitgen.kernels.conv.cursors import Cursor, append, merge_rows, walk

CHUNK_BYTES = 4 * CACHE_LINE
MOST_CHUNKS = 4  # at a time
_LISTED_CHUNKS = 2048  # more would not stay in L2
LIST_BYTES = (_LISTED_CHUNKS + MOST_CHUNKS + 1) * FIELD_BYTES


class Prefetcher:
    def __init__(self, asm: Assembler, start: Int) -> None:
        self._asm, self._next, self._end = asm, start + FIELD_BYTES, start + FIELD_BYTES

    def add(
        self, pixels: Cursor, extents: Sequence[Int], channels: int, step: Source, last: bool
    ) -> None:
        """List a box of pixels, with channels that are `step` apart and may be `last` in memory."""
        asm, counts, steps = self._asm, [extent.copy() for extent in extents], [*pixels.steps]
        counts.insert(len(counts) * last, asm.integer(channels))
        steps.insert(len(steps) * last, step)
        merge_rows(asm, counts, Cursor(pixels.start, steps))
        run_bytes = counts[-1] * steps[-1]
        full = self._next + _LISTED_CHUNKS * FIELD_BYTES
        end = self._end.copy()  # which is short-lived, and so gets a register
        for (run,) in walk(asm, "prefetched_rows", counts[:-1], Cursor(pixels.start, steps)):
            room = (full - end) * (CHUNK_BYTES // FIELD_BYTES)
            for chunk in asm.range(run, run_bytes.at_most(room) + run, CHUNK_BYTES, "chunks"):
                append(asm, end, [chunk])
        self._end.set(end)

    def close(self) -> None:
        """Repeat the last chunk, so that a burst need not stop at the end of the list."""
        asm = self._asm
        last = asm.integer(self._end.at(-FIELD_BYTES))
        for extra in range(MOST_CHUNKS - 1):
            asm.MOV(self._end.at(extra, FIELD_BYTES), last)

    def fetch(self, chunks: int) -> None:
        asm, chunks = self._asm, min(chunks, MOST_CHUNKS)
        entries = self._next.copy()
        with asm.when(entries < self._end, "all_fetched"):
            for entry in range(chunks):
                chunk = asm.integer(entries.at(entry, FIELD_BYTES))
                for line in range(0, CHUNK_BYTES, CACHE_LINE):
                    asm.PREFETCHT1(chunk.at(line).sized(1))
            self._next += FIELD_BYTES * chunks


class NextPanel:
    """Fetches the weights that follow a panel's, a line at a time, while its tiles compute."""

    def __init__(self, asm: Assembler, weights: Int, panel_bytes: Source) -> None:
        self._asm, self._line = asm, weights + panel_bytes
        self._end = self._line + panel_bytes

    def start_tile(self) -> None:
        self._line.set_if(self._line > self._end, self._end)

    def fetch(self, lines: int) -> None:
        for line in range(lines):
            self._asm.PREFETCHT1(self._line.at(line, CACHE_LINE).sized(1))
        self._line += lines * CACHE_LINE
