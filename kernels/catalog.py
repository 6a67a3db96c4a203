"""The kernels that `jitgen dump` knows. Each imports its generator only when it is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from jitgen.dtypes import dtype_named
from jitgen.isa import Isa

if TYPE_CHECKING:
    from jitgen.assembler import Kernel

Builder = Callable[..., "Kernel"]


class Option(NamedTuple):
    """A flag if its default is a bool, a count if that is an int, and otherwise text."""

    name: str
    default: bool | int | str
    help: str
    choices: tuple[str, ...] = ()
    lowest: int = 1
    highest: int = 2**16


class Entry(NamedTuple):
    summary: str
    options: tuple[Option, ...]
    builder: Builder

    def generate(self, isa: Isa, **chosen: bool | int | str) -> Kernel:
        return self.builder(
            isa, **{option.name: option.default for option in self.options} | chosen
        )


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
)
def _reduce(isa: Isa, operation: str, dtype: str, layout: str) -> Kernel:
    from jitgen.kernels.reduce.kernel import generate, typical_config

    return generate(typical_config(operation, dtype_named(dtype), columns=layout == "columns"), isa)


@_entry(
    "conv-transpose",
    "a transposed convolution, for any image size, kernel size and stride",
    Option("inputs", 64, "input channels of a group"),
    Option("outputs", 32, "output channels of a group"),
    Option("groups", 1, "of channels", highest=256),
    Option("rank", 2, "spatial axes", highest=3),
    Option("dtype", "f32", "of the input", ("f32", "bf16", "f16", "s8", "u8")),
    Option("layout", "last", "where the channels are", ("first", "last")),
)
def _conv_transpose(
    isa: Isa, inputs: int, outputs: int, groups: int, rank: int, dtype: str, layout: str
) -> Kernel:
    from jitgen.kernels.conv.config import ConvConfig, Layer
    from jitgen.kernels.conv.convolution import generate

    source, last = dtype_named(dtype), layout == "last"
    weights, result = (source, source) if source.is_float else map(dtype_named, ("s8", "s32"))
    layer = Layer(groups, inputs, outputs, weights, signed=dtype == "s8")
    return generate(ConvConfig(layer, rank, source, result, last, last), isa)
