"""What a reduction kernel is generated from, and what it is told at run time."""

from typing import Literal, NamedTuple

from jitgen.dtypes import F32, F64, DType
from jitgen.expr.post_ops import NO_POST_OPS, PostOpGraph
from jitgen.isa import Isa
from jitgen.kernels.loops.reduce.reducer import Reducer

ARENA_BYTES = 2**15  # of stack, for a tile's partial results
TILE_BYTES = 2**12  # the most that a tile's outputs may take, in any type they pass through
ROW_GROUP = 4
LONGEST_PACKED = 8
PREFETCH_BYTES = 2**12  # how far ahead a row is fetched

# The arrays that move along the kept axes. The inputs of the post-ops follow them.
SOURCE, TARGET, FIRST_OPERAND = 0, 1, 2


class Elements(NamedTuple):
    """How the source's elements are stored."""

    dtype: DType = F32
    swapped: bool = False  # big-endian
    boolean: bool = False  # any byte but zero counts as one


class Output(NamedTuple):
    """What happens to each total on its way to the target, in the order of the fields."""

    initial: bool = False  # joins it before the reducer's `finish`
    result: DType = F32  # integers wrap to this
    post_ops: PostOpGraph = NO_POST_OPS
    target: DType = F32


class Layout(NamedTuple):
    """How vectors lie over the source.

    rows:     along a reduced axis, for `group` outputs at once
    columns:  along a kept axis, one output in each lane
    packed:   over whole rows of `group` elements that follow one another without a gap
    """

    kind: Literal["rows", "columns", "packed"] = "rows"
    lanes: int = 0  # 0 for as many as fit; the axis under them is never shorter
    group: int = ROW_GROUP
    strided: bool = False  # whether the lanes' elements lie apart
    long: bool = True  # whether an output may have more than one block
    prefetch: bool = False  # for a source too large to be cached: further on, or the next rows


class ReduceConfig(NamedTuple):
    reducer: Reducer
    elements: Elements = Elements()
    output: Output = Output()
    layout: Layout = Layout()

    @property
    def arrays(self) -> int:
        return FIRST_OPERAND + len(self.output.post_ops.inputs)

    @property
    def depth(self) -> int:
        """How many vectors are combined as a tree before they join a running total."""
        is_costly = self.reducer.costly and not self.reducer.among_few
        vectors = 2 if is_costly else 4 if self.layout.strided else 8
        return max(1, vectors // self.layout.group)

    @property
    def word_bytes(self) -> int:
        """The share of the arena that each word of the partial results has."""
        return ARENA_BYTES if self.reducer.words == 1 else ARENA_BYTES // 2

    @property
    def longest_tile(self) -> int:
        """How many outputs fit in the buffers that they pass through on their way to the target."""
        lanes, output = self.reducer.lanes, self.output
        if output.target == output.result and not output.post_ops:
            return TILE_BYTES // lanes.size
        widest = F32 if lanes == F32 and narrows_directly(output.target) else F64
        # The inputs of the post-ops share what two such buffers leave of the arena.
        input_bytes = (ARENA_BYTES - 2 * TILE_BYTES) // max(1, len(output.post_ops.inputs))
        return min(TILE_BYTES // widest.size, input_bytes // F32.size & -64)


class ReduceArguments(NamedTuple):
    range_error: int  # the address of a word that is set if one occurs; the kernel then stops
    initial: int  # the bits of a lane
    schedule: int
    first_tile: int
    stop_tile: int


class Schedule(NamedTuple):
    """How one pass walks its arrays.

    A *tile* is a stretch of outputs along one kept axis, and a *block* a stretch of one reduced
    axis. These fields are followed by each array's address, then by each array's
    stride within a tile, and then by two tables that turn the number of a tile or block into byte
    offsets. They have a line for each axis: its length (0 for the last), then how far a step moves
    along the tile's or block's own axis, then its stride in each array.
    """

    outputs: int  # the length of the tiles' axis
    tile: int
    tile_table: int  # bytes from the start of the schedule
    run: int  # the length of the blocks' axis
    run_stride: int
    block: int
    blocks: int  # of each output
    block_table: int
    terms: int  # how many elements make a result, over all passes


def narrows_directly(target: DType) -> bool:
    """Whether float32 lanes can be stored as this type."""
    return target.size < 4 or target.name in ("f32", "s32")


def most_lanes(isa: Isa, reducer: Reducer, elements: Elements, *, strided: bool) -> int:
    size = reducer.lanes.size
    if strided:  # wider vectors would only take more shuffles to fill
        return 4 if size == 8 and isa.avx2 else 16 // size
    plain = reducer.lanes.is_float and elements.dtype == reducer.lanes and not elements.swapped
    return (isa.vector_bytes if isa.avx2 or plain else 16) // size  # AVX's integers are 16 bytes
