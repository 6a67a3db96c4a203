"""How a call is described to the convolution kernel.

Along an axis, output `position * phases + phase` takes only the taps of its phase, and its tap `j`
reads input `position * stride + shift + j * spacing`. A forward convolution has one phase. A
transposed one has a stride of 1, and as many phases as PyTorch's stride.

The arguments are a `ConvArguments`, an `Axis` for the batch and for each spatial axis, and then an
`ArrayRecord` for the input, each pre-op operand, the result, and each post-op operand. Steps and
offsets are in bytes.
"""

from typing import NamedTuple

COUNTER_BYTES = 128  # apart, so that threads do not write one pair of cache lines


class ConvArguments(NamedTuple):
    weights: int
    bias: int  # with room for a vector after the last channel
    scales: int
    panel_bytes: int  # of packed weights
    plane_bytes: int  # of one staged channel, on the planar path
    prefetches: int  # 0 for a call of one block, whose arrays may well be in the cache
    transformed_weights: int  # 0 for the direct method
    transformed_section_bytes: int
    trips: int  # the address of a count for each phase and point, after which weights are zeros
    inputs_point_step: int
    products_point_step: int
    # Offsets in scratch.
    staged_end: int
    buffer: int
    spare_buffer: int
    unscaled_tile: int  # one tile's inputs at every point, on their way to int16
    point_inputs: int
    point_products: int
    strip: int
    pixels: int
    taps: int
    chunks: int
    # An item is one section of one block. Each thread starts on its own share of them.
    member: int = 0
    threads: int = 1
    first_item: int = 0
    items: int = 0
    counters: int = 0  # the address of how many are taken from each share, which starts as zero
    scratch: int = 0  # this thread's own, which starts with the staged input


class Axis(NamedTuple):
    inputs: int
    outputs: int
    blocks: int
    block_positions: int
    staged_step: int  # in scratch, or in the input where tiles read that
    sums_step: int  # in the buffer, or in the result where there is none
    # A block is staged as one window of the input, or as one for each tap where they are far apart.
    window: int
    tap_staged_step: int  # between the taps of a phase
    segments: int  # the offset in scratch of their list
    shortest_segment: int  # 1 leaves out every tap that meets padding
    lowest: int  # the inputs outside this range are zeros
    limit: int
    phases: int
    stride: int
    spacing: int
    tap_weights_step: int
    phase_table: int  # the address of the `Phase`s
    shifts: int  # the address of each window's shift
    shifts_end: int
    tap_groups: int  # of each input phase, for Toom-Cook
    input_phases: int


class Phase(NamedTuple):
    taps: int
    shift: int
    # Where the first tap's input and weights are.
    window: int
    place_in_window: int
    weights: int


class ArrayRecord(NamedTuple):
    """An array of the input's or the result's shape."""

    address: int
    channel_step: int
    step0: int = 0  # along each `Axis`
    step1: int = 0
    step2: int = 0
    step3: int = 0
