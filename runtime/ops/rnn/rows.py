"""The order in which the kernels take a batch's rows: longest first."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from jitgen.kernels.rnn.arguments import ROW_ENTRY_BYTES
from jitgen.runtime.machine.arrays import Array, address

_ENDLESS = 2**62
_KEPT_ROWS = 4096


class RowOrder:
    def __init__(
        self, steps: int, rows: int, lengths: Array | None, unpadded: bool = False
    ) -> None:
        self.steps, self.rows, self.lengths, self.unpadded = steps, rows, lengths, unpadded
        self.order: Array | None = None
        if lengths is None:
            self.table = _kept_table() if rows <= _KEPT_ROWS else _equal_rows(rows)
            self.slots = steps * rows
        else:
            self.order = (-lengths).argsort(kind="stable")
            self.table = np.empty((rows, 2), np.int64)
            self.table[:, 0], self.table[:, 1] = self.order, lengths[self.order]
            self.slots = int(lengths.sum())

    @property
    def has_padding(self) -> bool:
        return not self.unpadded and self.slots < self.steps * self.rows

    def entry(self, rank: int) -> int:
        """The address of the kernel's `row_table`, from this row on."""
        return address(self.table) + rank * ROW_ENTRY_BYTES

    def length(self, rank: int) -> int:
        return self.steps if self.order is None else int(self.table[rank, 1])

    def groups(self, count: int, most_rows: int) -> list[range]:
        """About `count` runs of rows with equal work. Rows of no length are in none."""
        if self.order is None:
            bounds = [self.rows * part // count for part in range(count + 1)]
            return [range(*span) for span in pairwise(bounds) if span[0] < span[1]]
        shares = [self.slots * part // count for part in range(1, count + 1)]
        bounds = [0, *[n + 1 for n in self.table[:, 1].cumsum().searchsorted(shares).tolist()]]
        return [
            range(start, min(start + most_rows, stop))
            for first, stop in pairwise(bounds)
            for start in range(first, stop, most_rows)
        ]

    def slot_table(self) -> Array | None:
        """How many slots come before each step, unless the rows are equally long."""
        if self.order is None:
            return None
        running = np.searchsorted(-self.table[:, 1], -np.arange(self.steps)).astype(np.int64)
        return np.cumsum(running) - running

    def sort(self, states: Array) -> Array:
        """States `(..., rows, width)` in the kernels' order."""
        return states if self.order is None else states.take(self.order, -2)

    def unsort(self, states: Array) -> Array:
        return states if self.order is None else states.take(self.order.argsort(), -2)


def _equal_rows(rows: int) -> Array:
    table = np.full((rows, 2), _ENDLESS, np.int64)
    table[:, 0] = np.arange(rows)
    return table


@lru_cache(maxsize=1)
def _kept_table() -> Array:
    return _equal_rows(_KEPT_ROWS)
