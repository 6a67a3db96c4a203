"""The entry of an ONNX Runtime custom operator, which repeats known calls without Python.

It is `status compute(node, context)` under System V. A node has a list of recordings. The first
whose inputs have this call's types and shapes is replayed; with none, Python handles the call.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jitgen.asm.arguments import FIELD_BYTES, ArgumentType, offset_of
from jitgen.asm.assembler import Arguments, Assembler, Kernel
from jitgen.asm.operands import RAX, RSI, Label, Memory
from jitgen.asm.scalars import Int, Source
from jitgen.isa import Isa

_ANSWER_BYTES = 8


class NodeState(NamedTuple):
    recordings: int  # the first, or 0
    key: int
    paused: int  # points to a count; nothing is replayed unless that is 0
    handle: int  # Python's `status handle(key, context)`
    memmove: int
    # ONNX Runtime's functions
    KernelContext_GetInput: int
    KernelContext_GetOutput: int
    KernelContext_ParallelFor: int
    GetTensorTypeAndShape: int
    GetTensorElementType: int
    GetDimensionsCount: int
    GetDimensions: int
    ReleaseTensorTypeAndShapeInfo: int
    GetTensorMutableData: int


class Recording(NamedTuple):
    """Find the tensors, make the copies in order, then call `function` on each thread."""

    next: int
    busy: int
    inputs: int  # the `Tensor`s and `Copy`s follow each other, in this order
    outputs: int
    copies: int
    end: int
    function: int
    argument: int
    threads: int


class Tensor(NamedTuple):
    data: int  # filled in at each call
    position: int
    element: int
    rank: int
    shape: int  # points to `rank` sizes, and then room for as many


class Copy(NamedTuple):
    target: int  # both point to an address
    source: int
    nbytes: int


def generate(_: None, isa: Isa) -> Kernel:
    asm = Assembler("onnx_node", isa, NodeState)
    context = asm.integer(Int(asm, pinned=RSI))
    status, done = asm.integer(0), Label("done")
    at = asm.args.recordings
    at.set_if(asm.integer(asm.args.paused.at()) != 0, asm.integer(0))
    with asm.loop("recordings") as search:
        search.exit_if(at == 0)
        recording, busy = Arguments(Recording, at), asm.integer(1)
        asm.XCHG(recording["busy"], busy)
        with asm.when(busy == 0, "in_use"):
            differs, released = Label("differs"), asm.integer(0)
            _find_inputs(asm, context, recording, differs)
            _replay(asm, context, recording, status)
            asm.MOV(recording["busy"], released)
            asm.JMP(done)
            asm.place(differs)
            asm.MOV(recording["busy"], released)
        at.set(recording["next"])
    status.set(_call(asm, "handle", asm.args.key, context))
    asm.place(done)
    Int(asm, status, pinned=RAX)
    return asm.finish()


def _find_inputs(asm: Assembler, context: Int, recording: Arguments, differs: Label) -> None:
    for tensor, at in _each(asm, Tensor, recording.inputs, recording.outputs):
        value = _ask(asm, "KernelContext_GetInput", context, tensor.position)
        (value == 0).jump_to(differs)
        info, rank, shape = _ask(asm, "GetTensorTypeAndShape", value), tensor.rank, tensor.shape
        (info == 0).jump_to(differs)
        difference = _ask(asm, "GetTensorElementType", info) ^ tensor.element
        difference = difference | _ask(asm, "GetDimensionsCount", info) ^ rank
        found = asm.address_of(shape.at(rank, 8))
        _call(asm, "GetDimensions", info, found, rank)
        _call(asm, "ReleaseTensorTypeAndShapeInfo", info)
        (difference != 0).jump_to(differs)
        for axis in asm.range(0, rank, name="axes"):
            (asm.integer(shape.at(axis, 8)) != found.at(axis, 8)).jump_to(differs)
        _call(asm, "GetTensorMutableData", value, at + offset_of(Tensor, "data"))


def _replay(asm: Assembler, context: Int, recording: Arguments, status: Int) -> None:
    failed, value = Label("failed"), asm.local(_ANSWER_BYTES)
    for tensor, at in _each(asm, Tensor, recording.outputs, recording.copies):
        wanted = tensor.position, tensor.shape, tensor.rank
        status.set(_call(asm, "KernelContext_GetOutput", context, *wanted, asm.address_of(value)))
        (status != 0).jump_to(failed)
        _call(asm, "GetTensorMutableData", value, at + offset_of(Tensor, "data"))
    for copy, _ in _each(asm, Copy, recording.copies, recording.end):
        _call(asm, "memmove", copy.target.at(), copy.source.at(), copy.nbytes)
    job = recording.function, recording.threads, 0, recording.argument
    status.set(_call(asm, "KernelContext_ParallelFor", context, *job))
    asm.place(failed)


def _each(
    asm: Assembler, record: ArgumentType, start: Int, stop: Int
) -> Iterator[tuple[Arguments, Int]]:
    for at in asm.range(start, stop, FIELD_BYTES * len(record._fields), record.__name__.lower()):
        yield Arguments(record, at), at


def _ask(asm: Assembler, function: str, *arguments: Source) -> Int:
    """Call a function that answers through its last argument. A failure answers 0."""
    answer: Memory = asm.local(_ANSWER_BYTES)
    asm.MOV(answer.sized(_ANSWER_BYTES), 0)
    _call(asm, function, *arguments, asm.address_of(answer))
    return asm.integer(answer)


def _call(asm: Assembler, function: str, *arguments: Source) -> Int:
    return asm.integer(asm.call(asm.args[function], *arguments))
