"""The table of operators that a region may hold."""

from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from jitgen.expr import ops
from jitgen.runtime.ops.ort.c_api import FLOAT, INT64
from jitgen.runtime.ops.ort.operators import (
    elementwise,
    movement,
    products,
    recurrence,
    reductions,
    shapes,
    sizes,
)
from jitgen.runtime.ops.ort.operators.calls import Call, RegionNode

FIRST_OPSET = 7  # earlier ones broadcast by other rules
RECURRENT = "RNN", "GRU", "LSTM"


class Kind(Enum):
    SIZES = "is computed while a run is planned"
    VIEW = "changes only strides"
    MAP = "joins the stage that reads it"
    PASS = "has stages of its own"
    PRODUCT = "is a convolution"
    RECURRENCE = "is a recurrent layer"


class Row(NamedTuple):
    """`inputs` has a letter for each input, and the last stands for any further ones.

    `f` is float32, `b` is bool, and `a` is either. `i` is integers that describe a shape. `w` is
    float32 that Python reads, which must come from outside the region, and `c` a small constant.
    """

    plan: Callable[[Call], Any]  # gives the output, or a list of them
    kind: Kind
    inputs: str = "f"
    attributes: Mapping[str, Collection[Any] | None] = {}  # the values allowed, or None for any
    has_many_outputs: bool = False


def _any(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


_WINDOW = _any("kernel_shape strides dilations pads")
_AUTO_PAD = {"auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")}
_POOL = _WINDOW | _AUTO_PAD | _any("ceil_mode")
_RESHAPE, _SLICE = _any("allowzero axes axis"), _any("starts ends axes")
_REDUCE = _any("axes keepdims noop_with_empty_axes")
_PAD = _any("pads value") | {"mode": ("constant", "edge", "reflect", "wrap")}
_POSITION = _any("axis keepdims select_last_index")
_RESIZE = {"mode": ("nearest",), "exclude_outside": (0,), "antialias": (0,)} | _any(
    "coordinate_transformation_mode nearest_mode cubic_coeff_a extrapolation_value "
    "keep_aspect_ratio_policy"
)
_RECURRENCE = _any(  # whose values `RegionNode.layers` has taken in
    "activation_alpha activation_beta activations clip direction hidden_size input_forget layout "
    "linear_before_reset"
)
_CAST = _any("saturate round_mode")

ON_TENSORS: dict[str, Row] = {
    "Conv": Row(
        partial(products.convolution, transposed=False),
        Kind.PRODUCT,
        "fw",
        _WINDOW | _AUTO_PAD | _any("group"),
    ),
    "ConvTranspose": Row(
        partial(products.convolution, transposed=True),
        Kind.PRODUCT,
        "fw",
        _WINDOW | _any("group output_padding") | {"auto_pad": ("NOTSET", "VALID")},
    ),
    "MatMul": Row(products.matmul, Kind.PRODUCT, "fw"),
    "Gemm": Row(products.gemm, Kind.PRODUCT, "fwf", _any("alpha beta transA transB")),
    **dict.fromkeys(
        RECURRENT, Row(recurrence.recurrence, Kind.RECURRENCE, "fwwwiffw", _RECURRENCE, True)
    ),
    **{
        name: Row(
            partial(elementwise.mapped, function),
            Kind.MAP,
            "f",
            elementwise.ATTRIBUTES.get(name, {}),
        )
        for name, function in elementwise.ON_NUMBERS.items()
    },
    **{
        name: Row(partial(elementwise.mapped, function), Kind.MAP, "b")
        for name, function in elementwise.ON_TRUTHS.items()
    },
    "Where": Row(partial(elementwise.mapped, ops.where), Kind.MAP, "bf"),
    "Cast": Row(elementwise.cast, Kind.MAP, "a", _CAST | {"to": (FLOAT,)}),
    "Clip": Row(elementwise.clip, Kind.MAP, "f", _any("min max")),
    "BatchNormalization": Row(
        reductions.batch_norm,
        Kind.MAP,
        "fw",
        _any("epsilon momentum") | {"training_mode": (0,), "spatial": (1,)},
    ),
    "InstanceNormalization": Row(reductions.instance_norm, Kind.PASS, "f", _any("epsilon")),
    "LayerNormalization": Row(
        reductions.layer_norm, Kind.PASS, "f", _any("axis epsilon") | {"stash_type": (FLOAT,)}, True
    ),
    "Softmax": Row(reductions.softmax, Kind.PASS, "f", _any("axis")),
    "LogSoftmax": Row(reductions.log_softmax, Kind.PASS, "f", _any("axis")),
    **{
        name: Row(partial(reductions.reduce, formula), Kind.PASS, "fi", _REDUCE)
        for name, formula in reductions.FORMULAS.items()
    },
    **{
        name: Row(partial(reductions.position, name.lower()), Kind.PASS, "f", _POSITION)
        for name in ("ArgMax", "ArgMin")
    },
    "MaxPool": Row(reductions.max_pool, Kind.PASS, "f", _POOL | _any("storage_order")),
    "AveragePool": Row(reductions.average_pool, Kind.PASS, "f", _POOL | _any("count_include_pad")),
    "GlobalMaxPool": Row(partial(reductions.global_pool, "max"), Kind.PASS),
    "GlobalAveragePool": Row(partial(reductions.global_pool, "mean"), Kind.PASS),
    "Concat": Row(movement.concat, Kind.PASS, "f", _any("axis")),
    "Pad": Row(movement.pad, Kind.PASS, "fifi", _PAD),
    "Resize": Row(movement.resize, Kind.PASS, "fcc", _RESIZE),
    "Identity": Row(Call.tensor, Kind.VIEW, "a"),
    "Transpose": Row(movement.transpose, Kind.VIEW, "a", _any("perm")),
    "Slice": Row(movement.sliced, Kind.VIEW, "ai", _SLICE),
    "Split": Row(movement.split, Kind.VIEW, "ai", _any("axis split num_outputs"), True),
    "Expand": Row(movement.expand, Kind.VIEW, "ai"),
    "ConstantOfShape": Row(movement.constant_of_shape, Kind.VIEW, "i", _any("value")),
    **{
        name: Row(partial(movement.reshaped, rule), Kind.VIEW, "ai", _RESHAPE)
        for name, rule in shapes.RESHAPES.items()
    },
}

ON_SIZES: dict[str, Row] = {
    "Shape": Row(sizes.shape_of, Kind.SIZES, "a", _any("start end")),
    "Gather": Row(sizes.gather, Kind.SIZES, "i", _any("axis")),
    "Concat": Row(sizes.concat, Kind.SIZES, "i", _any("axis")),
    "Slice": Row(sizes.sliced, Kind.SIZES, "i", _SLICE),
    "Cast": Row(Call.sizes, Kind.SIZES, "i", _CAST | {"to": (INT64,)}),
    **{name: Row(plan, Kind.SIZES, "i") for name, plan in sizes.ARITHMETIC.items()},
    **{
        name: Row(partial(sizes.reshaped, rule), Kind.SIZES, "i", _RESHAPE)
        for name, rule in shapes.RESHAPES.items()
    },
}


def row_of(node: RegionNode) -> Row:
    return (ON_SIZES if node.on_sizes else ON_TENSORS)[node.op_type]
