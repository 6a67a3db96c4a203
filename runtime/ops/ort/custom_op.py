"""The custom operators through which ONNX Runtime calls jitgen in the middle of a run.

Staying inside one session keeps one thread pool, one arena, and every feature of the session.
"""

import platform
import sys
import threading
import weakref
from functools import cache
from typing import Any

from jitgen.runtime.machine import dispatch, threads
from jitgen.runtime.machine.pages import ExecutablePages
from jitgen.runtime.ops.ort import c_api, callbacks, dll, elf
from jitgen.runtime.ops.ort.c_api import DTYPES, FLOAT, FLOAT16, OrtApi, ffi
from jitgen.runtime.ops.ort.callbacks import immortal
from jitgen.runtime.ops.ort.tensors import handlers_by_key
from jitgen.runtime.ops.ort.traces import launcher_function

DOMAIN, DOMAIN_VERSION = "jitgen", 1
KEY = "key"  # the attribute that names a node's `CustomNode`
MOST_INPUTS, MOST_OUTPUTS = 8, 3  # of a single node: an LSTM's
REGION = "JitgenRegion"  # has any inputs and outputs, whose types the model must declare

_OPTIONAL, _VARIADIC = 1, 2
_CPU, _NO_PROVIDER = "CPUExecutionProvider", "NoExecutionProvider"
_RET = b"\xc3"
_FIXED_PORTS = {
    "GetInputTypeCount": MOST_INPUTS,
    "GetOutputTypeCount": MOST_OUTPUTS,
    "GetInputCharacteristic": _OPTIONAL,
    "GetOutputCharacteristic": _OPTIONAL,
}
_VARIADIC_PORTS = {
    getter.format(side): answer
    for side in ("Input", "Output")
    for getter, answer in {
        "Get{}TypeCount": 1,
        "Get{}Characteristic": _VARIADIC,
        "GetVariadic{}MinArity": 1,
        "GetVariadic{}Homogeneity": False,
    }.items()
}

_registered: weakref.WeakSet[Any] = weakref.WeakSet()
# What a node raised that has no status code, such as Ctrl-C. It waits here for `run` to return.
_escaped = threading.local()


def op_type(element: int) -> str:
    """ONNX Runtime fixes an operator's output type, so there is one operator for each."""
    return f"Jitgen{DTYPES[element].name.title()}"


def computed_type(element: int) -> int:
    """The element type of the tensors that jitgen sees, for a node of this type.

    ONNX Runtime runs a float16 node that has no float16 kernel in float32, and does not round
    between two such nodes. Models rely on that range, so jitgen's nodes have no such kernel either.
    """
    return FLOAT if element == FLOAT16 else element


def check_available() -> None:
    """Raises OSError if ONNX Runtime cannot call generated code in this process."""
    if (sys.platform, platform.machine()) not in (("linux", "x86_64"), ("win32", "AMD64")):
        raise OSError(
            f"this needs Linux or Windows on x86-64, not {sys.platform} on {platform.machine()}"
        )
    ExecutablePages(_RET)  # a process may give up this right at any time
    _library_path()
    # These map code when first called, and a run calls them before it can fall back.
    dispatch.target()
    threads.join_kernel()


def register(options: Any) -> None:
    """Add the operators to these `SessionOptions`."""
    if options not in _registered:
        options.register_custom_ops_library(_library_path())
        raise_escaped()
        _registered.add(options)


def raise_escaped() -> None:
    """After a failed run, raise what a node on this thread could not express as a status."""
    if error := vars(_escaped).pop("error", None):
        raise error from None


@cache
def _library_path() -> str:
    def add_domain(options: int, base: int) -> int:
        api, domain = _domain(base)
        return int(api.AddCustomOpDomain(options, domain))

    def keep(error: BaseException) -> int:  # there may be no `OrtApi` yet to make a status with
        _escaped.error = error
        return 0

    entry = callbacks.calling(add_domain, keep, (callbacks.returning(0), 0, 0))
    exporting = dll.exporting if sys.platform == "win32" else elf.exporting
    return exporting("RegisterCustomOps", entry)


@cache
def _domain(base: int) -> tuple[OrtApi, int]:
    api, domain = OrtApi(ffi.cast("OrtApiBase *", base)), ffi.new("size_t *")
    api.check(api.CreateCustomOpDomain(DOMAIN.encode(), domain))
    kernel = _kernel_functions(api)
    for element in DTYPES:
        providers = {element: _NO_PROVIDER, computed_type(element): _CPU}
        # A definition for no provider only adds its type to those that the operator accepts.
        for tensor_type, provider in providers.items():
            definition = _definition(op_type(element), tensor_type, provider, kernel, _FIXED_PORTS)
            api.check(api.CustomOpDomain_Add(domain[0], definition))
    region = _definition(REGION, c_api.UNDEFINED, _CPU, kernel, _VARIADIC_PORTS)
    api.check(api.CustomOpDomain_Add(domain[0], region))
    return api, domain[0]


def _kernel_functions(api: OrtApi) -> dict[str, int]:
    """The fields of `OrtCustomOp` that make, run and destroy a node's kernel."""

    def create(_op: int, _api: int, info: int, result: int) -> int:
        kernel = ffi.cast("int64_t *", result)
        api.check(api.KernelInfoGetAttribute_int64(info, KEY.encode(), kernel))
        kernel[0] = handlers_by_key[kernel[0]].attach(api)
        return 0

    def handle(key: int, context: int, missed: int) -> int:
        return int(handlers_by_key[key].compute(api, context, bool(missed)))

    def status(error: BaseException) -> int:
        if not isinstance(error, Exception) or isinstance(error, MemoryError):
            # The traceback's frames hold arrays over memory that is about to be freed.
            _escaped.error = error.with_traceback(None)
        invalid = isinstance(error, ValueError | TypeError)
        code = c_api.INVALID_ARGUMENT if invalid else c_api.RUNTIME_EXCEPTION
        return int(api.CreateStatus(code, f"jitgen: {type(error).__name__}: {error}".encode()))

    message = callbacks.string("jitgen: an exception was raised while another was being reported")
    failure = api.address("CreateStatus"), c_api.RUNTIME_EXCEPTION, message
    api.handler = callbacks.calling(handle, status, failure)
    return {
        "CreateKernelV2": callbacks.calling(create, status, failure),
        "KernelComputeV2": immortal(launcher_function()).address,
        "KernelDestroy": callbacks.returning(0),  # the `CustomNode` owns everything
    }


def _definition(
    name: str, element: int, provider: str, kernel: dict[str, int], ports: dict[str, int]
) -> Any:
    answers = {
        "GetName": callbacks.string(name),
        "GetExecutionProviderType": callbacks.string(provider),
        "GetOutputType": element,
        "GetInputMemoryType": c_api.DEFAULT_MEMORY,
        "GetStartVersion": DOMAIN_VERSION,
        "GetEndVersion": 2**31 - 1,
        **ports,
    }
    getters = {field: callbacks.returning(answer) for field, answer in answers.items()}
    getters["GetInputType"] = callbacks.returning(c_api.UNDEFINED, at_index_0=element)
    return immortal(ffi.new("OrtCustomOp *", {"version": c_api.VERSION, **kernel, **getters}))
