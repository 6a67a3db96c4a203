"""Toom-Cook's F(m, r), which gives m outputs of r taps from m + r - 1 multiplies.

    outputs = A @ ((G @ taps) * (B @ inputs))

G and the transpose of A evaluate polynomials at some points, and the transpose of B interpolates.
The points are 0 if their number is even, then pairs of opposite sign, and then infinity.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from jitgen.simd.vectors import Vec

Matrix = list[list[Fraction]]

# For each number of points, pairs that amplify rounding about as little as any can.
_PAIRS = {
    3: "1",
    4: "1",
    5: "3/8 5/4",
    6: "2/3 3/2",
    7: "5/16 7/8 13/8",
    8: "1/2 1 2",
    9: "1/4 5/7 11/10 2",
    10: "6/13 6/7 7/6 11/5",
    11: "3/14 3/5 13/14 9/7 12/5",
    12: "5/13 5/7 1 7/5 13/5",
}
MOST_POINTS = max(_PAIRS)


class Transform(NamedTuple):
    """F(outputs, taps). F(1, 1) leaves an axis as it is."""

    outputs: int = 1
    taps: int = 1

    def __str__(self) -> str:
        return f"F({self.outputs}, {self.taps})"

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def input_matrix(self) -> Matrix:
        """B. A point's row is the monic polynomial whose roots are the other finite points."""
        return _input_matrix(self.points)

    def weight_matrix(self) -> Matrix:
        """G, which also takes the interpolation's divisions."""
        return _weight_matrix(self.points, self.taps)

    def output_matrix(self) -> Matrix:
        """A."""
        return [[*column] for column in zip(*_evaluation(self.points, self.outputs))]

    def to_points(self, inputs: Sequence[Vec]) -> Iterator[Vec]:
        """Emit `B @ inputs`."""
        return self._by_pairs(self.input_matrix(), inputs)

    def gradients_to_points(self, gradients: Sequence[Vec]) -> Iterator[Vec]:
        """Emit `A.T @ gradients`."""
        return self._by_pairs(_evaluation(self.points, self.outputs), gradients)

    def from_points(self, products: Sequence[Vec]) -> Iterator[Vec]:
        """Emit `A @ products`. Even outputs take each pair's sum, and odd ones its difference."""
        values = [*products]
        for first in self._paired_rows:
            plus, minus = products[first : first + 2]
            values[first : first + 2] = plus + minus, plus - minus
        for power, row in enumerate(self.output_matrix()):
            for first in self._paired_rows:
                row[first : first + 2] = (_ZERO, row[first]) if power % 2 else (row[first], _ZERO)
            yield _combination(row, values)

    def _by_pairs(self, rows: Matrix, values: Sequence[Vec]) -> Iterator[Vec]:
        """Emit the product. A pair's rows differ only in the sign of every second entry."""
        for index, row in enumerate(rows):
            if index in self._paired_rows:
                shared = [entry * (entry == other) for entry, other in zip(row, rows[index + 1])]
                opposed = [entry - same for entry, same in zip(row, shared)]
                scale = next(entry for entry in reversed(opposed) if entry)
                halves = [_combination(shared, values)]
                halves.append(_combination([entry / scale for entry in opposed], values))
                yield _combination([1, scale], halves)
                yield _combination([1, -scale], halves)
            elif index - 1 not in self._paired_rows:
                yield _combination(row, values)

    @property
    def _paired_rows(self) -> range:
        """The first of each pair."""
        return range(1 - self.points % 2, self.points - 1, 2)


_ZERO, _ONE = Fraction(0), Fraction(1)


def finite_points(count: int) -> list[Fraction]:
    pairs = [sign * Fraction(text) for text in _PAIRS.get(count, "").split() for sign in (1, -1)]
    return pairs if count % 2 else [_ZERO, *pairs]


def _evaluation(count: int, terms: int) -> Matrix:
    """A row of powers for each point. At infinity, only the highest is left."""
    rows = [[point**power for power in range(terms)] for point in finite_points(count)]
    return [*rows, [_ZERO] * (terms - 1) + [_ONE]]


@cache
def _weight_matrix(count: int, taps: int) -> Matrix:
    points, rows = finite_points(count), _evaluation(count, taps)
    divisors = [math.prod(point - other for other in points if other != point) for point in points]
    return [[entry / divisor for entry in row] for row, divisor in zip(rows, [*divisors, 1])]


@cache
def _input_matrix(count: int) -> Matrix:
    points, rows = finite_points(count), []
    for own in [*points, None]:
        row = [_ONE] + [_ZERO] * (count - 1)
        for root in (point for point in points if point != own):
            row = [lower - root * entry for lower, entry in zip([_ZERO, *row], row)]
        rows.append(row)
    return rows


def _combination(factors: Sequence[Fraction | int], values: Sequence[Vec]) -> Vec:
    """The sum of the products. It starts with a factor of 1, if any, which needs no multiply."""
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * float(factor)
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor == 1 else total - value
        else:
            total = total.copy()
            total.add_product(value, float(factor))
    return total
