"""The emulator alone, on machine code that the generator had no part in."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from jitgen.runtime.machine import emulator
from jitgen.runtime.machine.emulator import EmulationError
from jitgen.runtime.machine.pages import ExecutablePages
from tests.guard import NO_ACCESS, PAGE, guarded, protect
from tests.processes import run_python

pytestmark = pytest.mark.linux

RET = "c3"
READ = "8a07"  # mov al, [rdi]
INCREMENT = "48ff07"  # inc qword [rdi]
DOUBLE_FIRST_FIVE = (
    "b81f000000"  # mov eax, 31
    "c5f892c8"  # kmovw k1, eax
    "62e17cc9100f"  # vmovups zmm17{k1}{z}, [rdi]
    "62a1744058c9"  # vaddps zmm17, zmm17, zmm17
    "62e17c49110f"  # vmovups [rdi]{k1}, zmm17
)
INCREMENT_EVERY_PAGE = (  # [rdi] holds the number of pages
    "488b0f"  # mov rcx, [rdi]
    "48ff4708"  # next: inc qword [rdi + 8]
    "4881c700100000"  # add rdi, 4096
    "48ffc9"  # dec rcx
    "75f0"  # jnz next
)
SCRIPT_START = f"""
        import numpy as np
        from jitgen.runtime.machine import emulator
        from jitgen.runtime.machine.pages import ExecutablePages

        code = ExecutablePages(bytes.fromhex("{INCREMENT + RET}"))
        counter = np.zeros(1, np.int64)

        def count(times):
            for _ in range(times):
                emulator.run(code.address, counter.ctypes.data)
"""


def run(instructions, argument):
    code = ExecutablePages(bytes.fromhex(instructions + RET))
    emulator.run(code.address, argument if isinstance(argument, int) else argument.ctypes.data)


@pytest.mark.parametrize("side", ["front", "back"])
def test_masked_lanes_may_lie_on_a_guard_page(side):
    x = guarded(np.arange(5, dtype=np.float32), side)
    run(DOUBLE_FIRST_FIVE, x)
    assert x.tolist() == [0, 2, 4, 6, 8]


def test_an_active_lane_on_a_guard_page_raises():
    x = guarded(np.arange(4, dtype=np.float32), "back")
    with pytest.raises(EmulationError, match=f"offset 0x9.* read {x.ctypes.data + 16:#x}"):
        run(DOUBLE_FIRST_FIVE, x)
    assert x.tolist() == [0, 1, 2, 3]


def test_a_byte_before_the_front_raises():
    x = guarded(np.zeros(4), "front")
    with pytest.raises(EmulationError, match="not readable"):
        run(READ, x.ctypes.data - 1)


def test_protections_are_those_at_the_time_of_the_call():
    x = guarded(np.zeros(1, np.int64), "front")
    run(INCREMENT, x)
    protect(x.ctypes.data, PAGE, mmap.PROT_READ)
    run(READ, x)
    with pytest.raises(EmulationError, match="not writable"):
        run(READ + INCREMENT, x)
    protect(x.ctypes.data, PAGE, NO_ACCESS)
    try:
        with pytest.raises(EmulationError, match="not readable"):
            run(READ, x.ctypes.data)
    finally:
        protect(x.ctypes.data, PAGE, mmap.PROT_READ | mmap.PROT_WRITE)
    run(READ + INCREMENT, x)
    assert x[0] == 2


def test_an_update_across_two_pages_happens_once():
    memory = guarded(np.zeros(2 * PAGE, np.uint8), "front")
    value = memory[PAGE - 3 : PAGE + 5].view(np.int64)
    value[0] = 0xFF_FFFF
    run(INCREMENT, value)
    assert value[0] == 0x100_0000


@pytest.mark.parametrize("padding", range(PAGE - 4, PAGE + 1))
def test_code_may_cross_a_page(padding):
    counter = np.zeros(1, np.int64)
    run("90" * padding + INCREMENT, counter)
    assert counter[0] == 1


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        ("900f0b", "offset 0x1.*#UD"),  # nop; ud2
        ("62f17cc91107", "#UD"),  # vmovups [rdi]{k1}{z}, zmm0
        ("62f17c48284700", "#GP"),  # vmovaps zmm0, [rdi], misaligned
        ("cc", "#GP"),  # int3
        ("31c9f7f1", "#DE"),  # xor ecx, ecx; div ecx
        ("e8fbffffff", "not writable"),  # calls itself until the stack is full
        ("31c0ffe0", "read 0x0,"),  # xor eax, eax; jmp rax
    ],
)
def test_faults_raise_and_leave_the_emulator_usable(instructions, message):
    x = guarded(np.zeros(64, np.int64), "front")[1:]
    with pytest.raises(EmulationError, match=message):
        run(instructions, x)
    run(INCREMENT, x)
    assert x[0] == 1


def test_new_code_at_an_old_address_runs():
    code, result = np.zeros(16, np.uint8), np.zeros(1, np.uint8)
    for value in range(50):
        code[:4] = (0xC6, 0x07, value, 0xC3)  # mov byte [rdi], value; ret
        emulator.run(code.ctypes.data, result.ctypes.data)
        assert result[0] == value


def test_reused_frames_hold_nothing_stale(monkeypatch):
    monkeypatch.setattr(emulator, "_FRAMES_BEFORE_REUSE", 0)
    test_new_code_at_an_old_address_runs()


def test_a_call_may_touch_many_pages():
    pages = np.zeros((3000, PAGE // 8), np.int64)
    pages[0, 0] = len(pages)
    run(INCREMENT_EVERY_PAGE, pages)
    assert (pages[:, 1] == 1).all()


@pytest.mark.parametrize(
    ("mxcsr", "a", "b", "product"),
    [
        (0x1F80, 2.0**-100, 2.0**-30, 2.0**-130),
        (0x9F80, 2.0**-100, 2.0**-30, 0),  # flush to zero
        (0x1F80, 2.0**-130, 2.0**30, 2.0**-100),
        (0x1FC0, 2.0**-130, 2.0**30, 0),  # subnormal inputs are zero
    ],
)
def test_mxcsr_is_obeyed_and_reset_between_calls(mxcsr, a, b, product):
    x = np.array([0, a, b], np.float32)
    bits = x.view(np.uint32)
    bits[0] = mxcsr
    # ldmxcsr [rdi]; vmovss xmm0, [rdi + 4]; vmulss xmm0, xmm0, [rdi + 8]; vmovss [rdi], xmm0
    run("0fae17c5fa104704c5fa594708c5fa1107", x)
    assert x[0] == product
    run("0fae1f", x)  # stmxcsr [rdi]
    assert bits[0] == 0x1F80


@pytest.mark.parametrize(
    ("load", "multiply", "store", "lanes"),
    [
        ("c5fc104f40", "c4e275508780000000", "c5fc1107", 8),  # AVX-VNNI
        ("62f17c48104f01", "62f27548504702", "62f17c481107", 16),  # AVX-512 VNNI
    ],
)
def test_vpdpbusd(load, multiply, store, lanes):
    rows = np.random.default_rng(0).integers(0, 256, (3, 64), np.uint8)
    expected = (rows[1].astype(int) * rows[2].view(np.int8)).reshape(16, 4).sum(axis=1)
    run("c5f857c0" + load + multiply + store, rows)  # row 0 = row 1 . row 2, in fours
    assert rows[0].view(np.int32)[:lanes].tolist() == expected[:lanes].tolist()


def test_vdpbf16ps_scales_a_short_displacement_by_the_vector_size():
    rows = np.random.default_rng(0).integers(-100, 100, (3, 32)).astype(ml_dtypes.bfloat16)
    expected = (rows[1].astype(float) * rows[2].astype(float)).reshape(16, 2).sum(axis=1)
    run("c5f857c062f17c48104f0162f2764852470262f17c481107", rows)  # the same, in pairs
    assert rows[0].view(np.float32).tolist() == expected.tolist()


def test_threads_take_turns():
    def count(_):
        counter = np.zeros(1, np.int64)
        for _ in range(200):
            run(INCREMENT, counter)
        return counter[0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, range(8))) == [200] * 8


def test_a_signal_handler_that_emulates_is_refused(monkeypatch):
    counter, enter = np.zeros(1, np.int64), emulator._Machine.call

    def interrupted(*arguments):
        with pytest.raises(RuntimeError, match="during an emulated call"):
            run(INCREMENT, counter)
        enter(*arguments)

    monkeypatch.setattr(emulator._Machine, "call", interrupted)
    run(INCREMENT, counter)
    assert counter[0] == 1


def test_fork_and_exit_during_another_threads_calls():
    script = """
        import os, signal, threading

        count(1)
        threading.Thread(target=count, args=(10**9,), daemon=True).start()
        for _ in range(10):
            if os.fork() == 0:
                signal.alarm(100)
                counter[0] = 0
                count(100)
                os._exit(int(counter[0]))
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(SCRIPT_START + script).split() == ["100"] * 10


def test_interrupts_raise_and_leave_the_emulator_usable():
    script = """
        import signal

        count(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + attempt * 1e-6)
                count(10**9)
            except KeyboardInterrupt:
                counter[0] = 0
        count(7)
        print(counter[0])
    """
    assert run_python(SCRIPT_START + script) == "7"


def test_frames_and_tables_level_off(monkeypatch):
    monkeypatch.setattr(emulator, "_FRAMES_BEFORE_REUSE", 1000)
    counter = np.zeros(1, np.int64)
    for _ in range(2000):
        run(INCREMENT, counter)
        assert emulator._machine()._space.frames_used < 1020
    assert counter[0] == 2000


def test_a_missing_extra_is_named():
    script = """
        import sys

        sys.modules["bochscpu"] = None
        try:
            count(1)
        except ImportError as error:
            print(error)
    """
    assert "`emulate` extra" in run_python(SCRIPT_START + script)
