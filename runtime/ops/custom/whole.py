"""`custom_kernel`: a whole kernel, with its own loops and addresses."""

import operator
import struct
from collections.abc import Callable
from numbers import Real
from typing import Any, get_type_hints

import numpy as np

from jitgen.asm.arguments import ArgumentType
from jitgen.asm.assembler import Assembler, Kernel
from jitgen.isa import Isa
from jitgen.kernels.loops.elementwise import Body
from jitgen.runtime.machine import arrays, cache
from jitgen.runtime.ops.custom.definition import Definition


class CustomKernel(Definition):
    """Call it with a value for each field of its arguments. An array stands for its address."""

    def __init__(self, function: Callable[..., None], arguments: ArgumentType) -> None:
        super().__init__(function)
        if len(self._positional) != 1:
            raise TypeError(f"{self._name} must take the assembler, then only keyword-only options")
        self._arguments, self._fields = arguments, get_type_hints(arguments)

    def __call__(self, *values: Any, **options: Any) -> None:
        self._check_count(values, list(self._fields))
        fields = [_field(*named, value) for named, value in zip(self._fields.items(), values)]
        function = cache.load(self._generate, self._body(options))
        function.run(function.pack(*fields))

    def _generate(self, body: Body, isa: Isa) -> Kernel:
        asm = Assembler(body.name, isa, self._arguments)
        body.emit(asm)
        return asm.finish()


def custom_kernel(arguments: ArgumentType) -> Callable[[Callable[..., None]], CustomKernel]:
    """Decorate a function that emits a kernel on an `Assembler`.

    `arguments` is a NamedTuple of `int` (addresses too) and `float` (float32) fields. The code is
    generated, cached and dispatched as jitgen's own is, but nothing checks what it does to memory.
    """
    is_struct = isinstance(arguments, type) and hasattr(arguments, "_fields")
    kinds = list(get_type_hints(arguments).values()) if is_struct else []
    if not kinds or not set(kinds) <= {int, float}:
        raise TypeError(
            f"arguments must be a NamedTuple of int and float fields; got {arguments!r}"
        )
    return lambda function: CustomKernel(function, arguments)


def _field(name: str, kind: type, value: Any) -> float:
    if kind is int and isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise ValueError(f"{name} must be C-contiguous; got strides {value.strides}")
        return arrays.address(value)
    try:
        if kind is float and not isinstance(value, Real):
            raise TypeError
        number = operator.index(value) if kind is int else float(value)
        struct.pack("<q" if kind is int else "<f", number)
    except TypeError:
        wanted = "an integer or an array" if kind is int else "a number"
        raise TypeError(f"{name} must be {wanted}; got {value!r}") from None
    except (struct.error, OverflowError):
        limit = "64 signed bits" if kind is int else "a float32"
        raise ValueError(f"{name} must fit in {limit}; got {value}") from None
    return number
