"""DeMo's selection and average, for one shard."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, singledispatch

import numpy as np
import scipy.fft

from reference.low_bit import arrives, is_elementwise, keeps_error
from reference.options import Basis, DeMo, Matrices, Wire, WireName
from reference.randomness import gaussian
from reference.wire import Array


@dataclass(frozen=True)
class Block:
    """Where a block lies in the shard's matrices, one below another, and its axes' bases."""

    rows: slice
    columns: slice
    B_h: Array
    B_w: Array


# Takes a block's coefficients on every replica and topk; gives 1 where one is kept, else 0.
Choose = Callable[[Array, int, Block], Array]


def as_cut(scheme: DeMo, view: Matrices) -> Matrices:
    """The matrices that are cut into blocks."""
    return (1, 1, math.prod(view)) if scheme.flat else view


def one_below_another(X: Array, scheme: DeMo, view: Matrices) -> Array:
    """Every replica's shard, in the shape that a `Block` indexes."""
    count, a, b = as_cut(scheme, view)
    return X.reshape(len(X), count * a, b)


@lru_cache(maxsize=256)
def basis(kind: Basis, d: int, t: int) -> Array:
    if kind == "identity" or d == 1:
        return np.eye(d)
    if kind == "dct":
        return np.asarray(scipy.fft.dct(np.eye(d), type=2, norm="ortho", axis=0))
    Q, R = np.linalg.qr(gaussian(d, d, "basis", t, d))
    return np.asarray(Q * np.sign(np.diag(R)))


def blocks(scheme: DeMo, view: Matrices, t: int) -> Iterator[Block]:
    """A shard's blocks, in the order of a message."""
    (count, a, b), c = as_cut(scheme, view), scheme.chunk
    corners = [(top, left) for top in range(0, a, c) for left in range(0, b, c)]
    corners.sort(key=lambda at: (at[0] + c > a, at[1] + c > b))
    for j, (top, left) in itertools.product(range(count), corners):
        h, w = min(c, a - top), min(c, b - left)
        B_h, B_w = basis(scheme.basis, h, t), basis(scheme.basis, w, t)
        yield Block(slice(j * a + top, j * a + top + h), slice(left, left + w), B_h, B_w)


@singledispatch
def transform(X: Array, block: Block) -> Array:
    return block.B_h @ X @ block.B_w.T


@singledispatch
def inverse(C: Array, block: Block) -> Array:
    return block.B_h.T @ C @ block.B_w


def largest(C: Array, topk: int, block: Block | None = None) -> Array:
    """1 at each replica's `topk` coefficients of largest magnitude; ties go to the lowest index.

    >>> largest(np.array([[2.0, -2.0, 2.0, 0.0]]), 2).tolist()
    [[1.0, 1.0, 0.0, 0.0]]
    """
    kept = np.zeros(C.shape)
    for r in range(len(C)):
        kept[r].flat[np.argsort(-np.abs(C[r]), axis=None, kind="stable")[:topk]] = 1
    return kept


def _rounded(Cs: list[Array], choices: list[Array], wire: Wire | WireName) -> list[Array]:
    """What arrives of the kept coefficients. A coding wire takes them all as one message."""
    if is_elementwise(wire):
        return [arrives(C, wire) for C in Cs]
    rounded = [np.zeros_like(C) for C in Cs]
    for r in range(len(Cs[0])):
        masks = [kept[r] > 0 for kept in choices]
        message = np.concatenate([C[r][mask] for C, mask in zip(Cs, masks, strict=True)])
        (arrived,) = arrives(message[None], wire)
        for C, mask in zip(rounded, masks, strict=True):
            C[r, mask], arrived = arrived[: mask.sum()], arrived[mask.sum() :]
    return rounded


def exchange(
    scheme: DeMo, momentum: Array, t: int, view: Matrices, choose: Choose
) -> tuple[Array, Array]:
    """Each replica's selection q, and their average Q through the wire."""
    R, M = len(momentum), one_below_another(momentum, scheme, view)
    q, Q = np.zeros_like(M), np.zeros_like(M)
    cut = list(blocks(scheme, view, t))
    Cs = [transform(M[:, block.rows, block.columns], block) for block in cut]
    choices = [choose(C, scheme.topk, block) for C, block in zip(Cs, cut, strict=True)]
    rounded = _rounded(Cs, choices, scheme.wire)
    for block, C, kept, arrived in zip(cut, Cs, choices, rounded, strict=True):
        leaves = arrived if keeps_error(scheme.wire) else C
        q[:, block.rows, block.columns] = inverse(np.where(kept, leaves, 0.0), block)

        received = np.where(kept, arrived, 0.0).sum(axis=0)
        senders = np.maximum(kept.sum(axis=0), 1) if scheme.average == "senders" else R
        Q[:, block.rows, block.columns] = inverse(received / senders, block)
    return q.reshape(momentum.shape), Q.reshape(momentum.shape)
