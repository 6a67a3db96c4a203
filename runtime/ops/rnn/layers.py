"""Recurrent layers, with torch.nn's argument names, parameter names and initialisation."""

from __future__ import annotations

import copy
import functools
import inspect
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitgen.dtypes import S8, U8
from jitgen.runtime.machine.arrays import Array
from jitgen.runtime.ops.checks import as_float, flag
from jitgen.runtime.ops.rnn import core, pullback, quantize, state_dict
from jitgen.runtime.ops.rnn.initial import initial_weights
from jitgen.runtime.ops.rnn.inputs import States
from jitgen.runtime.ops.rnn.launches import Launches, are_arrays
from jitgen.runtime.ops.rnn.spec import Spec, make_spec, type_named
from jitgen.runtime.ops.rnn.state_dict import StateDict
from jitgen.runtime.ops.rnn.stream import Stream

_PICKLE_VERSION = 1


class _Layer:
    _KIND: ClassVar[str]
    _OWN_OPTIONS: ClassVar[dict[str, object]] = {}

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        bias: bool = True,
        batch_first: bool = False,
        bidirectional: bool = False,
        reverse: bool = False,
        merge: str = "concat",
        mix_directions: bool = True,
        clip: float | None = None,
        rng: np.random.Generator | int | None = None,
        dtype: DTypeLike = "float32",
        precision: str = "highest",
        **cell_options: Any,
    ) -> None:
        if unknown := cell_options.keys() - self._OWN_OPTIONS.keys():
            raise TypeError(
                f"{type(self).__name__} has no argument {min(unknown)!r}; "
                f"its own are {', '.join(self._OWN_OPTIONS)}"
            )
        spec = self._make_spec(
            input_size=input_size,
            hidden_size=hidden_size,
            num_layers=num_layers,
            bias=bias,
            batch_first=batch_first,
            bidirectional=bidirectional,
            reverse=reverse,
            merge=merge,
            mix_directions=mix_directions,
            clip=clip,
            dtype=dtype,
            precision=precision,
            **cell_options,
        )
        self._start(spec, rng)

    def _make_spec(self, **arguments: Any) -> Spec:
        return make_spec(self._KIND, **arguments)

    def _start(self, spec: Spec, rng: np.random.Generator | int | None) -> None:
        # One attribute holds the parameters and all that is derived from them, so none goes stale.
        self._launches = Launches(initial_weights(spec, rng))

    def __init_subclass__(cls) -> None:
        """Have `help` and `inspect.signature` show a cell's options, not `**cell_options`."""
        super().__init_subclass__()
        if "_OWN_OPTIONS" not in vars(cls):
            return
        shared = inspect.signature(_Layer.__init__)
        own = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, default in cls._OWN_OPTIONS.items()
        ]

        @functools.wraps(_Layer.__init__)
        def initialise(self: _Layer, *args: Any, **kwargs: Any) -> None:
            _Layer.__init__(self, *args, **kwargs)

        parameters = [*shared.parameters.values()][:-1] + own
        vars(initialise)["__signature__"] = shared.replace(parameters=parameters)
        cls.__init__ = initialise  # type: ignore[method-assign]

    def __call__(
        self,
        x: ArrayLike,
        hx: States = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        out: Array | None = None,
    ) -> tuple[Array, Any]:
        """Run whole sequences, and return the outputs and the final states."""
        launches = self._launches
        if lengths is None and out is None and type(x) is np.ndarray and are_arrays(hx, attention):
            return launches.call.run(x, hx, attention)  # type: ignore[no-any-return]
        return core.forward(launches.weights, x, hx, lengths, attention, out)

    def vjp(
        self,
        x: ArrayLike,
        hx: States = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        recompute: bool = False,
    ) -> tuple[tuple[Array, Any], pullback.Pullback]:
        """The layer's results, and a function from their gradients to those of the arguments.

        With `recompute`, only the inputs are kept, and the pullback runs the forward pass again.
        """
        return pullback.vjp(
            self._launches.weights, x, hx, lengths, attention, flag("recompute", recompute)
        )

    def stream(self, batch: int = 1) -> Stream:
        """A function of one frame that carries the state."""
        return Stream(self, batch)

    def state_dict(self) -> dict[str, Array]:
        """Copies of the parameters, by PyTorch's names."""
        return {name: array.copy() for name, array in self._launches.weights.parameters.items()}

    def load_state_dict(self, arrays: StateDict) -> None:
        """Copy in a PyTorch state dict, a mapping of arrays or an `.npz`. All of it, or nothing."""
        self._launches = Launches(state_dict.load(self._spec, arrays))

    def quantize(
        self,
        calibration_input: ArrayLike | None = None,
        hx: States = None,
        *,
        lengths: ArrayLike | None = None,
        attention: ArrayLike | None = None,
        scale: float | None = None,
        shift: float | None = None,
        activations: DTypeLike = "uint8",
        per_channel: bool = True,
        weight_scales: quantize.WeightScales = None,
        quantized_output: bool = False,
        quantized_state: bool = False,
    ) -> Self:
        """An int8 copy, calibrated on a typical call, or with one `scale` and `shift` for all."""
        weights, codes = self._launches.weights, type_named("activations", activations, (U8, S8))
        if weights.spec.activations:
            raise TypeError("this layer is int8 already; quantize the float layer")
        if (calibration_input is None) == (scale is None) or (scale is None and shift is not None):
            raise TypeError("quantize takes either calibration_input, or scale and shift")
        spec = quantize.quantized_spec(
            weights.spec,
            codes,
            flag("quantized_output", quantized_output),
            flag("quantized_state", quantized_state),
        )
        chosen = quantize.chosen_scales(spec, weight_scales)
        if calibration_input is not None:
            ranges = quantize.observed_ranges(weights, calibration_input, hx, lengths, attention)
            operands = {name: quantize.covering(seen, codes) for name, seen in ranges.items()}
        elif isinstance(scale, Real) and isinstance(shift, Real | None):
            operands = dict.fromkeys(
                quantize.operand_names(spec), (as_float(scale), as_float(shift or 0))
            )
        else:
            raise TypeError(f"scale and shift must be numbers; got {scale!r} and {shift!r}")
        stored = quantize.quantized_parameters(
            spec,
            weights.parameters,
            operands,
            per_channel=flag("per_channel", per_channel),
            weight_scales=chosen,
        )
        small = copy.copy(self)
        small._launches = Launches(state_dict.load(spec, stored))
        return small

    def _current(self) -> None:
        """A stream pickled by jitgen 0.1.0 refers to its layer through this method."""

    @property
    def _spec(self) -> Spec:
        return self._launches.weights.spec

    def _arguments(self) -> dict[str, Any]:
        spec, cell, own = self._spec, self._spec.cell, dict(self._spec.cell_options)
        return {
            "input_size": cell.inputs,
            "hidden_size": cell.units,
            "num_layers": spec.layers,
            "bias": spec.bias,
            "batch_first": spec.batch_first,
            "bidirectional": spec.bidirectional,
            "reverse": spec.reverse,
            "merge": spec.merge,
            "mix_directions": spec.mix_directions,
            "clip": own["clip"],
            "dtype": cell.weights.numpy_name,
            "precision": cell.precision,
        } | {name: own[name] for name in self._OWN_OPTIONS}

    def __getattr__(self, name: str) -> Any:
        """Each constructor argument but `rng` can be read as an attribute."""
        if not name.startswith("_") and name in (arguments := self._arguments()):
            return arguments[name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if "_launches" in vars(self) and name in self._arguments():
            raise AttributeError(f"{name} is fixed when a layer is made; make a new layer")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        arguments = self._arguments()
        defaults = {"num_layers": 1} | (_Layer.__init__.__kwdefaults__ or {}) | self._OWN_OPTIONS
        required = [repr(arguments.pop(name)) for name in [*arguments] if name not in defaults]
        changed = [f"{k}={value!r}" for k, value in arguments.items() if value != defaults[k]]
        return f"{type(self).__name__}({', '.join(required + changed)})"

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, so that a pickle outlives changes to the internals."""
        return {
            "version": _PICKLE_VERSION,
            "arguments": self._arguments(),
            "parameters": dict(self._launches.weights.parameters),
            "attributes": {name: v for name, v in vars(self).items() if name != "_launches"},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            raise ValueError(f"this layer has pickle version {state['version']}; upgrade jitgen")
        spec = self._make_spec(**state["arguments"])
        self._launches = Launches(state_dict.load(spec, state["parameters"]))
        vars(self).update(state["attributes"])


class RNN(_Layer):
    """`h = f(W x + U h + b)`. Also takes `nonlinearity` and `negative_slope`."""

    __module__ = "jitgen"
    _KIND = "rnn"
    _OWN_OPTIONS: ClassVar = {"nonlinearity": "tanh", "negative_slope": 0.0}


class LSTM(_Layer):
    """Long short-term memory, with states `(h, c)`. Also takes `proj_size` and `peephole`."""

    __module__ = "jitgen"
    _KIND = "lstm"
    _OWN_OPTIONS: ClassVar = {"proj_size": 0, "peephole": False}


class GRU(_Layer):
    """A gated recurrent unit. `linear_before_reset=True`, the default, is PyTorch's form."""

    __module__ = "jitgen"
    _KIND = "gru"
    _OWN_OPTIONS: ClassVar = {"linear_before_reset": True}


class AUGRU(_Layer):
    """A GRU whose update gate is scaled by attention, in the "onednn" or "dien" `convention`."""

    __module__ = "jitgen"
    _KIND = "augru"
    _OWN_OPTIONS: ClassVar = {"linear_before_reset": True, "convention": "onednn"}
