"""The element-wise graph that a convolution applies to its input, or to its sums."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from jitgen.asm.assembler import Assembler
from jitgen.asm.scalars import Int, Source
from jitgen.dtypes import F32, DType
from jitgen.expr.graph import substitute, variable
from jitgen.expr.lower import Binding
from jitgen.expr.post_ops import NO_POST_OPS, VALUE, PostOpGraph
from jitgen.simd.loops import Array, Span
from jitgen.simd.vectors import Vec

_CHEAP = 12  # instructions
_RESIDUAL = variable("residual")


class Fusion(NamedTuple):
    """A graph, and how to read each of its float32 operands.

    Along the axis that is innermost in the input or the result, an operand either `varies`, and is
    contiguous, or repeats. Its other strides are known only at run time.
    """

    graph: PostOpGraph = NO_POST_OPS
    varies: tuple[bool, ...] = ()

    @property
    def interleave(self) -> int:
        """How many vectors to work on at once."""
        return 4 if self.graph.cost <= _CHEAP else 2

    def with_all_varying(self) -> "Fusion":
        return self._replace(varies=(True,) * len(self.varies))

    def apply(self, span: Span, values: Vec, operands: Sequence[Int], *previous: Binding) -> Vec:
        """`operands` are the addresses from which the span counts."""
        loads = [
            partial(span.load, Array(operand))
            if varies
            else partial(span.v.broadcast, operand.at())
            for operand, varies in zip(operands, self.varies, strict=True)
        ]
        return self.graph.apply(values, *loads, *previous)


def channel_gaps(asm: Assembler, channel_steps: Sequence[Source], dtype: DType) -> Int:
    """Zero if an array of this type and its operands all have adjacent channels.

    Planes of one pixel do, and need no transposing.
    """
    gaps = asm.integer(channel_steps[0]) - dtype.size
    for step in channel_steps[1:]:
        gaps |= asm.integer(step) - F32.size
    return gaps


@lru_cache(maxsize=256)
def with_residual(graph: PostOpGraph) -> PostOpGraph:
    """The graph with a new first operand, which is added before anything else."""
    (result,) = substitute([graph.result], {VALUE: VALUE + _RESIDUAL})
    operands = _RESIDUAL, *graph.operands
    return graph._replace(
        result=result, operands=operands, length=graph.length + 1, cost=graph.cost + 1
    )
