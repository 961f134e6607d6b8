"""The orthonormal DCT-II of a power-of-two size, as a list of plane rotations.

A DCT-II splits into a DCT-II of sums and a DCT-IV of differences, and a DCT-IV into two DCT-II of
half the size. Every factor is orthogonal, so rounding errors do not grow. Size 64 takes 228
rotations, a quarter of the multiplications of its matrix.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

_BUTTERFLY = math.sqrt(0.5) * np.array([[1.0, 1.0], [1.0, -1.0]])


class Rotations(NamedTuple):
    """Put input j at `places[j]`, then multiply each pair of places by its 2 x 2 matrix in turn."""

    places: ndarray
    pairs: ndarray
    matrices: ndarray


@cache
def rotations(size: int) -> Rotations:
    plan = _Plan()
    places = np.argsort(plan.dct2(list(range(size)))).astype(np.uint32)
    return Rotations(places, places[plan.pairs], np.array(plan.matrices, np.float32))


class _Plan:
    """Each transform works in place on some rows, and returns them in order of frequency."""

    def __init__(self) -> None:
        self.pairs: list[tuple[int, int]] = []
        self.matrices: list[ndarray] = []

    def dct2(self, rows: list[int]) -> list[int]:
        if len(rows) == 1:
            return rows
        front, back = _fold(rows)
        for pair in zip(front, back, strict=True):
            self._rotate(pair, _BUTTERFLY)
        return [row for pair in zip(self.dct2(front), self.dct4(back), strict=True) for row in pair]

    def dct4(self, rows: list[int]) -> list[int]:
        if len(rows) == 1:
            return rows
        front, back = _fold(rows)
        for k, pair in enumerate(zip(front, back, strict=True)):
            angle, sign = (2 * k + 1) * math.pi / (4 * len(rows)), (-1) ** k
            cos, sin = math.cos(angle), math.sin(angle)
            self._rotate(pair, np.array([[cos, sin], [sign * sin, -sign * cos]]))
        (first, *rising), (last, *falling) = self.dct2(front), self.dct2(back)
        middle = list(zip(rising, reversed(falling), strict=True))
        for pair in middle:
            self._rotate(pair, _BUTTERFLY)
        return [first, *(row for pair in middle for row in pair), last]

    def _rotate(self, pair: tuple[int, int], matrix: ndarray) -> None:
        self.pairs.append(pair)
        self.matrices.append(matrix)


def _fold(rows: list[int]) -> tuple[list[int], list[int]]:
    half = len(rows) // 2
    return rows[:half], rows[::-1][:half]
