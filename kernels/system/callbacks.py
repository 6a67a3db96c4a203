"""Functions for another library to call, which return a constant or enter Python.

They stand in for cffi's and ctypes' callbacks, whose pages are writable and executable at once.
Each is a closure: it reads a struct in its own constant pool, which `bind` fills in. So the
generated code holds no address, and can be cached on disk.
"""

import struct
from typing import NamedTuple

from jitgen.asm.arguments import ArgumentType
from jitgen.asm.assembler import Arguments, Assembler, Kernel
from jitgen.asm.operands import RAX
from jitgen.asm.scalars import Int, Source
from jitgen.isa import Isa

_UNBOUND = b"unbound."  # one for each field


class NoStruct(NamedTuple):
    """These functions take their arguments in registers."""


class GetterClosure(NamedTuple):
    at_index_0: int
    elsewhere: int


class CallbackClosure(NamedTuple):
    function: int  # a Python callable, which takes up to four integers and returns one
    formats: int  # a C string, with a "K" for each of those
    on_error: int  # another callable, which takes the exception that `function` raised
    last_resort: int  # a native function to call if that raises too, and its arguments
    first: int
    second: int
    # From Python's stable ABI
    PyGILState_Ensure: int
    PyGILState_Release: int
    PyObject_CallFunction: int
    PyLong_AsVoidPtr: int
    PyErr_Fetch: int
    PyErr_NormalizeException: int
    PyErr_Clear: int
    Py_DecRef: int


def bind(kernel: Kernel, closure: GetterClosure | CallbackClosure) -> bytes:
    """The kernel's code, with these values in its closure."""
    before, after = kernel.program.code.split(_UNBOUND * len(closure))
    return before + struct.pack(f"<{len(closure)}q", *closure) + after


def generate_getter(_: None, isa: Isa) -> Kernel:
    """`get(object, index)`"""
    asm = Assembler("return_constant", isa, NoStruct, more_arguments=1)
    index = asm.integer(asm.more_arguments[0])
    closure = _closure(asm, GetterClosure)
    answer = closure.elsewhere
    answer.set_if(index == 0, closure.at_index_0)
    Int(asm, answer, pinned=RAX)
    return asm.finish()


def generate_callback(_: None, isa: Isa) -> Kernel:
    """Errors are caught here, since a pending Ctrl-C is raised before a function's first `try`."""
    asm = Assembler("call_python", isa, NoStruct, more_arguments=3)
    arguments: list[Source] = [asm.argument_address, *asm.more_arguments]
    closure = _closure(asm, CallbackClosure)

    def call(function: str, *values: Source) -> Int:
        return asm.integer(asm.call(closure[function], *values))

    gil = call("PyGILState_Ensure")
    result = call("PyObject_CallFunction", closure.function, closure.formats, *arguments)
    with asm.when(result == 0, "returned"):
        kind, error, traceback = (asm.local(8) for _ in range(3))
        for function in "PyErr_Fetch", "PyErr_NormalizeException":
            call(function, *map(asm.address_of, (kind, error, traceback)))
        one_object = asm.address_of(asm.constant(b"O\0", "one_object"))
        result.set(call("PyObject_CallFunction", closure.on_error, one_object, error))
        call("PyErr_Clear")
        for reference in kind, error, traceback:
            call("Py_DecRef", reference)
    answer = asm.integer(0)
    with asm.when(result == 0):
        answer.set(call("last_resort", closure.first, closure.second))
    with asm.otherwise():
        answer.set(call("PyLong_AsVoidPtr", result))
        call("Py_DecRef", result)
    call("PyGILState_Release", gil)
    Int(asm, answer, pinned=RAX)
    return asm.finish()


def _closure(asm: Assembler, declared: ArgumentType) -> Arguments:
    place = asm.constant(_UNBOUND * len(declared._fields), "closure")
    return Arguments(declared, asm.address_of(place))
