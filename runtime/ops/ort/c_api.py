"""The little of ONNX Runtime's C interface that a custom operator needs."""

from typing import Any

import ml_dtypes
import numpy as np
from cffi import FFI

VERSION = 17  # ONNX Runtime 1.17. Later versions only append to the table.
INVALID_ARGUMENT, RUNTIME_EXCEPTION = 2, 6
DEFAULT_MEMORY, _ARENA_ALLOCATOR = 0, 1

# By ONNX's numbers for element types.
UNDEFINED, FLOAT, INT64, FLOAT16 = 0, 1, 7, 10
DTYPES: dict[int, np.dtype[Any]] = {
    number: np.dtype(kind)
    for number, kind in enumerate(
        ("f4", "u1", "i1", "u2", "i2", "i4", "i8", None, "?", "f2", "f8", "u4", "u8"), FLOAT
    )
    if kind
} | {16: np.dtype(ml_dtypes.bfloat16)}

# Each function's place in `OrtApi`. Handles and statuses are integers; a status of 0 is success.
_FUNCTIONS = {
    "CreateStatus": (0, "size_t (*)(int, char *)"),
    "GetErrorMessage": (2, "char *(*)(size_t)"),
    "CreateCustomOpDomain": (26, "size_t (*)(char *, size_t *)"),
    "CustomOpDomain_Add": (27, "size_t (*)(size_t, OrtCustomOp *)"),
    "AddCustomOpDomain": (28, "size_t (*)(size_t, size_t)"),
    "GetTensorMutableData": (51, "size_t (*)(size_t, size_t *)"),
    "GetTensorElementType": (60, "size_t (*)(size_t, void *)"),
    "GetDimensionsCount": (61, "size_t (*)(size_t, size_t *)"),
    "GetDimensions": (62, "size_t (*)(size_t, void *, size_t)"),
    "GetTensorTypeAndShape": (65, "size_t (*)(size_t, size_t *)"),
    "CreateCpuMemoryInfo": (69, "size_t (*)(int, int, size_t *)"),
    "AllocatorAlloc": (75, "size_t (*)(size_t, size_t, size_t *)"),
    "AllocatorFree": (76, "size_t (*)(size_t, size_t)"),
    "KernelInfoGetAttribute_int64": (86, "size_t (*)(size_t, char *, int64_t *)"),
    "KernelContext_GetInput": (90, "size_t (*)(size_t, size_t, size_t *)"),
    "KernelContext_GetOutput": (91, "size_t (*)(size_t, size_t, int64_t *, size_t, size_t *)"),
    "ReleaseStatus": (93, "void (*)(size_t)"),
    "ReleaseTensorTypeAndShapeInfo": (99, "void (*)(size_t)"),
    "ReleaseAllocator": (132, "void (*)(size_t)"),
    "KernelContext_GetAllocator": (253, "size_t (*)(size_t, size_t, size_t *)"),
    "KernelContext_ParallelFor": (274, "size_t (*)(size_t, size_t, size_t, size_t, void *)"),
}

ffi: Any = FFI()
ffi.cdef("""
    typedef struct { void **(*GetApi)(uint32_t); } OrtApiBase;
    typedef struct {
        uint32_t version;
        size_t CreateKernel, GetName, GetExecutionProviderType;  /* addresses of functions */
        size_t GetInputType, GetInputTypeCount, GetOutputType, GetOutputTypeCount;
        size_t KernelCompute, KernelDestroy;
        size_t GetInputCharacteristic, GetOutputCharacteristic, GetInputMemoryType;
        size_t GetVariadicInputMinArity, GetVariadicInputHomogeneity;
        size_t GetVariadicOutputMinArity, GetVariadicOutputHomogeneity;
        size_t CreateKernelV2, KernelComputeV2, InferOutputShapeFn, GetStartVersion, GetEndVersion;
    } OrtCustomOp;
""")


class OrtApi:
    """The functions above, as attributes."""

    handler: int  # `status handler(key, input, missed)`, by which generated code enters Python

    def __init__(self, base: Any) -> None:
        table = base.GetApi(VERSION)
        for name, (index, signature) in _FUNCTIONS.items():
            setattr(self, name, ffi.cast(signature, table[index]))
        self.cpu_memory = self.ask("CreateCpuMemoryInfo", _ARENA_ALLOCATOR, DEFAULT_MEMORY)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name} is not among the declared functions of OrtApi")

    def address(self, name: str) -> int:
        return int(ffi.cast("size_t", getattr(self, name)))

    def ask(self, name: str, *arguments: int) -> int:
        """Call a function that answers through its last argument."""
        answer = ffi.new("size_t *")
        self.check(getattr(self, name)(*arguments, answer))
        return int(answer[0])

    def check(self, status: int) -> None:
        if status:
            message = ffi.string(self.GetErrorMessage(status))
            self.ReleaseStatus(status)
            raise RuntimeError(message)
