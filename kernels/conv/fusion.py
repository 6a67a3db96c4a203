"""The element-wise graph that a convolution applies to its input, or to its sums."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from jitgen.asm.scalars import Int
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

    def apply(self, span: Span, values: Vec, operands: Sequence[Int], *previous: Binding) -> Vec:
        """`operands` are the addresses from which the span counts."""
        loads = [
            partial(span.load, Array(operand))
            if varies
            else partial(span.v.broadcast, operand.at())
            for operand, varies in zip(operands, self.varies, strict=True)
        ]
        return self.graph.apply(values, *loads, *previous)


@lru_cache(maxsize=256)
def with_residual(graph: PostOpGraph) -> PostOpGraph:
    """The graph with a new first operand, which is added before anything else."""
    (result,) = substitute([graph.result], {VALUE: VALUE + _RESIDUAL})
    operands = _RESIDUAL, *graph.operands
    return graph._replace(
        result=result, operands=operands, length=graph.length + 1, cost=graph.cost + 1
    )
