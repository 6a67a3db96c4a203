"""Merging element-wise stages into the convolutions before and after them."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from jitgen.dtypes import F32
from jitgen.runtime.ops.axes import Shape
from jitgen.runtime.ops.region.stages import Convolution, Fused, Stage, Store, inner_axis
from jitgen.runtime.ops.region.values import Access, Buffer

CHEAP = 4  # instructions that are quicker to repeat than to store


def merged(stages: Sequence[Stage]) -> list[Stage]:
    """Post-ops come first, since they are applied once to each element, and pre-ops more often."""
    return _with_pre_ops(_with_post_ops(_needed(stages)))


def _needed(stages: Sequence[Stage]) -> list[Stage]:
    """Those that lead to an output, which alone has an address by now."""
    read, result = set[Buffer](), []
    for stage in reversed(stages):
        if any(each.buffer in read or each.buffer.address is not None for each in stage.targets):
            read.update(each.buffer for each in stage.sources)
            result.append(stage)
    return result[::-1]


def _with_post_ops(stages: Sequence[Stage]) -> list[Stage]:
    """A convolution moves to the place of the stage that alone reads its result."""
    reads = Counter(each.buffer for stage in stages for each in stage.sources)
    result: dict[int, Stage] = {}
    open_ends: dict[Buffer, tuple[int, Convolution]] = {}
    for index, stage in enumerate(stages):
        result[index] = stage
        if isinstance(stage, Convolution):
            if reads[stage.target.buffer] == 1 and stage.target.buffer.address is None:
                open_ends[stage.target.buffer] = index, stage
        elif isinstance(stage, Store) and not stage.reduction:
            ends = [open_ends[each.buffer] for each in stage.sources if each.buffer in open_ends]
            for place, convolution in sorted(ends, key=lambda end: -end[0]):
                if fused := _followed_by(convolution, stage):
                    del result[place]
                    result[index] = fused
                    break
    return list(result.values())


def _followed_by(convolution: Convolution, store: Store) -> Convolution | None:
    value, sums = store.value, convolution.target
    read = next(each for each in value.sources if each.buffer is sums.buffer)
    axes = _permutation(sums, convolution.shape, read, value.shape)
    if axes is None or any(each.dtype != F32 for each in value.sources):
        return None

    def moved(access: Access) -> Access:
        return access._replace(strides=tuple([0 if n is None else access.strides[n] for n in axes]))

    target, value = moved(store.target), value._replace(sources=tuple(map(moved, value.sources)))
    after = Fused.of(value, sums)
    if not inner_axis(target, convolution.shape, after.operands):
        return None
    return convolution._replace(target=target, after=after)


def _permutation(whole: Access, shape: Shape, view: Access, own: Shape) -> list[int | None] | None:
    """Which of a view's axes each of a dense buffer's is, if the view only permutes them."""
    left = {axis: pair for axis, pair in enumerate(zip(view.strides, own)) if pair[1] != 1}
    axes: list[int | None] = []
    for pair in zip(whole.strides, shape):
        axes.append(axis := next((n for n in left if left[n] == pair), None))
        if axis is not None:
            del left[axis]
        elif pair[1] != 1:
            return None
    return None if left or view.offset != whole.offset else axes


def _with_pre_ops(stages: Sequence[Stage]) -> list[Stage]:
    writes = Counter(each.buffer for stage in stages for each in stage.targets)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for each in stage.sources:
            readers[each.buffer].append(index)
    result = dict(enumerate(stages))
    for index, stage in enumerate(stages):
        buffer = stage.targets[0].buffer
        if not isinstance(stage, Store) or buffer.address is not None or writes[buffer] > 1:
            continue
        places = readers[buffer]
        if len(places) == 1 or (stage.value.cost <= CHEAP and len(stage.value.streams) == 1):
            fused = {n: new for n in places if (new := _preceded_by(result[n], stage))}
            if len(fused) == len(places):
                del result[index]
                result |= fused
    return list(result.values())


def _preceded_by(stage: Stage, store: Store) -> Convolution | None:
    value = store.value
    if not isinstance(stage, Convolution) or store.reduction:
        return None
    if any(each.buffer is store.target.buffer for each in stage.sources[1:]):
        return None
    if (stage.input, stage.input_shape) != (store.target, value.shape):
        return None
    for main in value.streams:
        if inner_axis(main, value.shape, value.sources):
            return stage._replace(input=main, before=Fused.of(value, main))
    return None
