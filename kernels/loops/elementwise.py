"""The loops, loads and stores around a user's vector body."""

from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any, NamedTuple

from jitgen.asm.arguments import ArgumentType
from jitgen.asm.assembler import Assembler, Kernel
from jitgen.asm.scalars import Int
from jitgen.dtypes import DType
from jitgen.isa import Isa
from jitgen.origins import running_user_code
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Lanewise, Vec, Vectors


class Body(NamedTuple):
    """A user's function, with the values of its keyword-only parameters."""

    name: str
    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    spelling: str  # tells apart options that are only equal, as 0.0 and -0.0 are

    def __repr__(self) -> str:
        return f"{self.name}({self.spelling})"

    def emit(self, *arguments: object) -> Any:
        with running_user_code():
            return self.function(*arguments, **dict(self.options))


class Operand(NamedTuple):
    dtype: DType
    repeated: bool = False  # one value serves the whole of the last axis


class ElementwiseConfig(NamedTuple):
    body: Body
    lanes: DType
    inputs: tuple[Operand, ...]
    outputs: tuple[DType, ...]
    rank: int = 1


@cache
def arguments(rank: int, operands: int) -> ArgumentType:
    """Each axis's length, each operand's address, then their strides on every axis but the last."""
    fields = [f"length_{axis}" for axis in range(rank)]
    fields += [f"address_{operand}" for operand in range(operands)]
    fields += [f"stride_{axis}_{n}" for axis in range(rank - 1) for n in range(operands)]
    declare: Any = NamedTuple
    declared: ArgumentType = declare("ElementwiseArguments", [(field, int) for field in fields])
    return declared


def generate(config: ElementwiseConfig, isa: Isa) -> Kernel:
    operands = len(config.inputs) + len(config.outputs)
    asm = Assembler(config.body.name, isa, arguments(config.rank, operands))
    _walk(asm, config, 0, [asm.integer(asm.args[f"address_{n}"]) for n in range(operands)])
    return asm.finish()


def _walk(asm: Assembler, config: ElementwiseConfig, axis: int, addresses: list[Int]) -> None:
    length = asm.integer(asm.args[f"length_{axis}"])
    if axis == config.rank - 1:
        _row(Vectors(asm, config.lanes), config, length, addresses)
        return
    addresses = [address.copy() for address in addresses]
    with asm.repeat(length, f"axis_{axis}"):
        _walk(asm, config, axis + 1, addresses)
        for operand, address in enumerate(addresses):
            address += asm.args[f"stride_{axis}_{operand}"]


def _row(v: Vectors, config: ElementwiseConfig, length: Int, addresses: list[Int]) -> None:
    sources = [
        v.broadcast(address.at(), dtype) if repeated else Array(address, dtype)
        for address, (dtype, repeated) in zip(addresses, config.inputs)
    ]
    targets = [Array(*pair) for pair in zip(addresses[len(sources) :], config.outputs)]
    for span in spans(v, length):
        # A copy, since the body may change its arguments in place.
        values = [each.copy() if isinstance(each, Vec) else span.load(each) for each in sources]
        for target, result in zip(targets, _results(config, config.body.emit(span.v, *values))):
            span.store(target, result)


def _results(config: ElementwiseConfig, returned: object) -> tuple[Lanewise, ...]:
    name, count = config.body.name, len(config.outputs)
    results: tuple[Any, ...] = returned if isinstance(returned, tuple) else (returned,)
    if len(results) != count:
        raise TypeError(
            f"{name} returned {len(results)} values, not {count}; "
            f"declare it with elementwise(outputs={len(results)})"
        )
    for result in results:
        if isinstance(result, Vec) and result.v.dtype != config.lanes:
            raise TypeError(f"{name} must return {config.lanes} lanes; got {result.v.dtype}")
        if not isinstance(result, Vec | Real):
            raise TypeError(f"{name} must return a vector or a number; got {result!r}")
    return results
