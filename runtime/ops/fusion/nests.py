"""One loop nest as a run of its kernel: its config, its arguments and its tasks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jitgen.expr.graph import VARIABLE, Node, ordered
from jitgen.kernels.loops.nest import kernel
from jitgen.kernels.loops.nest.config import (
    REDUCE,
    Loop,
    NestConfig,
    Operand,
    Pack,
    Role,
    axes_of,
    element,
    instructions,
    loops_of,
    reducer_of,
    reduction,
)
from jitgen.runtime.machine import cache, threads, tuning
from jitgen.runtime.machine.sharing import share_out
from jitgen.runtime.machine.steps import Steps, Words
from jitgen.runtime.machine.symbols import example, smaller
from jitgen.runtime.ops.fusion import lanes
from jitgen.runtime.ops.fusion.space import Space, Strided

_SHARED_ELEMENTS = 64  # a task starts at a multiple of it, so that only the last has a tail
_SLOW_INSTRUCTIONS = 64  # of an element that takes `tuning.SLOW_ELEMENT_COST`


class Stores(NamedTuple):
    """Values to compute, and the variables to store them in, in loops from the outermost."""

    axes: Sequence[int]
    targets: Sequence[Node]
    values: Sequence[Node]
    saved: Sequence[tuple[Node, Node]] = ()  # as `NestConfig` has them


class Nest(NamedTuple):
    config: NestConfig
    lengths: list[int]  # by the config's numbers for the axes
    arrays: list[Strided]  # likewise
    work: int  # about how many elements it computes


def nest_for(space: Space, name: str, stores: Stores) -> Nest:
    """Axes and variables are numbered afresh, so that like computations share a kernel."""
    vector = lanes.vector_axis(space, stores.axes, stores.values)
    roots = [*stores.values, *stores.targets]
    nodes = ordered(roots)
    own = [Loop(axis, axis == vector) for axis in stores.axes]
    inner = {node: lanes.loops_for(space, node) for node in nodes if node.op == REDUCE}
    loops = [*own, *(loop for each in inner.values() for loop in each)]
    numbers = {axis: n for n, axis in enumerate(dict.fromkeys(loop.axis for loop in loops))}
    with_lanes = {loop.axis for loop in loops if loop.vector}

    def renumbered(loops: Sequence[Loop]) -> tuple[Loop, ...]:
        return tuple([loop._replace(axis=numbers[loop.axis]) for loop in loops])

    new: dict[Node, Node] = {}
    operands, arrays = list[Operand](), list[Strided]()
    for node in nodes:
        args = [new[arg] for arg in node.args]
        if node.op == REDUCE:
            new[node] = reduction(reducer_of(node), renumbered(inner[node]), args).replacing(node)
        elif node.op == VARIABLE:
            array = space.arrays[node]
            strides = {numbers[axis]: stride for axis, stride in array.strides.items()}
            new[node] = element(f"x{len(arrays)}", node.dtype, strides)
            dense = [numbers[a] for a in with_lanes if array.strides.get(a) == array.unit]
            operands.append(Operand(new[node], array.stored, array.role, tuple(sorted(dense))))
            arrays.append(array._replace(strides=strides))
        else:
            new[node] = node.with_args(args)
    pairs, saved = (
        tuple([(new[target], new[value]) for target, value in each])
        for each in (zip(stores.targets, stores.values), stores.saved)
    )
    named = {operand.variable: array for operand, array in zip(operands, arrays)}
    packs = [
        pack
        for axis in sorted(map(numbers.__getitem__, with_lanes))
        for pack in _packs(axis, named)
    ]
    config = NestConfig(
        name, renumbered(own), tuple(operands), pairs, len(numbers), (*packs,), saved
    )
    work = space.work(stores.values, stores.axes)
    return Nest(config, [space.lengths[axis] for axis in numbers], arrays, work)


def _packs(axis: int, arrays: Mapping[Node, Strided]) -> Iterator[Pack]:
    apart = {
        variable: array
        for variable, array in arrays.items()
        if array.role is Role.ARRAY
        and array.strides.get(axis, 0) > array.unit
        and array.stored.size <= variable.dtype.size
    }

    def follower(first: Node, place: int) -> Node | None:
        array = apart[first]
        address = array.address + place * array.unit
        for x, other in apart.items():
            # Leaving one out is never wrong, and a guard could not wait for a result's address.
            if example(other.address) == example(address) and other.address == address:
                is_alike = (x.dtype, other.stored) == (first.dtype, array.stored)
                if is_alike and other.strides == array.strides:
                    return x
        return None

    for first in [*apart]:
        if (
            first in apart
            and apart[first].strides[axis] <= lanes.LONGEST_UNROLLED * apart[first].unit
        ):
            count, rest = divmod(int(apart[first].strides[axis]), apart[first].unit)
            followers = (follower(first, place) for place in range(1, count))
            members = first, *(each for each in followers if each is not None)
            if len(members) == count and not rest:
                yield Pack(axis, members)
                apart = {x: array for x, array in apart.items() if x not in members}


def run(steps: Steps, nest: Nest) -> None:
    config, lengths, arrays, work = nest
    function = cache.load(kernel.generate, config)
    moving = zip(arrays, config.operands)
    strides = [array.strides[axis] for array, each in moving for axis in axes_of(each.variable)]
    nodes = ordered(value for _, value in config.stores)
    count = instructions(nodes) + len(arrays)
    cost = work * count * max(node.dtype.size for node in nodes) // 4
    elements = work * (1 + count // _SLOW_INSTRUCTIONS)
    loop = _shared_loop(nest, cost)
    if loop is None:
        task = Words([*lengths, *(array.address for array in arrays), *strides])
        steps.run(function, [task], elements * tuning.SLOW_ELEMENT_COST)
        return
    axis, unit = loop.axis, _SHARED_ELEMENTS if loop.vector else 1

    def part(first: int, stop: int) -> Words:
        start, stop = first * unit, smaller(stop * unit, lengths[axis])
        addresses = [array.address + start * array.strides.get(axis, 0) for array in arrays]
        return Words([*lengths[:axis], stop - start, *lengths[axis + 1 :], *addresses, *strides])

    share_out(steps, function, (lengths[axis] + unit - 1) // unit, part, cost, elements)


def _shared_loop(nest: Nest, cost: int) -> Loop | None:
    """The outermost loop that makes enough tasks, or else the one that makes the most."""
    config = nest.config
    nodes = ordered(value for _, value in config.stores)
    # A task would shorten any reduction's loop along the same axis too.
    whole = {loop.axis for node in nodes if node.op == REDUCE for loop in loops_of(node)}
    free = set(axes_of(config.stores[0][0])) - whole
    loops = [loop for loop in config.loops if loop.axis in free]
    if not loops or cost < 2 * tuning.THREAD_COST:
        return None
    enough = 2 * tuning.TASKS_PER_THREAD * threads.usable() + cost // tuning.THREAD_COST // 256

    def tasks(loop: Loop) -> int:
        return smaller(nest.lengths[loop.axis] // (_SHARED_ELEMENTS if loop.vector else 1), enough)

    return max(loops, key=tasks)
