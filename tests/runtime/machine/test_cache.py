"""The kernel cache, and `trace`."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import jitgen
from jitgen.asm.assembler import Assembler
from jitgen.runtime.machine import cache, tracing

pytestmark = pytest.mark.usefixtures("empty_cache")


class Arguments(NamedTuple):
    target: int


def generate(number, isa):
    asm = Assembler(f"store_{number}", isa, Arguments)
    asm.MOV(asm.args.target.at(), asm.integer(number))
    return asm.finish()


def stored_by(function):
    target = np.zeros(1, np.int64)
    function(Arguments(target.ctypes.data))
    return target[0]


@pytest.fixture
def room_for_two(monkeypatch):
    monkeypatch.setattr(cache, "capacity", lambda: 2)


@pytest.mark.linux
def test_a_kernel_is_generated_once_for_each_config_and_target():
    before = jitgen.cache_info().generated
    with jitgen.use_isa("sse41"):
        functions = [cache.load(generate, number) for number in (1, 2, 1)]
    with jitgen.use_isa("sse41", emulate=True):
        functions.append(cache.load(generate, 1))
    assert [stored_by(function) for function in functions] == [1, 2, 1, 1]
    assert jitgen.cache_info() == (before + 3, 3 * len(functions[0].program.code))


def test_the_least_recently_used_code_is_freed(room_for_two):
    pages = {number: weakref.ref(cache.load(generate, number)._pages) for number in (1, 2, 1, 3)}
    assert [number for number, alive in pages.items() if alive()] == [1, 3]


def test_code_levels_off(room_for_two):
    size = len(cache.load(generate, 0).program.code)
    for number in range(300):
        assert stored_by(cache.load(generate, number)) == number
    assert jitgen.cache_info().code_bytes == 2 * size


def test_an_evicted_kernel_lives_while_it_is_held(room_for_two):
    held = cache.load(generate, 0)
    for number in range(1, 5):
        cache.load(generate, number)
    gc.collect()
    assert stored_by(held) == 0 and cache.load(generate, 0) is held


def test_plans_do_not_keep_evicted_code(room_for_two):
    plan = cache.planned(lambda number: cache.load(generate, number))
    first = weakref.ref(plan(0))
    for number in 1, 2:
        plan(number)
    assert first() is None


def test_a_failed_generation_leaves_nothing_behind():
    before = jitgen.cache_info()
    with pytest.raises(ValueError, match="store_"):
        cache.load(generate, 2**70)
    assert jitgen.cache_info() == before


def test_sixteen_threads_that_want_one_kernel_generate_it_once():
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(lambda _: cache.load(generate, 7), range(64)))) == 1


def test_sixteen_threads_with_constant_eviction(room_for_two):
    def work(seed):
        numbers = random.Random(seed).choices(range(8), k=60)
        return [stored_by(cache.load(generate, number)) for number in numbers] == numbers

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16)))


def test_a_trace_has_the_calls_of_its_own_context():
    one, two = (cache.load(generate, number) for number in (1, 2))
    watching = len(tracing.observers)
    with jitgen.trace() as outer, ThreadPoolExecutor(1) as pool:
        stored_by(one)
        with jitgen.trace() as inner:
            stored_by(two)
        pool.submit(stored_by, one).result()
    stored_by(one)
    assert [kernel.name for kernel in outer] == ["store_1", "store_2"]
    (kernel,) = inner
    assert (kernel.isa, kernel.code[-1:]) == (jitgen.active_isa(), b"\xc3")
    assert kernel.encoder in ("peachpy", "iced") and "ret" in kernel.asm
    assert len(tracing.observers) == watching
