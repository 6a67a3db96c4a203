"""What the launcher interprets: the commands, and the frame that they work on.

A command works on a frame of 64-bit words on the stack. Each of its two operands is a word times a
scale plus an offset, so that most of a planner's arithmetic takes no command of its own.
"""

from enum import IntEnum
from typing import NamedTuple

# The words that have a meaning from the start. A call's further arguments follow them.
ZERO, FRAME_ADDRESS, INPUT, MORE_ARGUMENTS = range(4)


class Operation(IntEnum):
    """The commonest come first. Any of them follows the link if its arithmetic overflows."""

    LOAD = 0  # the word at the left operand, and-ed with the right
    EQUAL = 1  # a guard: it follows the link unless it holds
    ADD = 2
    LESS = 3  # a guard
    CALL = 4  # the left operand, with the right as its first argument
    UNEQUAL = 5  # a guard
    MULTIPLY = 6
    SMALLER = 7
    LARGER = 8
    SHIFT_RIGHT = 9
    AND = 10
    FLOOR_DIVIDE = 11  # by a positive number
    TO_FLOAT32 = 12  # from the bits of a float64 to those of the nearest float32
    RETURN = 13  # the left operand


class Command(NamedTuple):
    operation: int
    target: int  # the word that takes the result
    left: int
    left_scale: int
    left_offset: int
    right: int
    right_scale: int
    right_offset: int
    link: int  # the address of another command


class LauncherConfig(NamedTuple):
    frame_words: int
    commands_offset: int  # where the first argument's struct points to the first command
