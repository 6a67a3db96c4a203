"""Which calls are too small for jitgen to earn back what a call costs it in Python.

The constants are measured break-even points, which `benchmarks/torch_costs.py` checks. The rule
ignores the thread count, so that results do not depend on it.
"""

import enum
import functools
import math

from jitgen.interop.torch.stack import Stack

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
# PyTorch runs several operators for each step, so this many steps pay for a call of any size.
_STEPS = {"rnn": 10, "gru": 4, "lstm": 4}
# So does this much work for each layer and direction, in multiply-adds, by (half, training).
_WORK = {(False, False): 2**26, (False, True): math.inf, (True, False): 2**22, (True, True): 2**23}
_GATE_WORK = 512  # PyTorch's element-wise operators on one gate value

CELLS_TRAIN_SLOWER = True  # in float32, as follows from these; a cell has no time to work it out

# PyTorch gives a whole float32 LSTM to oneDNN, which has few costs per step but reorders weights.
_ONEDNN_STEPS, _ONEDNN_WORK, _ONEDNN_WEIGHTS = 96, 2**26, 2**19

_SCATTER_WORK = 64  # adding one tap's product to a convolution's output
_COMPARE_WORK, _PACK_WORK = 2, 128  # for each weight


class Steps(enum.IntEnum):
    """How PyTorch would be given the steps of a recurrence."""

    CELL = enum.auto()
    EQUAL = enum.auto()  # sequences of one length
    RAGGED = enum.auto()


@functools.lru_cache(maxsize=1024)
def recurrence_is_slower(
    stack: Stack, steps: int, slots: int, kind: Steps, half: bool, training: bool
) -> bool:
    """`slots` is the sum of the sequences' lengths."""
    if stack.kind not in _GATES:  # PyTorch has no such module
        return False
    if not (half or training or kind is Steps.RAGGED):  # a launch makes the call cheap
        return False
    gates = _GATES[stack.kind] * stack.hidden_size
    weights = gates * (stack.input_size + stack.hidden_size)
    work = slots * (weights + gates * _GATE_WORK)
    if training and stack.kind == "lstm" and kind is Steps.EQUAL and not (half or stack.proj_size):
        return steps / _ONEDNN_STEPS + work / _ONEDNN_WORK + weights / _ONEDNN_WEIGHTS < 1
    return steps / _STEPS[stack.kind] + work / _WORK[half, training] < 1


def convolution_is_slower(
    weights: int,
    channels: int,
    pixels: int,
    *,
    half: bool,
    plain: bool,
    packs: bool,
    compares: bool,
) -> bool:
    """`channels` and `pixels` are the input's. A `plain` call has one group and one image.

    PyTorch runs a plain call as one matrix product on the weights as they are. It gives the others
    to oneDNN, which costs as much to call as jitgen does, and packs the weights every time.
    """
    work = pixels * (weights + weights // channels * _SCATTER_WORK) * (4 if half else 1)
    if packs:
        return work < 2**23 + plain * weights * _PACK_WORK
    return plain and work < 2**21 + compares * weights * _COMPARE_WORK
