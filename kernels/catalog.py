"""The kernels that `jitgen dump` knows. Each imports its generator only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from jitgen.dtypes import dtype_named
from jitgen.isa import Isa

if TYPE_CHECKING:
    from jitgen.asm.assembler import Kernel

Builder = Callable[..., "Kernel"]


class Option(NamedTuple):
    """A flag if its default is a bool, a count if that is an int, and otherwise text."""

    name: str
    default: bool | int | str
    help: str
    choices: tuple[str, ...] = ()
    lowest: int = 1
    highest: int = 2**16
    of_call: bool = False  # it says nothing of a kernel, so it goes only with a shape


class Entry(NamedTuple):
    summary: str
    options: tuple[Option, ...]
    builder: Builder

    def generate(self, isa: Isa, **chosen: bool | int | str) -> Kernel:
        own = [option for option in self.options if not option.of_call]
        return self.builder(isa, **{each.name: chosen.get(each.name, each.default) for each in own})


KERNELS: dict[str, Entry] = {}


def _entry(name: str, summary: str, *options: Option) -> Callable[[Builder], Builder]:
    """List a function that takes an ISA, and then each option by name."""

    def add(builder: Builder) -> Builder:
        KERNELS[name] = Entry(summary, options, builder)
        return builder

    return add


@_entry(
    "gru-lbr-bwd",
    "the gate gradients of a linear-before-reset GRU",
    Option("hidden", 100, "hidden units"),
    Option("dtype", "f32", "of the gates", ("f32", "bf16")),
    Option("attention", False, "as in an AUGRU"),
    Option("tail", "masked", "for the units after the last whole vector", ("masked", "scalar")),
)
def _gru_lbr_bwd(isa: Isa, hidden: int, dtype: str, attention: bool, tail: str) -> Kernel:
    from jitgen.kernels.rnn.postgemm import PostGemmConfig, generate

    return generate(PostGemmConfig(hidden, dtype_named(dtype), attention, tail), isa)


@_entry(
    "conv-bwd-trans",
    "the copy of an image into padded channel blocks",
    Option("channels", 35, "of the image"),
    Option("block", 16, "channels in a block"),
    Option("dtype", "f32", "of the image", ("f32", "bf16", "f16", "s32", "s8", "u8")),
)
def _conv_bwd_trans(isa: Isa, channels: int, block: int, dtype: str) -> Kernel:
    from jitgen.kernels.conv.trans import TransConfig, generate

    return generate(TransConfig(dtype_named(dtype), channels, block), isa)


@_entry(
    "reduce",
    "a reduction of rows or columns",
    Option("operation", "sum", "to reduce by", ("sum", "mean", "prod", "max", "min")),
    Option("dtype", "f32", "of the elements and the results", ("f32", "f64", "f16", "bf16")),
    Option("layout", "rows", "reduce each row, or each column", ("rows", "columns")),
    Option("axes", "", "to reduce, such as 0,2 (default: by --layout)", of_call=True),
)
def _reduce(isa: Isa, operation: str, dtype: str, layout: str) -> Kernel:
    from jitgen.kernels.loops.reduce import reducers
    from jitgen.kernels.loops.reduce.config import Elements, Layout, Output, ReduceConfig
    from jitgen.kernels.loops.reduce.kernel import generate

    spelled_out = {"sum": "total", "prod": "product", "max": "maximum", "min": "minimum"}
    stored, lanes = dtype_named(dtype), dtype_named("f64" if dtype == "f64" else "f32")
    config = ReduceConfig(
        getattr(reducers, spelled_out.get(operation, operation))(lanes),
        Elements(stored),
        Output(result=stored, target=stored),
        Layout("columns", group=1) if layout == "columns" else Layout(),
    )
    return generate(config, isa)


def _convolution(name: str, summary: str) -> None:
    @_entry(
        name,
        f"{summary}, for any batch and image size",
        Option("inputs", 64, "input channels of a group"),
        Option("outputs", 32, "output channels of a group"),
        Option("groups", 1, "of channels", highest=256),
        Option("rank", 2, "spatial axes", highest=3),
        Option("dtype", "f32", "of the input", ("f32", "bf16", "f16", "s8", "u8")),
        Option("layout", "last", "where the channels are", ("first", "last")),
        Option(
            "path", "channels", "what lanes hold", ("channels", "depthwise", "planar", "spread")
        ),
        Option("taps", 16, "of the spread path, or a direct weight gradient", highest=256),
        Option("algorithm", "direct", "of the channels path in f32", ("direct", "toom-cook")),
        Option("precision", "highest", "of f32 products", ("highest", "high")),
        Option("tile_outputs", 4, "m in Toom-Cook's F(m, r)", lowest=2, highest=6),
        Option("tile_taps", 3, "r in Toom-Cook's F(m, r)", lowest=2, highest=7),
        Option("kernel", 3, "taps along each axis", of_call=True),
        Option("stride", 1, "on each axis", of_call=True),
        Option("padding", 0, "on each side", lowest=0, of_call=True),
        Option("dilation", 1, "on each axis", of_call=True),
    )
    def build(
        isa: Isa,
        inputs: int,
        outputs: int,
        groups: int,
        rank: int,
        dtype: str,
        layout: str,
        path: str,
        taps: int,
        algorithm: str,
        precision: str,
        tile_outputs: int,
        tile_taps: int,
    ) -> Kernel:
        from jitgen.kernels.conv import convolution, weight_gradient
        from jitgen.kernels.conv.config import LONGEST_SCALED_RUN, ConvConfig, Layer, Path, ToomCook
        from jitgen.kernels.conv.transforms import Transform

        source, last = dtype_named(dtype), layout == "last"
        weights, result = (source, source) if source.is_float else map(dtype_named, ("s8", "s32"))
        channels = (
            (groups * outputs, 1, 1)
            if path == "depthwise"
            else (groups, inputs, min(outputs, 8) if path == "spread" else outputs)
        )
        layer = Layer(*channels, weights, dtype == "s8", Path[path.upper()], taps)
        if algorithm == "toom-cook":
            if (path, dtype) != ("channels", "f32"):
                raise ValueError("--algorithm toom-cook needs --path channels and --dtype f32")
            transforms = Transform(), *[Transform(tile_outputs, tile_taps)] * 2
            layer = layer._replace(toom_cook=ToomCook(transforms[-rank:], 1))
        if precision == "high" and name != "conv-backward-weights":
            if (path, dtype) != ("channels", "f32") or inputs % 2 or inputs > LONGEST_SCALED_RUN:
                raise ValueError(
                    "--precision high needs --path channels, --dtype f32, and an even --inputs of "
                    f"at most {LONGEST_SCALED_RUN}"
                )
            method = layer.toom_cook or ToomCook((Transform(),) * rank, 1)
            if isa.avx2 or not isa.avx:  # AVX stays in float32
                layer = layer._replace(toom_cook=method._replace(run_depth=inputs, in_int16=True))
        config = ConvConfig(layer, rank, name == "conv-transpose", source, result, last, last)
        if name != "conv-backward-weights":
            return convolution.generate(config, isa)
        if path not in ("channels", "depthwise") or not source.is_float:
            raise ValueError(f"{name} needs --path channels or depthwise, and a float --dtype")
        method = layer.toom_cook or ToomCook((Transform(),) * rank, taps)
        layer = layer._replace(weights=dtype_named("f32"), toom_cook=method)
        return weight_gradient.generate(config._replace(layer=layer), isa)


_convolution("conv", "a convolution")
_convolution("conv-transpose", "a transposed convolution")
_convolution("conv-backward-weights", "a convolution's weight gradient")


def _recurrent(name: str, summary: str, *own: Option) -> None:
    @_entry(
        name,
        f"{summary} over a whole sequence",
        Option("inputs", 64, "features of a step"),
        Option("hidden", 64, "hidden units"),
        Option("dtype", "f32", "of the weights", ("f32", "bf16", "f16", "s8")),
        Option("precision", "highest", "of f32 products", ("highest", "high")),
        Option("backward", False, "the backward pass (f32 and bf16)"),
        Option("team", False, "for threads that share each step"),
        *own,
    )
    def build(
        isa: Isa, inputs: int, hidden: int, dtype: str, backward: bool, team: bool, **options: Any
    ) -> Kernel:
        from jitgen.kernels.rnn import backward as backward_pass
        from jitgen.kernels.rnn import cells, forward
        from jitgen.kernels.rnn.arguments import ForwardConfig
        from jitgen.kernels.rnn.config import CellConfig

        projection, weights = options.pop("projection", 0), dtype_named(dtype)
        options |= {"projected": True} if projection else {}
        options |= {"linear_before_reset": False} if options.pop("reset_first", False) else {}
        precision = options.pop("precision")
        graph = getattr(cells, name.removeprefix("au"))(**options)
        cell = CellConfig(graph, inputs, hidden, projection, weights, precision)
        if not backward:
            codes = None if weights.is_float else dtype_named("u8")
            return forward.generate(ForwardConfig(cell, activations=codes, team=team), isa)
        if dtype not in ("f32", "bf16"):
            raise ValueError(f"--backward needs --dtype f32 or bf16; got {dtype}")
        return backward_pass.generate(backward_pass.BackwardConfig(cell, team), isa)


_RESET_FIRST = Option("reset_first", False, "reset the state before its product")
_recurrent("gru", "a GRU", _RESET_FIRST)
_recurrent(
    "lstm",
    "an LSTM",
    Option("projection", 0, "outputs, if projected", lowest=0),
    Option("peephole", False, "let the gates see the cell state"),
)
_recurrent(
    "rnn", "an RNN", Option("nonlinearity", "tanh", "of the units", ("tanh", "relu", "sigmoid"))
)
_recurrent(
    "augru",
    "an AUGRU",
    _RESET_FIRST,
    Option("attention", "onednn", "the convention", ("onednn", "dien")),
)
