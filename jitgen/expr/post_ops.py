"""Post-ops: a chain of element-wise steps that a kernel applies to its float32 results."""

from collections.abc import Callable
from typing import NamedTuple

from jitgen.simd.maths import activations, exponentials
from jitgen.simd.vectors import Vec

ACCUMULATE = "accumulate"


class Step(NamedTuple):
    """An `ELTWISE` function, a `BINARY` operation, or `ACCUMULATE` with `alpha` as its scale."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


Chain = tuple[Step, ...]


class Function(NamedTuple):
    emit: Callable[..., Vec]  # takes the value, then one number for each default
    defaults: tuple[float, ...] = ()  # of alpha and beta, as far as it has them


def _keeping_nan(name: str) -> Callable[[Vec, Vec], Vec]:
    # MINPS and MAXPS give their second operand where either is NaN.
    return lambda a, b: a.v.where(a.v.is_nan(a), a, a.v.arithmetic(name, a, b))


ELTWISE = {
    "relu": Function(activations.relu, (0.0,)),
    "sigmoid": Function(exponentials.sigmoid),
    "tanh": Function(activations.tanh),
    "exp": Function(exponentials.exp),
    "log": Function(exponentials.log),
    "sqrt": Function(lambda x: x.v.sqrt(x)),
    "square": Function(lambda x: x * x),
    "abs": Function(abs),
    "linear": Function(lambda x, alpha, beta: x.v.fma(x, alpha, beta), (1.0, 0.0)),
    "clip": Function(lambda x, low, high: x.v.clamp(x, low, high), (-float("inf"), float("inf"))),
    "gelu": Function(exponentials.gelu),
    "swish": Function(exponentials.swish, (1.0,)),
}

BINARY: dict[str, Callable[[Vec, Vec], Vec]] = {
    "add": Vec.__add__,
    "sub": Vec.__sub__,
    "mul": Vec.__mul__,
    "div": Vec.__truediv__,
    "min": _keeping_nan("MIN"),
    "max": _keeping_nan("MAX"),
}


def operand_count(chain: Chain) -> int:
    return sum(step.name in BINARY for step in chain)


def accumulates(chain: Chain) -> bool:
    return any(step.name == ACCUMULATE for step in chain)


def apply(chain: Chain, x: Vec, operand: Callable[[int], Vec], previous: Callable[[], Vec]) -> Vec:
    """Emit the chain. The register of `x` is left as it was.

    `operand(i)` loads the lanes of the i-th binary step's operand, and `previous()` those that the
    output held before the call, both as float32.
    """
    for position, step in enumerate(chain):
        if step.name in BINARY:
            x = BINARY[step.name](x, operand(operand_count(chain[:position])))
        elif step.name == ACCUMULATE:
            x = x + previous() if step.alpha == 1 else x.v.fma(previous(), step.alpha, x)
        else:
            emit, defaults = ELTWISE[step.name]
            x = emit(x, *(step.alpha, step.beta)[: len(defaults)])
    return x
