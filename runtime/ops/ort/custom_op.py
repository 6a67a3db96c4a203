"""The custom operator through which ONNX Runtime calls jitgen in the middle of a run.

Staying inside one session keeps one thread pool, one arena, and every feature of the session.
"""

import ctypes
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from jitgen.kernels.system.replay import Node, generate
from jitgen.runtime.machine import threads
from jitgen.runtime.machine.arrays import Array, address
from jitgen.runtime.machine.disk_cache import system_function
from jitgen.runtime.machine.pool import MAX_THREADS
from jitgen.runtime.ops.ort import c_api, library, replay
from jitgen.runtime.ops.ort.c_api import DTYPES, Api, ffi
from jitgen.runtime.ops.ort.call import Call

Kept = TypeVar("Kept")

DOMAIN, DOMAIN_VERSION = "jitgen", 1
KEY = "key"  # the attribute that names a node's `Handover`
MOST_INPUTS, MOST_OUTPUTS = 8, 3  # an LSTM's

_OPTIONAL, _DEFAULT_MEMORY = 1, 0
_MOST_RECORDINGS, _MOST_SEEN = 32, 1024

_handovers: weakref.WeakValueDictionary[int, "Handover"] = weakref.WeakValueDictionary()
_registered: weakref.WeakSet[Any] = weakref.WeakSet()
# What a node raised that has no status code, such as Ctrl-C. It waits here for `run` to return.
_escaped = threading.local()


class Handover:
    """Runs the node that has its `op_type` and `key`. It must outlive the session's last run."""

    def __init__(
        self,
        operator: Callable[[Call], None],
        element: int,
        inputs: Sequence[str],
        outputs: Sequence[str],
        thread_count: int,
    ) -> None:
        self.op_type, self.key = _op_type(element), secrets.randbits(63)
        present = ([i for i, name in enumerate(names) if name] for names in (inputs, outputs))
        self._operator = operator
        self._signature = element, next(present), next(present), min(thread_count, MAX_THREADS)
        self._idle: list[Call] = []
        self._node: Array = np.zeros(len(Node._fields), np.int64)
        self._recordings: list[replay.Recording] = []
        self._recording_lock = threading.Lock()
        self._seen: set[tuple[replay.Shape, ...]] = set()
        _handovers[self.key] = self

    def attach(self, functions: dict[str, int]) -> int:
        """The address of the `Node` that the generated entry works from."""
        self._node[:] = Node(self._node[0], self.key, address(replay.pauses), **functions)
        return address(self._node)

    def compute(self, api: Api, context: int) -> None:
        try:
            call = self._idle.pop()
        except IndexError:  # the first call, or another thread is in one
            call = Call(api, *self._signature)
        call.context, call.repeatable = context, None
        token = threads.hosts.set(call.hosts)
        try:
            self._operator(call)
        finally:
            threads.hosts.reset(token)
        self._record(call)
        self._idle.append(call)

    def _record(self, call: Call) -> None:
        """Shapes that come twice will probably come again."""
        if not call.repeatable or len(self._recordings) >= _MOST_RECORDINGS:
            return
        shortcut, sources = call.repeatable
        shapes = {i: call.input_shapes[i] for i in sources if i in call.input_shapes}
        if (key := tuple(shapes.values())) not in self._seen:
            if len(self._seen) >= _MOST_SEEN:
                self._seen.clear()
            self._seen.add(key)
        elif replay.allowed():
            with self._recording_lock:
                first = int(self._node[0])
                recording = replay.Recording(shortcut, sources, shapes, call.output_shapes, first)
                self._recordings.append(recording)
                self._node[0] = recording.address


def register(options: Any) -> None:
    """Teach these `SessionOptions` the operator."""
    if options not in _registered:
        options.register_custom_ops_library(library_path())
        _registered.add(options)


def raise_escaped() -> None:
    """After a failed run, raise what a node on this thread could not express as a status."""
    if error := vars(_escaped).pop("error", None):
        raise error from None


@cache
def library_path() -> str:
    """Raises OSError on a system that cannot load it."""

    def add_domain(options: int, base: Any) -> int:
        api, domain = _domain(_pointer(base))
        return int(api.AddCustomOpDomain(options, domain))

    entry = _immortal(ffi.callback("size_t (*)(size_t, OrtApiBase *)", add_domain))
    return library.exporting("RegisterCustomOps", _pointer(entry))


@cache
def _domain(base: int) -> tuple[Api, int]:
    api, domain = Api(ffi.cast("OrtApiBase *", base)), ffi.new("size_t *")
    api.check(api.CreateCustomOpDomain(DOMAIN.encode(), domain))
    behaviour = _behaviour(api)
    for element in DTYPES:
        api.check(api.CustomOpDomain_Add(domain[0], _definition(element, behaviour)))
    return api, domain[0]


def _op_type(element: int) -> str:
    """ONNX Runtime fixes an operator's output type, so there is one operator for each."""
    return f"Jitgen{DTYPES[element].name.title()}"


def _behaviour(api: Api) -> dict[str, Any]:
    """The fields of `OrtCustomOp` that make, run and destroy a node's kernel."""

    def create(_op: Any, _api: Any, info: int, kernel: Any) -> int:
        api.check(api.KernelInfoGetAttribute_int64(info, KEY.encode(), kernel))
        kernel[0] = _handovers[kernel[0]].attach(functions)
        return 0

    def handle(key: int, context: int) -> int:
        _handovers[key].compute(api, context)
        return 0

    def status(kind: type[BaseException], error: BaseException, _traceback: Any) -> int:
        if not issubclass(kind, Exception) or issubclass(kind, MemoryError):
            # The traceback's frames hold arrays over memory that is about to be freed.
            _escaped.error = error.with_traceback(None)
        invalid = issubclass(kind, ValueError | TypeError)
        code = c_api.INVALID_ARGUMENT if invalid else c_api.RUNTIME_EXCEPTION
        return int(api.CreateStatus(code, f"jitgen: {kind.__name__}: {error}".encode()))

    def callback(signature: str, function: Callable[..., int]) -> Any:
        return _immortal(ffi.callback(signature, function, onerror=status))

    libc = ctypes.CDLL(None)
    functions = {name: _pointer(found) for name, found in vars(api).items() if name in Node._fields}
    functions["handle"] = _pointer(callback("size_t (*)(int64_t, size_t)", handle))
    functions["memmove"] = ctypes.cast(libc.memmove, ctypes.c_void_p).value or 0
    return {
        "CreateKernelV2": callback("size_t (*)(void *, void *, size_t, int64_t *)", create),
        "KernelComputeV2": ffi.cast("void *", _immortal(system_function(generate)).address),
        # There is nothing to free, and a session may outlive Python: any pure function will do.
        "KernelDestroy": ffi.cast("void *", ctypes.cast(libc.labs, ctypes.c_void_p).value or 0),
    }


def _definition(element: int, behaviour: dict[str, Any]) -> Any:
    answers = {
        "GetName": _immortal(ffi.new("char[]", _op_type(element).encode())),
        "GetExecutionProviderType": ffi.NULL,  # the CPU
        "GetInputType": c_api.UNDEFINED,  # any
        "GetInputTypeCount": MOST_INPUTS,
        "GetOutputType": element,
        "GetOutputTypeCount": MOST_OUTPUTS,
        "GetInputCharacteristic": _OPTIONAL,
        "GetOutputCharacteristic": _OPTIONAL,
        "GetInputMemoryType": _DEFAULT_MEMORY,
        "GetStartVersion": DOMAIN_VERSION,
        "GetEndVersion": 2**31 - 1,
    }
    definition: Any = _immortal(ffi.new("OrtCustomOp *", {"version": c_api.VERSION, **behaviour}))
    for field, answer in answers.items():
        signature = ffi.typeof(getattr(definition, field))
        getter = ffi.callback(signature, lambda *_, answer=answer: answer)
        setattr(definition, field, _immortal(getter))
    return definition


def _pointer(value: Any) -> int:
    return int(ffi.cast("size_t", value))


def _immortal(value: Kept) -> Kept:
    """ONNX Runtime keeps pointers to these, even while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
