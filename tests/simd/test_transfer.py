"""Loads and stores with every tail and conversion, and the loops over them."""

import ml_dtypes
import numpy as np
import pytest

from jitgen.dtypes import BF16, DTYPES, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64
from jitgen.simd import conversion
from jitgen.simd.loops import Array, spans
from jitgen.simd.vectors import Vectors
from tests.asm.building import assembler, assert_same_values, every_width, finish, numpy_type
from tests.guard import SIDES, guarded

# The lanes' type, and the elements' in memory.
STORED = [
    *((dtype, dtype) for dtype in (F32, F64, S16, U8)),
    *((F32, dtype) for dtype in (F16, BF16, S32, S16, U16, S8, U8)),
    *((S32, S8), (S32, U8), (S32, S16), (F64, F32)),
]
WIDER_THAN_F32 = F64, S64, U64, U32
ONLY_LOADED = [(F64, S32), (S64, S8), (U64, U16), (S64, S32), (U64, U32), (S16, U8), (U32, S32)]


def tails(v, known):
    """`v` with as many active lanes as argument `c` says: one case for each count, or just one."""
    counts = v.asm.switch(v.asm.args.c, range(v.lanes + 1)) if known else [v.asm.args.c]
    return (v.first(count) for count in counts)


def edge(array, count, side):
    """The `count` elements of a guarded array that touch its guard page."""
    return array[:count] if side == "front" else array[array.size - count :]


@pytest.mark.parametrize("known", [True, False], ids=["known", "run-time"])
def test_loads_read_just_the_active_lanes(isa, known):
    for lanes, stored in STORED + ONLY_LOADED:
        values = np.arange(1, 65).astype(numpy_type(stored))
        sources = {side: guarded(values, side) for side in SIDES}
        for v in every_width(lanes):
            source, target = v.asm.args.a, v.asm.args.b
            for part in tails(v, known):
                v.store(target.at(), part.load(source.at(), stored))
                v.store(target.at(v.width), part.load(source.at(), stored, fill=99))
            run, out = finish(v.asm), np.empty((2, v.lanes), numpy_type(lanes))
            for side, array in sources.items():
                for count in range(v.lanes + 1):
                    active = edge(array, count, side)
                    run(active, out, count)
                    rest = v.lanes - count
                    expected = [active.tolist() + [fill] * rest for fill in (0, 99)]
                    assert out.tolist() == expected, (lanes, stored, v.width, count)


@pytest.mark.parametrize("known", [True, False], ids=["known", "run-time"])
def test_stores_write_just_the_active_lanes(isa, known):
    for lanes, stored in STORED:
        values = np.arange(1, 65).astype(numpy_type(lanes))
        targets = {side: guarded(np.zeros(80, numpy_type(stored)), side) for side in SIDES}
        for v in every_width(lanes):
            value, target = v.load(v.asm.args.a.at()), v.asm.args.b
            for part in tails(v, known):
                part.store(target.at(), value, stored)
            run = finish(v.asm)
            for side, array in targets.items():
                for count in range(v.lanes + 1):
                    array[:] = 0
                    run(values, active := edge(array, count, side), count)
                    assert active.tolist() == values[:count].tolist(), (lanes, stored, v.width)
                    assert np.count_nonzero(array) == count, (lanes, stored, v.width)


def convert(v, values, source, target, change=lambda value: value):
    asm = v.asm
    inputs, outputs = Array(asm.args.a, source), Array(asm.args.b, target)
    for span in spans(v, asm.args.c):
        span.store(outputs, change(span.load(inputs)))
    finish(asm)(values, out := np.empty(values.size, numpy_type(target)), values.size)
    return out


def neighbourhoods(dtype, step):
    """Every `step`th 16-bit float, the tie above it, and the float32 on either side of that."""
    patterns = np.unique(np.r_[0:0x8000:step, 0:4, 0x3FE:0x402, 0x7BFE:0x7C02, 0x7F7E:0x7F82])
    low, high = (
        (patterns + up).astype(np.uint16).view(numpy_type(dtype)).astype(np.float64)
        for up in (0, 1)
    )
    top = 65536.0 if dtype == F16 else 2.0**128
    ties = ((low + np.where(np.isinf(high), top, high)) / 2).astype(np.float32)
    around = [np.nextafter(ties, np.float32(toward)) for toward in (0, np.inf)]
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0x7FC00000, 0x7F808000], np.uint32).view(np.float32)
    values = np.concatenate(
        [low.astype(np.float32), ties, *around, nans, np.float32([1e-45, 3e38])]
    )
    return np.concatenate([values, -values])


@pytest.mark.parametrize("dtype", [F16, BF16], ids=repr)
@pytest.mark.parametrize("flush", [False, True])
def test_every_16_bit_float_loads_exactly(isa, dtype, flush):
    values = np.arange(2**16, dtype=np.uint16).view(numpy_type(dtype))
    for v in every_width(F32, flush_subnormals=flush):
        assert_same_values(convert(v, values, dtype, F32), values.astype(np.float32))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=repr)
@np.errstate(all="ignore")
def test_16_bit_floats_round_to_nearest_even(isa, dtype):
    for v in every_width(F32):
        values = neighbourhoods(dtype, 1 if v.width == v.isa.vector_bytes else 37)
        assert_same_values(convert(v, values, F32, dtype), values.astype(numpy_type(dtype)))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=repr)
@np.errstate(all="ignore")
def test_rounding_with_subnormals_flushed(isa, dtype):
    values = neighbourhoods(dtype, 37)
    values = values[~(abs(values) < np.finfo(np.float32).tiny)]
    expected = values.astype(numpy_type(dtype))
    for v in every_width(F32, flush_subnormals=True):
        assert_same_values(convert(v, values, F32, dtype), expected)
    for v in every_width(F32):
        rounded = convert(v, values, F32, F32, lambda value: conversion.round_to(value, dtype))
        assert_same_values(rounded, expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [S32, S16, U16, S8, U8], ids=repr)
def test_integers_round_to_even_and_saturate(isa, dtype):
    edges = np.float32([2**15, 2**16, 2**31, 2**32, 3e38, np.inf, np.nan, 32767.5, 65535.5])
    values = np.concatenate([np.arange(0, 260, 0.25, np.float32), edges, np.nextafter(edges, 0)])
    values = np.concatenate([values, -values])
    expected = np.nan_to_num(np.clip(np.rint(values.astype(np.float64)), *dtype.limits))
    for v in every_width(F32):
        assert (convert(v, values, F32, dtype) == expected).all()
    whole = np.array([0, 1, -1, 127, 128, -129, 256, 40000, -40000, 2**31 - 1, -(2**31)], np.int32)
    for v in every_width(S32):
        assert (convert(v, whole, S32, dtype) == np.clip(whole, *dtype.limits)).all()


@pytest.mark.parametrize("dtype", [S32, S16, U16, S8, U8], ids=repr)
def test_integers_load_with_their_sign(isa, dtype):
    values = np.linspace(*dtype.limits, 259).astype(numpy_type(dtype))
    for lanes in F32, S64:
        for v in every_width(lanes):
            assert_same_values(convert(v, values, dtype, lanes), values.astype(numpy_type(lanes)))


def is_loaded(element, lanes):
    """As docs/writing-a-kernel.md lists them."""
    if not lanes.is_float:
        return not element.is_float and element.size <= lanes.size
    return element == lanes or lanes == F64 or (lanes == F32 and element not in WIDER_THAN_F32)


def is_stored(lanes, element):
    others = {
        F32: (F16, BF16, S32, S16, U16, S8, U8),
        F64: (F32, F16, BF16),
        S32: (S16, U16, S8, U8),
    }
    return element in (lanes, *others.get(lanes, ()))


@pytest.mark.parametrize("lanes", DTYPES, ids=repr)
@np.errstate(all="ignore")
def test_every_pair_of_types_converts_or_is_refused(isa, lanes):
    numbers = np.resize([0, 1, -1, 100, -100, 127, 255, 32767, -32768, 2**31 - 1, 2**53 + 1], 64)
    for v in every_width(lanes):
        asm, cases = v.asm, []
        source, target = asm.args.a, asm.args.b
        for element in DTYPES:
            place = 512 * len(cases)
            if is_loaded(element, lanes):
                v.store(target.at(place), v.load(source.at(place), element))
                v.store(target.at(place + 512), v.broadcast(source.at(place), element))
                values = numbers.astype(numpy_type(element))[::-1]
                cases += [(values, values, lanes), (values, np.repeat(values[:1], 64), lanes)]
            else:
                with pytest.raises(TypeError, match=f"{element} elements into {lanes} lanes"):
                    v.load(source.at(), element)
            place = 512 * len(cases)
            if is_stored(lanes, element):
                v.store(target.at(place), v.load(source.at(place)), element)
                values = expected = numbers.astype(numpy_type(lanes))[::-1]
                if element != lanes and not element.is_float:
                    expected = np.clip(values.astype(np.float64), *element.limits)
                cases.append((values, expected, element))
            else:
                with pytest.raises(TypeError, match=f"{lanes} lanes as {element} elements"):
                    v.store(target.at(), 0, element)
        given = np.frombuffer(b"".join(case[0].tobytes().ljust(512) for case in cases), np.uint8)
        finish(asm)(given, out := np.zeros((len(cases), 512), np.uint8))
        for row, (values, expected, dtype) in zip(out, cases):
            actual = row.view(numpy_type(dtype))[: v.lanes]
            label = f"{values.dtype} to {dtype}, {v.width} bytes"
            assert_same_values(actual, expected[: v.lanes].astype(actual.dtype), label)


@pytest.mark.parametrize(
    ("known", "tail", "interleave"),
    [
        (False, "masked", 1),
        (False, "scalar", 1),
        (False, "masked", 4),
        (False, "scalar", 3),
        (True, "masked", 1),
        (True, "scalar", 2),
        (True, "masked", 3),
    ],
)
def test_spans_visit_each_element_once(isa, known, tail, interleave):
    v = Vectors(asm := assembler())
    whole = [0, 1, 3, 7] if known else range(9)
    counts = [n * v.lanes + rest for n in whole for rest in (0, 1, 3, v.lanes - 1)]
    counts = sorted(set(counts))
    addend, total = Array(asm.args.a, BF16).skip(2), Array(asm.args.b)
    for count in asm.switch(asm.args.c, counts) if known else [asm.args.c]:
        for span in spans(v, count, tail=tail, interleave=interleave):
            span.store(total, span.load(total) + 2 * span.load(addend))
    run = finish(asm)
    for count in counts:
        for side in SIDES:
            values = guarded(np.arange(count + 2).astype(ml_dtypes.bfloat16), side)
            run(values, out := guarded(np.ones(count, np.float32), side), count)
            assert (out == 1 + 2 * np.arange(2, count + 2)).all(), count
