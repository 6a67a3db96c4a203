"""What a reduction kernel is generated from, and what it is told at run time."""

from typing import Literal, NamedTuple

from jitgen.dtypes import F32, F64, DType
from jitgen.expr import post_ops
from jitgen.isa import Isa

ARENA_BYTES = 2**15  # of stack, for a tile's partial results
TILE_BYTES = 2**12  # the most that a tile's outputs may take, in any type they pass through
ROW_GROUP = 4
LONGEST_PACKED = 8

# The arrays that move along the kept axes. Binary operands follow them.
SOURCE, TARGET, FIRST_OPERAND = 0, 1, 2

Operation = Literal["sum", "prod", "max", "min"]
OPERATIONS: dict[str, Operation] = {
    "sum": "sum",
    "mean": "sum",
    "prod": "prod",
    "max": "max",
    "min": "min",
    "vector_norm": "sum",
}


class Formula(NamedTuple):
    """`operation` over the elements, or over their magnitudes raised to `power`."""

    operation: Operation = "sum"
    lanes: DType = F32
    power: float | None = None
    extended: bool = False  # float64 lanes with a separate exponent, which cannot overflow
    precise: bool = True  # False where a power needs only float32's digits

    @property
    def words(self) -> int:
        """How many lanes one partial result takes."""
        return 2 if self.extended else 1

    @property
    def rounds(self) -> bool:
        """Whether the order of operations matters, and a partial result may leave the range."""
        return self.lanes.is_float and self.operation in ("sum", "prod")


class Source(NamedTuple):
    dtype: DType = F32
    swapped: bool = False  # big-endian
    boolean: bool = False  # any byte but zero counts as one
    partial: bool = False  # an earlier pass's results, already raised to the power


class Finish(NamedTuple):
    """What happens to each total, in the order of the fields."""

    initial: bool = False
    divide: bool = False
    root: bool = True  # undo the formula's power and extension, unless another pass follows
    result: DType = F32  # integers wrap to this
    chain: post_ops.Chain = ()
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
    prefetch: bool = False  # columns: the next rows, in a source too large to be cached


class Config(NamedTuple):
    formula: Formula = Formula()
    source: Source = Source()
    finish: Finish = Finish()
    layout: Layout = Layout()

    @property
    def streams(self) -> int:
        return FIRST_OPERAND + operand_count(self.finish.chain)

    @property
    def depth(self) -> int:
        """How many vectors are combined as a tree before they join a running total."""
        vectors = 2 if self.formula.extended else 4 if self.layout.strided else 8
        return max(1, vectors // self.layout.group)

    @property
    def widest(self) -> int:
        """The most bytes that an output takes on its way to the target."""
        lanes, finish = self.formula.lanes, self.finish
        if finish.target == finish.result and not finish.chain:
            return lanes.size
        return F32.size if lanes == F32 and narrows_directly(finish.target) else F64.size


class Call(NamedTuple):
    """The kernel's arguments. The addresses of the operands follow them."""

    source: int
    target: int
    alarm: int  # a word that is set if a partial result leaves the range; the kernel then stops
    initial: int  # the bits of a lane
    schedule: int
    first_tile: int
    stop_tile: int


class Schedule(NamedTuple):
    """How one pass walks its arrays.

    A *tile* is a stretch of outputs along one kept axis, and a *block* a stretch of one reduced
    axis. These fields are followed by each stream's offset from its address, then by each stream's
    stride within a tile, and then by two tables that turn the number of a tile or block into byte
    offsets. They have a line for each axis: its length (0 for the last), then how far a step moves
    along the tile's or block's own axis, then its stride in each stream.
    """

    outputs: int  # the length of the tiles' axis
    tile: int
    tile_table: int  # bytes from the start of the schedule
    run: int  # the length of the blocks' axis
    run_stride: int
    block: int
    blocks: int  # of each output
    block_table: int
    divisor: int  # the bits of a lane


def operand_count(chain: post_ops.Chain) -> int:
    """What `out` held for an Accumulate is the last operand."""
    return post_ops.operand_count(chain) + post_ops.accumulates(chain)


def narrows_directly(target: DType) -> bool:
    """Whether float32 lanes can be stored as this type."""
    return target.size < 4 or target.name in ("f32", "s32")


def most_lanes(isa: Isa, formula: Formula, source: Source, *, strided: bool) -> int:
    size = formula.lanes.size
    if strided:  # wider vectors would only take more shuffles to fill
        return 4 if size == 8 and isa.avx2 else 16 // size
    plain = formula.lanes.is_float and source.dtype == formula.lanes and not source.swapped
    return (isa.vector_bytes if isa.avx2 or plain else 16) // size  # AVX's integers are 16 bytes
