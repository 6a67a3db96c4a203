"""`Conv` and `ConvTranspose`: convolutions whose weights are packed once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitgen.runtime.machine import arrays
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.machine.launch import Launch
from jitgen.runtime.machine.steps import Steps
from jitgen.runtime.ops.conv import core, geometry, specs
from jitgen.runtime.ops.conv.geometry import Padding, PerAxis
from jitgen.runtime.ops.conv.planning import ConvPlanner
from jitgen.runtime.ops.conv.stream import ConvStream
from jitgen.runtime.ops.conv.weights import Parameters
from jitgen.runtime.ops.post_ops import PostOp, Traced, traced

_STATE_VERSION = 1


class PackedParameters:
    """A `core.Packer` that packs once for each layout that it is asked for."""

    def __init__(self, read: Callable[[], Parameters]) -> None:
        self._read = read
        self._packed: dict[Hashable, Array] = {}

    def __call__(self, steps: Steps, planner: ConvPlanner, transformed: bool) -> int:
        key = planner.config.layer, planner.pipeline.packing
        if (packed := self._packed.get(key)) is None:  # threads that race each pack the same bytes
            packed = self._packed.setdefault(key, self._pack(planner, transformed))
        return arrays.address(steps.keep(packed))

    def _pack(self, planner: ConvPlanner, _transformed: bool) -> Array:
        return planner.weights.packed(self._read())


class _Layer:
    def __init__(
        self,
        weight: Array,
        bias: ArrayLike | None,
        groups: int,
        options: geometry.Options,
        pre_ops: Sequence[PostOp],
        post_ops: Sequence[PostOp],
        **others: Any,
    ) -> None:
        self._pre_ops, self._post_ops = traced(pre_ops, "pre_ops"), traced(post_ops)
        self._spec, parameters = specs.describe(
            weight, bias, groups, options, pre_ops=self._pre_ops, post_ops=self._post_ops, **others
        )
        self._parameters = own = parameters._replace(weight=np.array(weight, order="C"))
        self._packer = PackedParameters(lambda: own)
        self._launch = Launch(partial(core.plan, self._spec, self._packer))

    def __call__(
        self, x: ArrayLike, out: Array | None = None, *, residual: ArrayLike | None = None
    ) -> Array:
        """`residual` has the result's shape, and is added before the post-ops."""
        arguments = core.arguments_of(x, out, residual, self._pre_ops, self._post_ops)
        return self._launch.run(*arguments)  # type: ignore[no-any-return]

    def stream(self) -> ConvStream:
        """A function of one chunk of a signal, whose time is the first spatial axis."""
        return ConvStream(self)

    def _padded_in_time(self, before: int, after: int) -> _Layer:
        """A layer with the same packed weights, and this padding on its first axis."""
        options, layer = self._spec.options, object.__new__(_Layer)
        options = options._replace(padding=((before, after), *options.padding[1:]))
        vars(layer).update(vars(self), _spec=self._spec._replace(options=options))
        layer._launch = Launch(partial(core.plan, layer._spec, self._packer))
        return layer

    def _geometry(self) -> dict[str, Any]:
        spec = self._spec
        shown = {**spec.options._asdict(), "groups": spec.groups}
        if not spec.transposed:
            del shown["output_padding"]
            shown["padding_mode"] = spec.padding_mode
        return shown | {"channels_last": spec.channels_last}

    def __repr__(self) -> str:
        spec = self._spec
        options = ", ".join(f"{name}={value!r}" for name, value in self._geometry().items())
        weight = f"{spec.weight_dtype} weight of shape {spec.weight_shape}"
        return f"{type(self).__name__}({weight}, {options})"

    def __getstate__(self) -> dict[str, Any]:
        """A version, and the constructor's arguments."""
        spec, (weight, bias, scale) = self._spec, self._parameters
        return {
            "version": _STATE_VERSION,
            "weight": weight,
            "bias": bias,
            **self._geometry(),
            "pre_ops": _as_given(self._pre_ops),
            "post_ops": _as_given(self._post_ops),
            "algorithm": spec.algorithm,
            "precision": spec.precision,
            "scale": scale,
            "out_dtype": spec.out_dtype and spec.out_dtype.numpy_name,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments, kind = dict(state), Conv if isinstance(self, Conv) else ConvTranspose
        if (version := arguments.pop("version", None)) != _STATE_VERSION:
            raise ValueError(
                f"this {kind.__name__} was saved in format {version}, and this version of jitgen "
                f"reads format {_STATE_VERSION}"
            )
        kind.__init__(self, **arguments)  # type: ignore[arg-type]


def _as_given(ops: Sequence[PostOp]) -> tuple[PostOp, ...]:
    return tuple([op.function if isinstance(op, Traced) else op for op in ops])


class Conv(_Layer):
    """`conv` with its weights copied, and packed once for each ISA that it meets."""

    __module__ = "jitgen"  # so that a pickle names nothing private

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: PerAxis = 1,
        padding: Padding | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        channels_last: bool = False,
        pre_ops: Sequence[PostOp] = (),
        post_ops: Sequence[PostOp] = (),
        algorithm: str = "auto",
        precision: str = "highest",
        scale: ArrayLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> None:
        weight = specs.checked_weight(weight)
        options = geometry.forward_options(weight.shape[2:], stride, padding, dilation)
        super().__init__(
            *(weight, bias, groups, options, pre_ops, post_ops),
            transposed=False,
            padding_mode=padding_mode,
            channels_last=channels_last,
            algorithm=algorithm,
            precision=precision,
            scale=scale,
            out_dtype=out_dtype,
        )


class ConvTranspose(_Layer):
    """`conv_transpose` with its weights copied, and packed once for each ISA that it meets."""

    __module__ = "jitgen"

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
        *,
        channels_last: bool = False,
        pre_ops: Sequence[PostOp] = (),
        post_ops: Sequence[PostOp] = (),
        algorithm: str = "auto",
        precision: str = "highest",
        scale: ArrayLike | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> None:
        weight = specs.checked_weight(weight)
        options = geometry.options(weight.ndim - 2, stride, padding, output_padding, dilation)
        super().__init__(
            *(weight, bias, groups, options, pre_ops, post_ops),
            transposed=True,
            channels_last=channels_last,
            algorithm=algorithm,
            precision=precision,
            scale=scale,
            out_dtype=out_dtype,
        )


def transposed_over(
    read_weight: Callable[[], Array], bias: Array | None, groups: int, **options: Any
) -> Callable[..., Array]:
    """Like a `ConvTranspose` that keeps only packed weights, and reads the others to pack them."""
    weight = specs.checked_weight(read_weight())
    spec, (_, biases, _) = specs.describe(
        *(weight, bias, groups, geometry.options(weight.ndim - 2, **options)),
        transposed=True,
        channels_last=False,
        algorithm="auto",
        precision="highest",
        scale=None,
        out_dtype=None,
    )
    packer = PackedParameters(lambda: Parameters(read_weight(), biases, None))
    launch = Launch(partial(core.plan, spec, packer))
    return lambda x, out=None: launch.run(*core.arguments_of(x, out, None))
