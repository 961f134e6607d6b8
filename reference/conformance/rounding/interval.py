"""Arrays of intervals that hold every result which float32 arithmetic could rightly give.

Each operation of the specification may cost four roundings, relative to the size of its operands.
That admits the usual rearrangements: `lerp`, fused multiply-add, x·(1 - lr·decay). An operation
that float32 does exactly costs nothing, so exact zeros and exact ties stay exact.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from reference.wire import Array

UNIT = 2.0**-24  # The relative error of one float32 rounding.
SLACK = 4 * UNIT
UNDERFLOW = 2.0**-126
# Integers this short add exactly in any order, with room to spare for a rearrangement.
EXACT_BITS = 20


class Interval(NDArrayOperatorsMixin):
    """An array whose elements are each known to lie between `lo` and `hi`.

    >>> exact = 0.5 * Interval.exactly([2.0, 3.0]) - 1
    >>> exact.lo.tolist(), exact.hi.tolist()
    ([0.0, 0.5], [0.0, 0.5])
    >>> doubtful = np.sign(0.1 * Interval.exactly(10.0) - 1)
    >>> float(doubtful.lo), float(doubtful.hi)
    (-1.0, 1.0)
    """

    __slots__ = ("hi", "lo")

    def __init__(self, lo: Array, hi: Array) -> None:
        self.lo, self.hi = lo, hi

    @classmethod
    def exactly(cls, values: Any) -> Interval:
        return cls(np.array(values, dtype=np.float64), np.array(values, dtype=np.float64))

    @classmethod
    def around(cls, middle: Array, radius: Array | float) -> Interval:
        return cls(middle - radius, middle + radius)

    @property
    def middle(self) -> Array:
        return (self.lo + self.hi) / 2

    @property
    def radius(self) -> Array:
        return (self.hi - self.lo) / 2

    @property
    def magnitude(self) -> Array:
        return np.maximum(-self.lo, self.hi)

    def widened(self, by: Array | float) -> Interval:
        return Interval(self.lo - by, self.hi + by)

    def overlaps(self, other: Interval) -> np.ndarray:
        return (self.lo <= other.hi) & (other.lo <= self.hi)

    def map(self, function: Callable[[Array], Array]) -> Interval:
        """Apply a function that only moves elements about, or that is exact and never falls."""
        return Interval(function(self.lo), function(self.hi))

    # What follows is as much of NumPy's interface as the oracle uses.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lo.shape

    @property
    def ndim(self) -> int:
        return self.lo.ndim

    @property
    def T(self) -> Interval:
        return self.map(np.transpose)

    def __len__(self) -> int:
        return len(self.lo)

    def __iter__(self) -> Iterator[Interval]:
        return map(Interval, self.lo, self.hi)

    def __getitem__(self, key: Any) -> Interval:
        return Interval(self.lo[key], self.hi[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        value = lift(value)
        self.lo[key], self.hi[key] = value.lo, value.hi

    def copy(self) -> Interval:
        return self.map(np.copy)

    def reshape(self, *shape: Any) -> Interval:
        return self.map(lambda end: end.reshape(*shape))

    def swapaxes(self, first: int, second: int) -> Interval:
        return self.map(lambda end: end.swapaxes(first, second))

    def sum(self, axis: int, keepdims: bool = False) -> Interval:
        """The sum in float32, in any order."""
        lo, hi = np.moveaxis(self.lo, axis, 0), np.moveaxis(self.hi, axis, 0)
        total = Interval(lo.sum(axis=0) - _sum_error(lo), hi.sum(axis=0) + _sum_error(hi))
        return total.map(lambda end: np.expand_dims(end, axis)) if keepdims else total

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in _UFUNCS:
            return NotImplemented
        return _UFUNCS[ufunc](*map(lift, inputs))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        first, *rest = arguments
        if function is np.where:
            return _where(*map(lift, arguments))
        if function in (np.zeros_like, np.broadcast_to):
            return self.map(lambda end: function(end, *rest, **options))
        if function in (np.stack, np.concatenate):
            los, his = zip(*((part.lo, part.hi) for part in map(lift, first)), strict=True)
            return Interval(function(los, *rest, **options), function(his, *rest, **options))
        return NotImplemented


def lift(value: Any) -> Interval:
    """A constant as an interval: an implementation may round it to float32."""
    if isinstance(value, Interval):
        return value
    return _constant(value) if isinstance(value, int | float) else _rounded(value, value, UNIT)


@lru_cache(maxsize=256)
def _constant(value: float) -> Interval:
    return _rounded(value, value, UNIT)


def _rounded(lo: Any, hi: Any, slack: float = SLACK) -> Interval:
    """Widen each end, unless it is a float32: rounding never crosses one of those."""
    lo, hi = np.asarray(lo, dtype=np.float64), np.asarray(hi, dtype=np.float64)
    return Interval(
        np.where(lo.astype(np.float32) == lo, lo, lo - (slack * np.abs(lo) + UNDERFLOW)),
        np.where(hi.astype(np.float32) == hi, hi, hi + (slack * np.abs(hi) + UNDERFLOW)),
    )


def _sum_error(terms: Array | Sequence[Array]) -> Array:
    """The error of adding up `terms` in any order: (n - 1) roundings of Σ|term|, or none."""
    terms = np.asarray(terms)
    size, count = np.abs(terms).sum(axis=0), (terms != 0).sum(axis=0)
    integers = np.ldexp(terms, EXACT_BITS - np.frexp(size)[1])
    exact = (np.rint(integers) == integers).all(axis=0)
    exact |= count <= 1 + (terms.sum(axis=0) == 0)
    return np.where(exact, 0.0, (count + 2) * UNIT * size)


def _add(a: Interval, b: Interval) -> Interval:
    terms = np.empty((2, 2, *np.broadcast(a.lo, b.lo).shape))
    terms[0, 0], terms[0, 1], terms[1, 0], terms[1, 1] = a.lo, a.hi, b.lo, b.hi
    error = _sum_error(terms)
    return Interval(a.lo + b.lo - error[0], a.hi + b.hi + error[1])


def _multiply(a: Interval, b: Interval) -> Interval:
    corners = np.array([a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi])
    return _rounded(corners.min(axis=0), corners.max(axis=0))


def _divide(a: Interval, b: Interval) -> Interval:
    """The oracle's divisors are all positive. An implementation may multiply by 1 / b."""
    return _multiply(a, _rounded(1 / np.maximum(b.hi, 1e-100), 1 / np.maximum(b.lo, 1e-100), UNIT))


def _absolute(a: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(a.lo, -a.hi), 0), a.magnitude)


def _matmul(a: Interval, b: Interval) -> Interval:
    """A dot product of n terms, in any order, errs by at most n roundings of Σ|aⱼ bⱼ|."""
    size = a.magnitude @ b.magnitude
    inherited = a.radius @ b.magnitude + np.abs(a.middle) @ b.radius
    rounding = (a.shape[-1] + 2) * (UNIT * size + UNDERFLOW * (size > 0))
    return Interval.around(a.middle @ b.middle, inherited + rounding)


def _where(condition: Interval, a: Interval, b: Interval) -> Interval:
    """Where the condition may be either 0 or 1, the result spans both outcomes."""
    may, must = condition.hi > 0, condition.lo > 0
    return Interval(
        np.minimum(np.where(may, a.lo, b.lo), np.where(must, a.lo, b.lo)),
        np.maximum(np.where(may, a.hi, b.hi), np.where(must, a.hi, b.hi)),
    )


_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: _add,
    np.subtract: lambda a, b: _add(a, Interval(-b.hi, -b.lo)),
    np.multiply: _multiply,
    np.divide: _divide,
    np.matmul: _matmul,
    np.absolute: _absolute,
    np.square: lambda a: _rounded(_absolute(a).lo ** 2, a.magnitude**2),
    np.sqrt: lambda a: _rounded(np.sqrt(np.maximum(a.lo, 0)), np.sqrt(np.maximum(a.hi, 0))),
    np.sign: lambda a: a.map(np.sign),
    np.maximum: lambda a, b: Interval(np.maximum(a.lo, b.lo), np.maximum(a.hi, b.hi)),
    np.minimum: lambda a, b: Interval(np.minimum(a.lo, b.lo), np.minimum(a.hi, b.hi)),
    np.greater: lambda a, b: Interval(1.0 * (a.lo > b.hi), 1.0 * (a.hi > b.lo)),
    np.isfinite: lambda a: np.isfinite(a.lo) & np.isfinite(a.hi),
}
