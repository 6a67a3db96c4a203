"""Tensors as arrays and back without copies, and which tensors the kernels can take."""

from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

from jitgen.interop.torch.errors import InconsistentTensorsError
from jitgen.runtime.ops.hosting import Array, memory_from

NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    torch.float32: np.dtype(np.float32),
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
    torch.float16: np.dtype(np.float16),
}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_VIEWABLE_TYPES = {**NUMPY_TYPES, torch.uint8: np.dtype(np.uint8)}
_FLOAT32, _BFLOAT16 = NUMPY_TYPES[torch.float32], NUMPY_TYPES[torch.bfloat16]
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_PLAIN_TYPES_AND_NONE = _PLAIN_TYPES | {type(None)}
_unpack_dual: Any = forward_ad.unpack_dual
# Every address but the null one, at an offset one lower.
_MEMORY = memory_from(1)


def as_array(tensor: Tensor) -> Array:
    """A view of a CPU tensor, which the caller keeps alive.

    `Tensor.numpy` would forbid resizing the tensor's storage ever after, and has no bfloat16.
    """
    dtype, start = _VIEWABLE_TYPES[tensor.dtype], tensor.data_ptr()
    if not start:
        if tensor.numel() and not tensor._is_zerotensor():
            raise InconsistentTensorsError(
                f"a tensor of shape {tuple(tensor.shape)} has had its storage freed"
            )
        return np.zeros(tensor.shape, dtype)
    strides = None if tensor.is_contiguous() else [s * dtype.itemsize for s in tensor.stride()]
    array: Array = np.ndarray(tensor.shape, dtype, _MEMORY, start - 1, strides)
    return -array if tensor.is_neg() else array


def float32_array(tensor: Tensor) -> Array | None:
    """`as_array` of a dense float32 tensor on the CPU, and None for any other plain one."""
    if tensor.dtype is not torch.float32 or not tensor.is_cpu:
        return None
    try:
        start, shape = tensor.data_ptr(), tensor.shape
    except RuntimeError:  # it is sparse or nested
        return None
    if start and tensor.is_contiguous() and not tensor.is_neg():
        return np.ndarray(shape, _FLOAT32, _MEMORY, start - 1)
    return as_array(tensor)


def as_bytes(tensor: Tensor) -> memoryview | None:
    """A CPU tensor's memory, or None unless that holds its values and nothing else."""
    start = tensor.data_ptr()
    if not start or tensor.is_neg() or not (tensor.is_contiguous() or is_channels_last(tensor)):
        return None
    return _MEMORY[start - 1 : start - 1 + tensor.nbytes]


def is_channels_last(tensor: Tensor) -> bool:
    return (
        tensor.ndim in CHANNELS_LAST
        and tensor.is_contiguous(memory_format=CHANNELS_LAST[tensor.ndim])
        and not tensor.is_contiguous()
    )


def as_tensor(array: Array) -> Tensor:
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether the tensors are ordinary, so that an eager call may go around the dispatcher.

    Its Python side costs more than a short kernel.
    """
    return is_eager() and _PLAIN_TYPES_AND_NONE.issuperset(map(type, tensors))


def is_plain_inference(tensors: Sequence[Tensor]) -> bool:
    """Whether a call on these is eager, outside autocast, and needs no gradients."""
    return is_plain_call(tensors) and not need_gradients(tensors)


def is_plain_call(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, and a call on them is eager and outside autocast."""
    return (
        is_eager()
        and _PLAIN_TYPES.issuperset(map(type, tensors))
        and not torch.is_autocast_enabled("cpu")
    )


def is_eager() -> bool:
    """Whether nothing records or transforms the operators that run now."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    )


def need_gradients(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def objection(tensor: Tensor) -> str | None:
    """Why the kernels cannot take this tensor, to follow its name."""
    if not tensor.is_cpu:
        return f"is on device {tensor.device}, and jitgen runs on the CPU"
    if tensor.dtype not in NUMPY_TYPES:
        return f"has dtype {tensor.dtype}, and jitgen takes float32, bfloat16 or float16"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested, and jitgen takes dense tensors"
    if type(tensor) not in _PLAIN_TYPES and not torch.compiler.is_compiling() and _wraps(tensor):
        return f"is a {type(tensor).__name__}, which handles its own operators"
    return None


def _wraps(tensor: Tensor) -> bool:
    """As a distributed or a quantised tensor does. A fake one can take any custom operator."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_fake(tensor)


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")


def check(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip(names, tensors):
        check_is_tensor(name, tensor)
        if reason := objection(tensor):
            raise TypeError(f"{name} {reason}")
        if forward_ad._current_level >= 0 and _unpack_dual(tensor).tangent is not None:
            raise TypeError(f"{name} is a dual tensor, and jitgen has no forward-mode gradients")


def check_same_dtype(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip(names, tensors):
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, but {names[0]} has {tensors[0].dtype}; "
                "convert one of them with .to(), or use torch.autocast"
            )
