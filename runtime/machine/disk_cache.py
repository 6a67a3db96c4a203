"""Kernels kept on disk, so that a later process need not generate them or import an encoder."""

import struct
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from types import FunctionType, NoneType
from typing import Any, TypeVar

from jitgen import _collector_paused, _setup_lock
from jitgen.asm.abi import HOST_ABI, Abi, active_abi, use_abi
from jitgen.asm.encoding import encoder_name
from jitgen.asm.program import Kernel, PlacedStatement, Program
from jitgen.deferred import DeferredFunction
from jitgen.expr.graph import Node, ordered
from jitgen.isa import SSE41, Isa
from jitgen.runtime.machine import cache_folder, fingerprint
from jitgen.runtime.machine.native import Function

Config = TypeVar("Config")
Generator = Callable[[Config, Isa], Kernel]

# The classes, other than Python's own, whose repr is complete and the same in every process.
_DESCRIBED_BY_REPR = {"jitgen.isa.Isa", "jitgen.expr.graph.Node", "jitgen.kernels.rnn.cell.Cell"}


class _NotStorableError(Exception):
    """A value could mean something else in another process, as a user's function could."""


def fetch(generate: Generator[Config], config: Config, isa: Isa) -> tuple[Kernel, bool]:
    """A kernel, and whether it had to be generated. Hold `_setup_lock`."""
    key = _key(generate, config, isa) if cache_folder.path() else None
    if key and fingerprint.imports_are_current() and (entry := cache_folder.read(key)):
        name, layout, code = entry.split(b"\0", 2)
        statements = partial(_regenerate, generate, config, isa, active_abi.get(), code)
        program = Program(name.decode(), isa.name, encoder_name(), code, statements)
        return Kernel(program, struct.Struct(layout)), False
    with _collector_paused():
        program, arguments = kernel = generate(config, isa)
    if key and fingerprint.is_current():
        fields = program.name.encode(), arguments.format.encode(), program.code
        cache_folder.write(key, b"\0".join(fields))
    return kernel, True


def system_function(generate: Generator[Any], config: object = None) -> Function:
    """One of the runtime's own kernels. It runs natively on any CPU, and its caller keeps it."""
    with _setup_lock, use_abi(HOST_ABI):
        return Function(fetch(generate, config, SSE41)[0])


def _key(generate: Generator[Config], config: Config, isa: Isa) -> bytes | None:
    try:
        request = _describe((generate, config, isa, active_abi.get().name, encoder_name()))
    except _NotStorableError:
        return None
    source = fingerprint.digest()
    return f"{source} {request}".encode() if source else None


def _describe(value: Any) -> str:
    """Like `repr`, but only for what is known to be wholly described by it."""
    kind = type(value)
    if kind in (NoneType, bool, int, str, bytes):
        return repr(value)
    if kind is float:
        return f"float({struct.pack('>d', value).hex()})"  # a NaN has a sign and a payload
    if kind is tuple:
        return f"({', '.join(map(_describe, value))})"
    if kind is frozenset:
        return f"{{{', '.join(sorted(map(_describe, value)))}}}"
    if kind is FunctionType:
        return _own_name(value)
    if kind is DeferredFunction and fingerprint.covers(value.module):
        return f"{value.module}.{value.name}"
    name = _own_name(kind)
    if kind is Node and any(node.op == "opaque" for node in ordered([value])):
        raise _NotStorableError
    if name in _DESCRIBED_BY_REPR or isinstance(value, Enum):
        return f"{name}({value!r})"
    if isinstance(value, tuple):
        return name + _describe(tuple(value))
    raise _NotStorableError


def _own_name(definition: type | FunctionType) -> str:
    """The full name of a class or function at the top level of the fingerprinted source."""
    module, name = definition.__module__, definition.__qualname__
    if fingerprint.covers(module) and getattr(sys.modules[module], name, None) is definition:
        return f"{module}.{name}"
    raise _NotStorableError


def _regenerate(
    generate: Generator[Config], config: Config, isa: Isa, abi: Abi, code: bytes
) -> Iterator[PlacedStatement]:
    """The statements behind stored code, which only a listing needs."""
    with _setup_lock, use_abi(abi):
        program = generate(config, isa).program
    if program.code != code:
        raise RuntimeError(
            f"{program.name} came from the disk cache, but jitgen now generates other code for it, "
            "so it has no listing. Run `jitgen cache clear`, and start again."
        )
    return program.statements()
