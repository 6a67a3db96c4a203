"""The part of oneDNN 3's C API that the benchmarks use, through ctypes."""

import ctypes
import enum
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jitgen.benchmarks.cases import Array, aligned_zeros
from jitgen.benchmarks.libraries import LIBRARIES, find_onednn

Handle = ctypes.c_void_p

FORWARD_TRAINING, FORWARD_INFERENCE, BACKWARD = 64, 96, 128
CONVOLUTION_DIRECT, DECONVOLUTION_DIRECT = 0x1, 0xA
_REDUCTIONS = {"max": 0x2FFF2, "sum": 0x2FFF4, "mean": 0x2FFF6}
LEFT_TO_RIGHT = 1
OVERWRITE_WEIGHT_GRADIENTS = 1
# Added to an argument's number, it gives the number of that argument's gradient.
DIFF = 128

_CPU, _IN_ORDER, _ANY_LAYOUT, _UNIMPLEMENTED, _QUERY_ARGUMENT, _MAX_DIMS = 1, 1, 1, 3, 255, 12
_DATA_TYPES = {
    np.dtype(np.float16): 1,
    np.dtype(ml_dtypes.bfloat16): 2,
    np.dtype(np.float32): 3,
    np.dtype(np.int8): 5,
    np.dtype(np.uint8): 6,
}


class Arg(enum.IntEnum):
    SRC = 1
    SRC_ITER = 2
    SRC_ITER_C = 3
    ATTENTION = 4
    DST = 17
    DST_ITER = 18
    DST_ITER_C = 19
    WEIGHTS = 33
    WEIGHTS_ITER = 34
    PEEPHOLE = 35
    PROJECTION = 36
    BIAS = 41
    WORKSPACE = 64


class UnimplementedError(Exception):
    """oneDNN has no such primitive for this CPU."""


class _Version(ctypes.Structure):
    _fields_ = [(part, ctypes.c_int) for part in ("major", "minor", "patch")]


class _Argument(ctypes.Structure):
    _fields_ = [("number", ctypes.c_int), ("memory", Handle)]


if (_path := find_onednn()) is None:
    raise ImportError(LIBRARIES["onednn"].how_to_install)
_lib = ctypes.CDLL(str(_path))
_lib.dnnl_version.restype = ctypes.POINTER(_Version)
_lib.dnnl_primitive_desc_query_md.restype = Handle
_lib.dnnl_memory_desc_get_size.restype = ctypes.c_size_t


def version() -> str:
    found = _lib.dnnl_version().contents
    return f"{found.major}.{found.minor}.{found.patch}"


def _call(function: str, *arguments: object) -> None:
    status = getattr(_lib, f"dnnl_{function}")(*arguments)
    if status == _UNIMPLEMENTED:
        raise UnimplementedError(function)
    if status:
        raise RuntimeError(f"dnnl_{function} returned status {status}")


def _create(kind: str, function: str, *arguments: object) -> Handle:
    """An object of oneDNN's that is destroyed with its handle."""
    handle = Handle()
    _call(function, ctypes.byref(handle), *arguments)
    weakref.finalize(handle, _call, f"{kind}_destroy", Handle(handle.value))
    return handle


_engine = _create("engine", "engine_create", _CPU, ctypes.c_size_t(0))
_stream = _create("stream", "stream_create", _engine, _IN_ORDER)


def dims(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * _MAX_DIMS)(*values)


def any_layout(shape: Sequence[int], dtype: DTypeLike) -> Handle:
    """A descriptor that leaves the layout to the primitive."""
    arguments = (len(shape), dims(shape), _DATA_TYPES[np.dtype(dtype)], _ANY_LAYOUT)
    return _create("memory_desc", "memory_desc_create_with_tag", *arguments)


def layout_of(array: Array) -> Handle:
    strides = dims([stride // array.itemsize for stride in array.strides])
    arguments = (array.ndim, dims(array.shape), _DATA_TYPES[array.dtype], strides)
    return _create("memory_desc", "memory_desc_create_with_strides", *arguments)


def rnn_quantisation(scale: float, shift: float, weight_scales: Array) -> Handle:
    """Attributes for int8, with a float32 weight scale for each gate and unit."""
    attributes = _create("primitive_attr", "primitive_attr_create")
    _call("primitive_attr_set_rnn_data_qparams", attributes, *map(ctypes.c_float, (scale, shift)))
    count, gate_and_unit_axes = ctypes.c_int64(weight_scales.size), 0b11000
    scales = Handle(weight_scales.ctypes.data)
    _call("primitive_attr_set_rnn_weights_qparams", attributes, count, gate_and_unit_axes, scales)
    return attributes


class Memory:
    """A buffer with its layout."""

    def __init__(self, layout: Handle, buffer: Array | None = None) -> None:
        if buffer is None:
            buffer = aligned_zeros((_lib.dnnl_memory_desc_get_size(layout),), np.uint8)
        self.layout, self.buffer = layout, buffer
        self.handle = _create(
            "memory", "memory_create", layout, _engine, Handle(buffer.ctypes.data)
        )

    @classmethod
    def of(cls, array: Array) -> "Memory":
        return cls(layout_of(array), array)


class Primitive:
    """`dnnl_<name>_primitive_desc_create` with the arguments that follow the engine."""

    def __init__(self, name: str, *arguments: object) -> None:
        # Only a reorder has something before its engine: its source.
        source = int(name == "reorder")
        arguments = (*arguments[:source], _engine, *arguments[source:])
        self.descriptor = _create("primitive_desc", f"{name}_primitive_desc_create", *arguments)
        self._handle = _create("primitive", "primitive_create", self.descriptor)

    def allocate(self, argument: int) -> Memory:
        """Zeros in the layout that the primitive chose for an argument."""
        layout = _lib.dnnl_primitive_desc_query_md(self.descriptor, _QUERY_ARGUMENT, argument)
        return Memory(_create("memory_desc", "memory_desc_clone", Handle(layout)))

    def pack(self, argument: int, array: Array, attributes: Handle | None = None) -> Memory:
        packed = self.allocate(argument)
        reorder(Memory.of(array), packed, attributes)()
        return packed

    def bind(self, memories: Mapping[int, Memory]) -> Callable[[], None]:
        """A function that runs the primitive on these arguments, and keeps them alive."""
        held = dict(memories)
        table = (_Argument * len(held))(*(_Argument(n, m.handle) for n, m in held.items()))
        execute, wait = _lib.dnnl_primitive_execute, _lib.dnnl_stream_wait

        def run() -> None:
            if status := execute(self._handle, _stream, len(held), table) or wait(_stream):
                raise RuntimeError(f"dnnl_primitive_execute returned status {status}")

        return run


def reorder(source: Memory, target: Memory, attributes: Handle | None = None) -> Callable[[], None]:
    primitive = Primitive("reorder", source.layout, target.layout, _engine, attributes)
    return primitive.bind({Arg.SRC: source, Arg.DST: target})


def unpack(memory: Memory, shape: tuple[int, ...]) -> Array:
    array = aligned_zeros(shape)
    reorder(memory, Memory.of(array))()
    return array


def reduction(operation: str, source: Memory, target: Memory) -> Primitive:
    unused = ctypes.c_float(0)  # The order and epsilon of a norm.
    layouts = (source.layout, target.layout)
    return Primitive("reduction", _REDUCTIONS[operation], *layouts, unused, unused, None)
