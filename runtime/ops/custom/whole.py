"""`custom_kernel`: a whole kernel, with its own loops and addresses."""

import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, get_type_hints

import numpy as np

from jitgen.asm.arguments import ArgumentType, Pointer
from jitgen.asm.assembler import Assembler, Kernel
from jitgen.isa import Isa
from jitgen.runtime.machine import cache
from jitgen.runtime.machine.arrays import NUMPY_TYPES
from jitgen.runtime.machine.steps import Steps, View, Words
from jitgen.runtime.ops.custom.definition import Body, Definition

_INFINITY_32, _INFINITY_64 = 0xFF << 23, 0x7FF << 52
_MOST_SIGNATURES = 64


class CustomKernel(Definition):
    """Call it with a value for each field of its arguments. An array stands for its address."""

    def __init__(
        self, function: Callable[..., None], arguments: ArgumentType, features: Sequence[str] = ()
    ) -> None:
        super().__init__(function, features=features)
        if len(self._positional) != 1:
            raise TypeError(f"{self._name} must take the assembler, then only keyword-only options")
        self._arguments, self._fields = arguments, get_type_hints(arguments)
        self._pointers = {
            name: extra
            for name, hint in get_type_hints(arguments, include_extras=True).items()
            for extra in getattr(hint, "__metadata__", ())
            if isinstance(extra, Pointer)
        }
        self._plain_types: set[tuple[type, ...]] = set()

    def __call__(self, *values: Any, **options: Any) -> None:
        launch = self._launch(options) if options or not self._usual else self._usual
        if tuple(map(type, values)) not in self._plain_types:
            values = self._plain(values)
        launch.run(*values)

    def _plain(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """The values as arrays, `int`s and `float`s."""
        self._check_count(values, list(self._fields))
        plain = tuple([_field(*named, value) for named, value in zip(self._fields.items(), values)])
        if len(self._plain_types) < _MOST_SIGNATURES:
            self._plain_types.add(tuple(map(type, plain)))
        return plain

    def _plan(self, body: Body, steps: Steps, *values: Any) -> bool:
        for name, value in zip(self._fields, values):
            if name in self._pointers:
                _check_array(steps, name, self._pointers[name], value)
        words = [_word(steps, *named, value) for named, value in zip(self._fields.items(), values)]
        steps.run(cache.load(self._generate, body, self._target()), [Words(words)], 0)
        return True

    def _generate(self, body: Body, isa: Isa) -> Kernel:
        asm = Assembler(body.name, isa, self._arguments)
        body.emit(asm)
        return asm.finish()


def custom_kernel(
    arguments: ArgumentType, *, features: Sequence[str] = ()
) -> Callable[[Callable[..., None]], CustomKernel]:
    """Decorate a function that emits a kernel on an `Assembler`.

    `arguments` is a NamedTuple of `int` (addresses too) and `float` (float32) fields. The code is
    generated, cached and dispatched as jitgen's own is, but nothing checks what it does to memory.
    A field of type `Annotated[int, Pointer(...)]` takes only an array that fits. `features` are
    what the instructions need of the CPU beyond the ISA level, such as "popcnt".
    """
    is_struct = isinstance(arguments, type) and hasattr(arguments, "_fields")
    kinds = list(get_type_hints(arguments).values()) if is_struct else []
    if not kinds or not set(kinds) <= {int, float}:
        raise TypeError(
            f"arguments must be a NamedTuple of int and float fields; got {arguments!r}"
        )
    return lambda function: CustomKernel(function, arguments, features)


def _field(name: str, kind: type, value: Any) -> Any:
    if kind is int and isinstance(value, np.ndarray):
        return value
    try:
        if kind is float and not isinstance(value, Real):
            raise TypeError
        return operator.index(value) if kind is int else float(value)
    except TypeError:
        wanted = "an integer or an array" if kind is int else "a number"
        raise TypeError(f"{name} must be {wanted}; got {value!r}") from None
    except OverflowError:
        raise ValueError(f"{name} must fit in a float32; got {value}") from None


def _check_array(steps: Steps, name: str, pointer: Pointer, value: Any) -> None:
    is_array = isinstance(value, View) and value.array and isinstance(value.array.value, np.ndarray)
    if not is_array or value.dtype != NUMPY_TYPES[pointer.dtype]:
        found = f"dtype {value.dtype}" if is_array else "a number"
        raise TypeError(f"{name} must be an array of {pointer.dtype.numpy_name}; got {found}")
    if pointer.written and not steps.is_writable(value):
        raise ValueError(f"{name} is written to, but is read-only")


def _word(steps: Steps, name: str, kind: type, value: Any) -> int:
    if kind is float:
        bits = steps.float32_bits(value)
        if bits & 0x7FFF_FFFF == _INFINITY_32 and steps.word(value) & 2**63 - 1 < _INFINITY_64:
            raise ValueError(f"{name} must fit in a float32; got {value.array.value}")
        return bits
    if isinstance(value, View):
        if not value.is_dense:
            raise ValueError(f"{name} must be C-contiguous; got strides {value.strides}")
        return value.address
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 signed bits; got {value}")
    return value  # type: ignore[no-any-return]
