"""The launcher: it interprets a launch's commands, which work out arguments and call kernels."""

from jitgen.asm.abi import MOST_ARGUMENTS
from jitgen.asm.arguments import FIELD_BYTES, layout
from jitgen.asm.assembler import Arguments, Assembler, Kernel
from jitgen.asm.operands import RAX, RDX, TOUCH, Bank, Label
from jitgen.asm.scalars import Int
from jitgen.isa import Isa
from jitgen.kernels.system.launcher_commands import (
    FRAME_ADDRESS,
    INPUT,
    MORE_ARGUMENTS,
    ZERO,
    Command,
    LauncherConfig,
    Operation,
)


def generate(config: LauncherConfig, isa: Isa) -> Kernel:
    """`result launch(holder, input)`"""
    asm = Assembler("launch", isa, Command, more_arguments=1)
    given = asm.integer(asm.more_arguments[0])
    at = asm.integer(asm.argument_address.at(config.commands_offset))
    frame, result = asm.address_of(asm.local(config.frame_words * FIELD_BYTES)), asm.integer(0)
    follow, done = Label("follow_link"), Label("done")
    for word, value in (ZERO, result), (FRAME_ADDRESS, frame), (INPUT, given):
        asm.MOV(frame.at(word, FIELD_BYTES), value)

    command = Arguments(Command, at)
    with asm.loop("commands") as commands:
        left, right = (_operand(asm, frame, command, side, follow) for side in ("left", "right"))
        for operation in asm.switch(command.operation, list(Operation), "operation"):
            if operation == Operation.RETURN:
                result.set(left)
                asm.JMP(done)
            else:
                _perform(asm, Operation(operation), left, right, frame, follow)
        asm.MOV(frame.at(command.target, FIELD_BYTES), left)
        at += layout(Command).size
        asm.JMP(commands.top)
        asm.place(follow)
        at.set(command["link"])
    asm.place(done)
    Int(asm, result, pinned=RAX)
    return asm.finish()


def _operand(asm: Assembler, frame: Int, command: Arguments, side: str, overflow: Label) -> Int:
    value = asm.integer(frame.at(asm.integer(command[side]), FIELD_BYTES))
    value *= command[f"{side}_scale"]
    asm.JO(overflow)
    value += command[f"{side}_offset"]
    asm.JO(overflow)
    return value


def _perform(
    asm: Assembler, operation: Operation, left: Int, right: Int, frame: Int, follow: Label
) -> None:
    """Leave the result in `left`."""
    match operation:
        case Operation.LOAD:
            left.set(left.at())
            asm.AND(left, right)
        case Operation.EQUAL:
            (left != right).jump_to(follow)
        case Operation.UNEQUAL:
            (left == right).jump_to(follow)
        case Operation.LESS:
            (left >= right).jump_to(follow)
        case Operation.ADD | Operation.MULTIPLY:
            asm.emit("ADD" if operation == Operation.ADD else "IMUL", left, right)
            asm.JO(follow)
        case Operation.SMALLER:
            left.set_if(right < left, right)
        case Operation.LARGER:
            left.set_if(right > left, right)
        case Operation.SHIFT_RIGHT:
            left.set(left >> right)
        case Operation.AND:
            asm.AND(left, right)
        case Operation.FLOOR_DIVIDE:
            quotient, remainder = Int(asm, left, pinned=RAX), Int(asm, 0, pinned=RDX)
            asm.CQO()
            asm.IDIV(right)
            asm.emit(TOUCH, quotient, remainder)
            left.set(quotient + (remainder >> 63))
        case Operation.TO_FLOAT32:
            number = asm.register(Bank.VECTOR, 16)
            asm.MOVQ(number, left)
            asm.CVTSD2SS(number, number)
            asm.MOVD(left.low(4), number)
        case Operation.CALL:
            count = MOST_ARGUMENTS - 1
            more = [frame.at(MORE_ARGUMENTS + n, FIELD_BYTES) for n in range(count)]
            left.set(asm.call(left, right, *more))
