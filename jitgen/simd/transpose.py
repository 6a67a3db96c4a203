"""Transposing a square of 32-bit lanes in registers."""

from collections.abc import Callable, Sequence

from jitgen.simd.vectors import Vec


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """Lane `j` of row `i` becomes lane `i` of row `j`. There must be as many rows as lanes."""
    v, result = rows[0].v, list(rows)

    def exchange(distance: int, shuffle: Callable[[Vec, Vec, int], Vec]) -> None:
        for first in range(len(result)):
            if not first & distance:
                a, b = result[first], result[first + distance]
                result[first], result[first + distance] = shuffle(a, b, 0), shuffle(a, b, 1)

    # First each 4 x 4 block within 128 bits, and then the blocks themselves.
    exchange(2, lambda a, b, high: v.op("UNPCKHPS" if high else "UNPCKLPS", a, b))
    exchange(1, lambda a, b, high: v.op("UNPCKHPS" if high else "UNPCKLPS", a, b))
    if v.width == 32:
        name, selectors = ("SHUFF32X4", (0, 3)) if v.isa.avx512 else ("PERM2F128", (0x20, 0x31))
        exchange(4, lambda a, b, high: _across(name, a, b, selectors[high]))
    elif v.width == 64:
        for distance in 4, 8:
            exchange(distance, lambda a, b, high: _across("SHUFF32X4", a, b, (0x88, 0xDD)[high]))
    return result


def _across(name: str, a: Vec, b: Vec, selector: int) -> Vec:
    result = a.v.new()
    a.v.asm.emit("V" + name, result, a.register, b, selector)
    return result
