"""Bounds for the oracle's steps that are not elementwise, registered in their place.

Following each of their operations with intervals would be sound but uselessly wide, or would
assume an order that the specification leaves free.
"""

import itertools
import math
from typing import Any

import numpy as np

from reference import demo, powersgd, rules, wire
from reference.conformance.rounding.interval import SLACK, UNIT, Interval
from reference.options import Wire
from reference.wire import Array


@wire.nearest.register
def _nearest(v: Interval, to: Wire) -> Interval:
    return v.map(lambda end: wire.nearest(end, to))


def _sums_in_every_order(terms: list[Array], to: Wire) -> list[Array]:
    if len(terms) == 1:
        return terms
    return [
        total
        for j, k in itertools.combinations(range(len(terms)), 2)
        for total in _sums_in_every_order(
            [*terms[:j], *terms[j + 1 : k], *terms[k + 1 :], wire.nearest(terms[j] + terms[k], to)],
            to,
        )
    ]


@wire.all_reduce.register
def _all_reduce(v: Interval, to: Wire) -> Interval:
    if to == "fp32":
        return v.sum(axis=0)
    if len(v) <= 4:
        lo, hi = _sums_in_every_order(list(v.lo), to), _sums_in_every_order(list(v.hi), to)
        return Interval(np.min(lo, axis=0), np.max(hi, axis=0))
    additions = np.maximum(np.count_nonzero(v.magnitude, axis=0) - 1, 0)
    growth = (1 + 2.0 ** -wire.SIGNIFICANT_BITS[to]) ** additions - 1
    return v.map(lambda end: end.sum(axis=0)).widened(growth * v.magnitude.sum(axis=0))


def transform_error(h: int, w: int) -> float:
    """The relative error, in the Frobenius norm, of a float32 transform of an h x w block.

    A product with an orthogonal d x d matrix B errs by at most (d + 2) u |B| |X| in each element,
    B's own rounding included, and the norm of |B| is at most √d.
    """
    return UNIT * ((h + 2) * math.sqrt(h) + (w + 2) * math.sqrt(w))


def _frobenius(X: Array) -> Array:
    return np.sqrt(np.square(X).sum(axis=(-2, -1), keepdims=True))


def _is_identity(block: demo.Block) -> bool:
    return all(np.array_equal(B, np.eye(len(B))) for B in (block.B_h, block.B_w))


@demo.transform.register
def _transform(X: Interval, block: demo.Block) -> Interval:
    """An orthogonal map keeps the norm of an error, which bounds each coefficient's share."""
    if _is_identity(block):
        return X
    rounding = transform_error(*X.shape[-2:]) * _frobenius(X.magnitude)
    return Interval.around(demo.transform(X.middle, block), _frobenius(X.radius) + rounding)


@demo.inverse.register
def _inverse(C: Interval, block: demo.Block) -> Interval:
    """Few coefficients are kept, so following each one's error is usually the tighter bound."""
    if _is_identity(block):
        return C
    inherited = np.minimum(_frobenius(C.radius), abs(block.B_h).T @ C.radius @ abs(block.B_w))
    rounding = transform_error(*C.shape[-2:]) * _frobenius(C.magnitude)
    return Interval.around(demo.inverse(C.middle, block), inherited + rounding)


def _amplification(X: Array, δ: float) -> float:
    """By how much one Newton-Schulz step can multiply an error of Frobenius norm δ in X.

    The step applies an odd polynomial p to the eigenvalues of [[0, X], [Xᵀ, 0]]. So it is
    Lipschitz with the largest |p(y) - p(z)| / |y - z| over the eigenvalues y of the true matrix
    and z of the perturbed one, each of which is within δ of some y.
    """
    a, b, c = rules.NEWTON_SCHULZ
    σ = np.linalg.svd(X, compute_uv=False)
    z = np.concatenate([σ, -σ, [0.0] * (X.shape[0] != X.shape[1])])
    y = z[:, None]
    slopes = a + b * (y**2 + y * z + z**2) + c * sum(y**n * z ** (4 - n) for n in range(5))
    reach = σ[0] + δ
    curvature = max(9.3, 6 * b * reach + 20 * c * reach**3)  # |p''| has a local peak of 9.27.
    return float(np.abs(slopes).max() + δ * curvature / 2)


@rules.newton_schulz.register
def _newton_schulz(U: Interval, steps: int) -> Interval:
    if not U.magnitude.any():
        return U
    size, doubt = float(np.linalg.norm(U.middle)), float(np.linalg.norm(U.radius))
    X = U.middle / (size + 1e-7)
    δ = doubt / (max(size - doubt, 0) + 1e-7) + (X.size / 2 + 4) * UNIT * float(np.linalg.norm(X))
    for _ in range(steps):
        if δ > 0.5:  # Still, no singular value can pass the polynomial's peak of 1.203.
            return Interval.around(np.zeros_like(X), 1.21)
        point: Any = Interval.exactly(X)
        image: Any = rules.iterate(point)
        rounding = float(np.linalg.norm(image.radius)) * (1 + δ) ** 5
        X, δ = rules.iterate(X), _amplification(X, δ) * δ + rounding
    return Interval.around(X, δ)


@powersgd.normalise.register(Interval)
def _normalise(columns: Any, floor: Any, otherwise: Any) -> Any:
    """However small the norm may be, no element of a unit vector exceeds 1."""
    length = powersgd.norm(columns)
    return np.where(length > floor, wire.clamp(columns / length, 1 + SLACK), otherwise)
