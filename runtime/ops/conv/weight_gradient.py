"""`conv_backward_weights`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from numpy.typing import ArrayLike

from jitgen.dtypes import F32, DType
from jitgen.kernels.conv import weight_gradient
from jitgen.kernels.conv.config import PADDING_MODES, ConvConfig, Layer, Path
from jitgen.kernels.conv.transforms import Transform
from jitgen.runtime.machine import cache, dispatch, threads, tuning
from jitgen.runtime.machine.arrays import NUMPY_TYPES, Array
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.sharing import slices
from jitgen.runtime.machine.steps import Steps, View
from jitgen.runtime.machine.symbols import larger, smaller
from jitgen.runtime.ops.checks import flag, real_array
from jitgen.runtime.ops.conv import checks, core, geometry, specs
from jitgen.runtime.ops.conv.algorithms import ERROR_BOUNDS, method_of, with_best_algorithm
from jitgen.runtime.ops.conv.describing import Describer
from jitgen.runtime.ops.conv.geometry import Padding, PerAxis
from jitgen.runtime.ops.conv.paths import with_best_path
from jitgen.runtime.ops.conv.planning import ItemSharing
from jitgen.runtime.ops.conv.specs import ConvSpec

_WANTED_ITEMS = 16  # for the threads, however many there are
_BLOCKS_PER_PART = 3  # the fewest that pay for clearing and adding up a part's sums
_MOST_SUMS_BYTES = 2**24  # of all parts, unless one is larger
_TYPICAL_DEPTH = 128  # the tiles of a block plus the blocks of a part, which are summed in turn


def conv_backward_weights(
    x: ArrayLike,
    weight_shape: Sequence[int],
    grad_output: ArrayLike,
    stride: PerAxis = 1,
    padding: Padding | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    channels_last: bool = False,
    algorithm: str = "auto",
    precision: str = "highest",
) -> Array:
    """A convolution's gradient with respect to its weight, as `torch.nn.grad.convNd_weight`.

    The result is float32, of shape `(outputs, inputs / groups, *kernel)`. For the weight of a
    transposed convolution, pass its output's gradient as `x` and its input as `grad_output`.
    """
    shape = checks.shape("weight_shape", weight_shape)
    specs.check_weight_shape("weight_shape", shape)
    spec = ConvSpec(
        shape,
        NUMPY_TYPES[F32],
        specs.checked_groups(groups, shape),
        geometry.forward_options(shape[2:], stride, padding, dilation),
        transposed=False,
        channels_last=flag("channels_last", channels_last),
        padding_mode=checks.choice("padding_mode", padding_mode, PADDING_MODES),
        algorithm=checks.choice("algorithm", algorithm, specs.ALGORITHMS),
        precision=checks.choice("precision", precision, ERROR_BOUNDS),
    )
    return _run(spec, real_array("x", x), real_array("grad_output", grad_output))


def _run(spec: ConvSpec, x: Array, gradient: Array) -> Array:
    return _launch_for(spec).run(x, gradient)  # type: ignore[no-any-return]


@cache.planned
def _launch_for(spec: ConvSpec) -> Launch:
    return Launch(partial(_plan, spec))


def _plan(spec: ConvSpec, steps: Steps, x: View, gradient: View) -> View:
    if gradient.shape != (shape := core.result_shape(spec, x.shape)):
        raise ValueError(
            f"grad_output must have shape {shape}, which the convolution makes of x of shape "
            f"{x.shape}; got {gradient.shape}"
        )
    result = steps.aligned_empty(spec.weight_shape, spec.weight_dtype)
    if not x.size:
        steps.clear(result.address, 4 * result.size)
        return result
    views, layouts = [], []
    for view in x, gradient:
        dtype, _ = core.operand_types(spec, view.dtype)
        readable, last = core.readable(steps, spec, view, NUMPY_TYPES[dtype])
        views.append(core.by_pixel(spec, readable))
        layouts.append((dtype, last))
    describer = steps.keep(_describer_for(spec, tuple(layouts), dispatch.target()))
    not_finite = steps.table([0])
    _sum(steps, describer, views, not_finite, result)
    if describer.pipeline.toom_cook.points > 1:  # which takes a NaN or an infinity to other taps
        steps.retry_if(not_finite, partial(_run, spec._replace(algorithm="direct")))
    return result


def _sum(steps: Steps, describer: Describer, views: list[View], flag: int, result: View) -> None:
    weights, tiling = describer.weights, describer.pipeline.tiling
    sections = tiling.groups * tiling.sections
    part_bytes = sections * weights.transformed_section_bytes
    most_parts = max(1, min(-(-_WANTED_ITEMS // sections), _MOST_SUMS_BYTES // part_bytes))
    start = steps.scratch(weights.nbytes(transformed=False) + most_parts * part_bytes)
    places, cost = weights.addresses(start), describer.cost(views)
    description = describer.describe(views, places, members=1, transforms=True)
    blocks = description.items // sections
    parts = larger(1, smaller(most_parts, blocks // _BLOCKS_PER_PART) // 2 * 2)
    members = int(smaller(tuning.threads_worth(cost, threads.usable()), parts * sections))
    function = cache.load(weight_gradient.generate, describer.config, describer.target)
    sharing = ItemSharing(steps, function, description, members)
    cost = (cost + description.items * description.scratch_bytes) // members
    longest = -(-blocks // parts)
    together = larger(1, longest // (cost // tuning.SLICE_COST + 1))
    for span in slices(longest, together) if cost > tuning.SLICE_COST else [(0, longest)]:
        taken = weight_gradient.Parts(parts, blocks, *span)
        sharing.run(0, parts * sections, cost, taken)
    weights.unpack(steps, places, parts, flag, result)


@cache.planned
def _describer_for(
    spec: ConvSpec, layouts: tuple[tuple[DType, bool], ...], target: dispatch.Target
) -> Describer:
    """`layouts` has the type of the input and of the gradient, and whether channels are last."""
    (source, source_last), (gradient, gradient_last) = layouts
    dimensions, (outputs, depth) = spec.dimensions, spec.weight_shape[:2]
    layer = Layer(spec.groups, depth, outputs // spec.groups)
    if with_best_path(layer, dimensions, target.isa).path is Path.DEPTHWISE:
        layer = layer._replace(path=Path.DEPTHWISE)
    if spec.algorithm == "auto":
        layer = with_best_algorithm(layer, dimensions, target.isa, spec.error_bound, _TYPICAL_DEPTH)
    method = layer.toom_cook or method_of(dimensions, [Transform()] * spec.rank)
    config = ConvConfig(
        layer._replace(toom_cook=method),
        spec.rank,
        source=source,
        result=gradient,
        source_last=source_last,
        result_last=gradient_last,
        padding_mode=spec.padding_mode,
    )
    return Describer(config, dimensions, target, gradient=True)
