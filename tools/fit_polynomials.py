"""Write jitgen/simd/maths/coefficients.py: `python tools/fit_polynomials.py`.

Each polynomial is a weighted minimax fit by the Remez exchange. Its weight turns the polynomial's
error into the relative error of the function that uses it.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from mpmath import MPContext

OUTPUT = Path(__file__).resolve().parents[1] / "jitgen/simd/maths/coefficients.py"
PRECISION = {"F32": 24, "F64": 53}  # bits of the significand
LARGEST_EXPONENT = {"F32": 128, "F64": 1024}

_GRID_POINTS = 400
_MOST_EXCHANGES = 30
_REFITS = 3  # the rounding of later coefficients is too small to be worth making up for

mp = MPContext()
mp.prec = 200
Real = Any  # mpmath has no annotations


class Fit(NamedTuple):
    formula: str
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    interval: tuple[Real, Real]
    terms: int


def fits(dtype: str) -> dict[str, Fit]:
    def pick(single: Any, double: Any) -> Any:
        return single if dtype == "F32" else double

    def odd(formula: str, function: Callable[[Real], Real], limit: Real, terms: int) -> Fit:
        """`function(x) = x + x z P(z)`, where `z = x^2`."""
        return Fit(
            formula,
            lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
            lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
            (0, limit**2),
            terms,
        )

    def atanh_ratio(z: Real) -> Real:
        return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    def scaled_erfc(x: Real) -> Real:
        return mp.erfc(x) * mp.exp(x * x)

    def unmapped(q: Real) -> Real:
        """The x for which `q = x / (x + 3) - 1/2`."""
        return 3 * (0.5 + q) / (0.5 - q)

    def erfc_factor(q: Real) -> Real:
        return (1 + 2 * unmapped(q)) * scaled_erfc(unmapped(q))

    def gelu_factor(q: Real) -> Real:
        return (1 + unmapped(q)) * scaled_erfc(unmapped(q) / mp.sqrt(2))

    def mapped_up_to(x: float) -> tuple[float, float]:
        return -0.5, x / (x + 3) - 0.5

    half_ln2 = mp.ln2 / 2 * 1.001  # reductions round, and so overshoot a little
    largest_s = 3 - 2 * mp.sqrt(2)
    return {
        "EXP": Fit(
            "exp(r) = 1 + r + r^2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.exp(r),
            (-half_ln2, half_ln2),
            pick(5, 10),
        ),
        "EXPM1": Fit(
            "expm1(r) = r + r^2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.expm1(r),
            (-half_ln2, half_ln2),
            pick(5, 10),
        ),
        "EXP2": Fit(
            "2^r = 1 + r P(r)",
            lambda r: (2**r - 1) / r,
            lambda r: r / 2**r,
            (-0.5, 0.5),
            pick(6, 11),
        ),
        "LOG": Fit(
            "2 atanh(s) = 2 s + s z P(z), where z = s^2",
            lambda z: (atanh_ratio(z) - 2) / z,
            lambda z: z / 2,
            (0, largest_s**2),
            pick(3, 7),
        ),
        "PRECISE_LOG": Fit(
            "2 atanh(s) = 2 s + s^3 (2/3 + z P(z)), where z = s^2",
            lambda z: (atanh_ratio(z) - 2 - 2 * z / 3) / z**2,
            lambda z: z**2 / 2,
            (0, largest_s**2),
            pick(3, 7),
        ),
        "CBRT": Fit(
            "cbrt(m) = P(m), to a third of the bits",
            mp.cbrt,
            lambda m: 1 / mp.cbrt(m),
            (mp.sqrt(0.5), mp.sqrt(2)),
            pick(3, 6),
        ),
        "SIN": odd("sin(r) = r + r z P(z), where z = r^2", mp.sin, mp.pi * 0.503, pick(4, 8)),
        "TAN": odd("tan(r) = r + r z P(z), where z = r^2", mp.tan, mp.pi * 0.251, pick(6, 14)),
        "ARCSIN": odd("arcsin(s) = s + s z P(z), where z = s^2", mp.asin, 0.5, pick(5, 12)),
        "ARCTAN": odd("arctan(t) = t + t z P(z), where z = t^2", mp.atan, 1, pick(8, 20)),
        "SINH": odd("sinh(r) = r + r z P(z), where z = r^2", mp.sinh, half_ln2, pick(2, 5)),
        "COSH": Fit(
            "cosh(r) = 1 + z P(z), where z = r^2",
            lambda z: (mp.cosh(mp.sqrt(z)) - 1) / z,
            lambda z: z,
            (0, half_ln2**2),
            pick(3, 5),
        ),
        "ERF": Fit(
            "erf(x) = -expm1(-x - x P(x))",
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            lambda x: x * mp.erfc(x) / mp.erf(x),
            (0, pick(4, 6)),
            pick(9, 24),
        ),
        "ERFC": Fit(
            "erfc(x) = exp(-x^2) (1 + t P(t - 1/2)) / (1 + 2 x), where t = x / (x + 3)",
            lambda q: (erfc_factor(q) - 1) / (q + 0.5),
            lambda q: (q + 0.5) / erfc_factor(q),
            mapped_up_to(pick(10.5, 27.5)),
            pick(9, 22),
        ),
        "GELU": Fit(
            "gelu(-x) = -exp(-x^2 / 2) (1 + t P(t - 1/2)) x / (2 + 2 x), with the same t",
            lambda q: (gelu_factor(q) - 1) / (q + 0.5),
            lambda q: (q + 0.5) / gelu_factor(q),
            mapped_up_to(pick(15, 39)),
            pick(9, 23),
        ),
    }


def constants(dtype: str) -> Iterator[tuple[str, str, Sequence[Real]]]:
    """Each name, its description, and its values."""
    bits = PRECISION[dtype]
    short = bits - LARGEST_EXPONENT[dtype].bit_length() - 1
    for name, value in ("LN2", mp.ln2), ("LOG10_2", mp.log10(2)):
        high = mp.floor(value * 2**short) / 2**short
        yield (
            name,
            "Two positive parts. The first, times any exponent, is exact",
            (
                high,
                rounded(value - high, bits),
            ),
        )
    yield "TWO_THIRDS", "Two parts", parts(mp.mpf(2) / 3, [bits] * 2)
    yield "PI", "Three parts", parts(mp.pi, [bits] * 3)
    short = 12 if dtype == "F32" else 32
    yield (
        "SHORT_PI",
        f"All parts but the last have {short} bits",
        parts(mp.pi, [short] * (4 if dtype == "F32" else 3) + [bits]),
    )
    width = bits // 2
    count = (LARGEST_EXPONENT[dtype] + 2 * bits + 14) // width + 2
    with mp.workprec(width * count + bits):
        turns = 1 / (2 * mp.pi)
        digits = [mp.floor(turns * 2 ** (width * (n + 1))) % 2**width for n in range(count)]
    yield "TURNS_PER_RADIAN", f"The digits of 1 / (2 pi) in base 2^{width}", digits


def rounded(value: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +value


def parts(value: Real, widths: Sequence[int]) -> list[Real]:
    """Numbers of these many bits, whose sum is nearest to the value."""
    result: list[Real] = []
    for bits in widths:
        result.append(rounded(value - sum(result), bits))
    return result


def solve(fit: Fit, bits: int) -> tuple[list[Real], Real]:
    """The coefficients, rounded to `bits`, and the largest weighted error."""
    low, high = fit.interval
    angles = [mp.pi * (n + 0.5) / _GRID_POINTS for n in range(_GRID_POINTS)]
    xs = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    targets, weights = [fit.target(x) for x in xs], [abs(fit.weight(x)) for x in xs]
    result: list[Real] = []
    while len(result) < fit.terms:
        # Keep the lowest coefficient, rounded, and let the others make up for its rounding.
        best = minimax(xs, targets, weights, fit.terms - len(result))
        for coefficient in best[:1] if len(result) < _REFITS else best:
            result.append(rounded(coefficient, bits))
            targets = [(target - result[-1]) / x for x, target in zip(xs, targets)]
            weights = [weight * abs(x) for x, weight in zip(xs, weights)]
    return result, max(abs(target) * weight for target, weight in zip(targets, weights))


def minimax(xs: list[Real], targets: list[Real], weights: list[Real], terms: int) -> list[Real]:
    """The polynomial with the least weighted error on the points, constant term first."""
    nodes = [(2 * n + 1) * len(xs) // (2 * terms + 2) for n in range(terms + 1)]
    for _ in range(_MOST_EXCHANGES):
        rows = [
            [*(xs[node] ** power for power in range(terms)), (-1) ** n / weights[node]]
            for n, node in enumerate(nodes)
        ]
        *coefficients, level = mp.lu_solve(rows, [targets[node] for node in nodes])
        errors = [
            (target - mp.polyval(coefficients[::-1], x)) * weight
            for x, target, weight in zip(xs, targets, weights)
        ]
        if max(map(abs, errors)) < abs(level) * 1.01:
            return coefficients
        nodes = alternating_peaks(errors, terms + 1, abs(level) * 0.999)
    raise ArithmeticError("the Remez exchange did not converge")


def alternating_peaks(errors: list[Real], count: int, least: Real) -> list[int]:
    """The places of `count` large errors of alternating sign, the largest among them."""

    def size(place: int) -> Real:
        return abs(errors[place])

    large = [place for place in range(len(errors)) if size(place) >= least]
    runs = groupby(large, lambda place: errors[place] > 0)
    peaks = [max(run, key=size) for _, run in runs]
    while len(peaks) > count:
        del peaks[0 if size(peaks[0]) < size(peaks[-1]) else -1]
    return peaks


def _entry(dtype: str, values: Sequence[Real], remark: str) -> Iterator[str]:
    spelled = [f"{float(value):.9g}" if dtype == "F32" else repr(float(value)) for value in values]
    yield f"    {dtype}: (  # {remark}"
    line = " " * 7
    for number in spelled:
        if len(line) + len(number) + 2 > 100:
            yield line
            line = " " * 7
        line += f" {number},"
    yield from (line, "    ),")


def source() -> str:
    lines = [
        '"""Constants and polynomials, lowest term first. Written by tools/fit_polynomials.py."""',
        "",
        "from jitgen.dtypes import F32, F64, DType",
        "",
        "Coefficients = dict[DType, tuple[float, ...]]",
        "",
        "# fmt: off",
    ]
    for name, fit in fits("F32").items():
        lines += ["", f"# {fit.formula}", f"{name}: Coefficients = {{"]
        for dtype, bits in PRECISION.items():
            coefficients, error = solve(fits(dtype)[name], bits)
            lines += _entry(dtype, coefficients, f"Relative error 2^{float(mp.log(error, 2)):.1f}")
        lines.append("}")
    for rows in zip(*map(constants, PRECISION)):
        lines += ["", f"{rows[0][0]}: Coefficients = {{"]
        for dtype, (_, description, values) in zip(PRECISION, rows):
            lines += _entry(dtype, values, description)
        lines.append("}")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    OUTPUT.write_text(source())
