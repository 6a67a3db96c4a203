"""The Bochs CPU core, set up as a Sapphire Rapids in long mode that stops at every exception.

This uses the C interface inside `bochscpu`'s extension module. Its Python interface aborts the
process when a hook raises, as any hook does on Ctrl-C, and at exit under a daemon thread.
"""

import ctypes
import functools
import importlib.util
import os
import struct
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PAGE_FAULT = 14

_CPU = 0  # the process has one core
_SAPPHIRE_RAPIDS = 30
_RSP, _RDI = 4, 7
_DEFAULT_FLAGS, _DEFAULT_MXCSR = 0x2, 0x1F80
_LONG_MODE = {
    "cr0": 0x8001_0033,  # paging, write protection, protected mode
    "cr4": 0x4_0620,  # XSAVE, SSE, 64-bit page tables
    "efer": 0xD00,  # long mode
    "xcr0": 0xE7,  # SSE, AVX and AVX-512 registers
    "mxcsr_mask": 0xFFFF,
}
_USER_CODE, _USER_DATA = (0x33, 0x22FB), (0x2B, 0xCF3)  # selector, attributes
_SEGMENTS = (_USER_DATA, _USER_CODE, *[_USER_DATA] * 4)  # ES, CS, SS, DS, FS, GS
_HOOK_FIELDS, _EXCEPTION_HOOK = 32, 10  # a hook is a context pointer, then function pointers
_HOOK_ARGUMENTS = struct.Struct("5Q")  # instruction, then context, core, vector, error code
_OPCODES, _FULL_VECTOR_OPERAND = 3598, 0x04
_VDPBF16PS = "_ZN8BX_CPU_C25VDPBF16PS_MASK_VpsHdqWdqREP15bxInstruction_c"
_U32, _U64, _POINTER = ctypes.c_uint32, ctypes.c_uint64, ctypes.c_void_p


class _Opcode(ctypes.Structure):
    _fields_ = (
        ("load", _POINTER),
        ("execute", _POINTER),
        ("operands", ctypes.c_uint8 * 4),
        ("flags", _U32),
    )


class Trap(NamedTuple):
    """The exception that stopped the core."""

    vector: int
    error_code: int
    instruction: int
    address: int  # of a page fault


class Core:
    """The emulated CPU. There can be only one in a process, and it is not thread-safe."""

    def __init__(self) -> None:
        self._library = _load_library()
        self._handle = self._create()
        self._enter_long_mode()
        self._correct_vdpbf16ps()

        bind = self._bind
        self.insert_frame = bind("bochscpu_mem_page_insert", None, _U64, _U64)
        self.forget_decoded_code = bind("_Z12flushICachesv", None)
        self._flush_tlb = bind("cpu_set_mode", None, _U32)
        self._flush_page = bind("_ZN8BX_CPU_C10TLB_invlpgEm", None, _POINTER, _U64)
        self._set_page_tables = bind("cpu_set_cr3", None, _U32, _U64)
        self._set_register = bind("cpu_set_reg64", None, _U32, _U32, _U64)
        self._set_flags = bind("cpu_set_eflags", None, _U32, _U32)
        self._set_mxcsr = bind("cpu_set_mxcsr", None, _U32, _U32)
        self._jump = bind("cpu_set_pc", None, _U32, _U64)
        self._fault_address = bind("cpu_get_cr2", _U64, _U32)
        self._run = bind("bochscpu_cpu_run", None, _POINTER, _POINTER)
        self._fields = (_U64 * 128).in_dll(self._library, "bx_cpu")
        self._install_hooks()

    def start(self, page_tables: int, stack_pointer: int, argument: int) -> None:
        """Prepare a System V call with one argument."""
        self._set_page_tables(_CPU, page_tables)
        self._flush_tlb(_CPU)
        self._set_register(_CPU, _RSP, stack_pointer)
        self._set_register(_CPU, _RDI, argument)
        self._set_flags(_CPU, _DEFAULT_FLAGS)
        self._set_mxcsr(_CPU, _DEFAULT_MXCSR)

    def run_from(self, instruction: int) -> Trap:
        """Run until the next exception."""
        self._jump(_CPU, instruction)
        self._run(self._handle, self._hook_list)
        instruction, _, _, vector, error_code = _HOOK_ARGUMENTS.unpack(self._hook_arguments)
        return Trap(vector, error_code, instruction, self._fault_address(_CPU))

    def retry(self, fault: Trap) -> Trap:
        """Run on from a page fault, whose page has been mapped since."""
        self._flush_page(self._fields, fault.address)  # also drops a half-finished code fetch
        return self.run_from(fault.instruction)

    def _bind(self, name: str, result: Any, *arguments: Any) -> Any:
        function = self._library[name]
        function.restype, function.argtypes = result, arguments
        return function

    def _create(self) -> int:
        # The model has no public setter, and is read when the core is made.
        model = self._bind("sim_get_param_enum", _POINTER, ctypes.c_char_p)(b"cpu.model")
        set_range = self._bind("_ZN14bx_param_num_c9set_rangeEmm", None, _POINTER, _U64, _U64)
        set_range(model, 0, _SAPPHIRE_RAPIDS + 1)
        self._bind("_ZN14bx_param_num_c3setEl", None, _POINTER, _U64)(model, _SAPPHIRE_RAPIDS)
        return int(self._bind("bochscpu_cpu_new", _POINTER, _U32)(_CPU))

    def _enter_long_mode(self) -> None:
        for register, value in _LONG_MODE.items():
            self._bind(f"cpu_set_{register}", None, _U32, _U64)(_CPU, value)
        set_segment = self._bind("cpu_set_seg", None, _U32, _U32, _U32, _U32, _U64, _U32, _U32)
        for index, (selector, attributes) in enumerate(_SEGMENTS):
            set_segment(_CPU, index, True, selector, 0, 0xFFFF_FFFF, attributes)
        self._bind("cpu_set_idtr", None, _U32, _U64, _U32)(_CPU, 0, 0)  # no interrupt handlers

    def _correct_vdpbf16ps(self) -> None:
        """Bochs lists its memory operand as a scalar, and so scales short displacements wrongly."""
        table = (_Opcode * _OPCODES).in_dll(self._library, "BxOpcodesTable")
        handler = ctypes.cast(self._library[_VDPBF16PS], _POINTER).value
        (opcode,) = (opcode for opcode in table if opcode.execute == handler)
        opcode.operands[2] = _FULL_VECTOR_OPERAND

    def _find_instruction_start(self) -> NDArray[np.uint64]:
        """A live view of the running instruction's address; RIP is already past it in a hook."""
        marker = 0x1234_5678_9ABC
        self._jump(_CPU, marker)
        fields = np.frombuffer(memoryview(self._fields), np.uint64)
        _rip, start = np.flatnonzero(fields == marker)  # a jump sets both
        return fields[start, ...]

    def _install_hooks(self) -> None:
        """One hook records the exception and the next stops the core; neither runs bytecode."""
        self._hook_arguments = bytearray(_HOOK_ARGUMENTS.size)
        instruction = self._find_instruction_start()
        record = functools.partial(_HOOK_ARGUMENTS.pack_into, self._hook_arguments, 0, instruction)
        self._record = ctypes.PYFUNCTYPE(None, _U64, _U32, _U32, _U32)(record)
        self._hooks = (_POINTER * _HOOK_FIELDS * 2)()
        for hook, function in zip(self._hooks, (self._record, self._library.bochscpu_cpu_stop)):
            hook[0], hook[_EXCEPTION_HOOK] = self._handle, ctypes.cast(function, _POINTER)
        self._hook_list = (_POINTER * 3)(*map(ctypes.addressof, self._hooks), None)


def _load_library() -> ctypes.PyDLL:
    """Open bochscpu's extension without importing it, which fails on Python 3.13 and later."""
    if sys.platform != "linux":
        raise RuntimeError(f"emulation works on Linux only, and this is {sys.platform}")
    spec = importlib.util.find_spec("bochscpu")
    if spec is None or spec.origin is None:
        raise ImportError(
            "emulation needs jitgen's `emulate` extra: pip install bochscpu-python==0.4.0"
        )
    path = next(Path(spec.origin).parent.glob("_bochscpu*.so"))
    # It names glibc 2.38 symbols that it never calls here, and ctypes cannot bind lazily.
    libc = ctypes.CDLL(None)
    libc.dlopen.restype, libc.dlerror.restype = _POINTER, ctypes.c_char_p
    if not (handle := libc.dlopen(os.fsencode(path), os.RTLD_LAZY)):
        raise ImportError(f"cannot load the emulator: {os.fsdecode(libc.dlerror())}")
    # Keeping the GIL means that neither fork nor interpreter exit finds the core running.
    return ctypes.PyDLL(str(path), handle=handle)
