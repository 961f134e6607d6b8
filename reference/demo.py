"""DeMo's selection and average, for one shard."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, singledispatch

import numpy as np
import scipy.fft

from reference.options import Basis, DeMo
from reference.randomness import gaussian
from reference.wire import Array, round_to


@dataclass(frozen=True)
class Block:
    """Where a block lies in the shard's matrix, and the bases of its two axes."""

    rows: slice
    columns: slice
    B_h: Array
    B_w: Array


# Takes a block's coefficients on every replica and topk; gives 1 where one is kept, else 0.
Choose = Callable[[Array, int, Block], Array]


def as_matrix(shape: tuple[int, ...], flat: bool) -> tuple[int, int]:
    return (1, math.prod(shape)) if flat or len(shape) < 2 else (shape[0], math.prod(shape[1:]))


@lru_cache(maxsize=256)
def basis(kind: Basis, d: int, t: int) -> Array:
    if kind == "identity" or d == 1:
        return np.eye(d)
    if kind == "dct":
        return np.asarray(scipy.fft.dct(np.eye(d), type=2, norm="ortho", axis=0))
    Q, R = np.linalg.qr(gaussian(d, d, "basis", t, d))
    return np.asarray(Q * np.sign(np.diag(R)))


def blocks(scheme: DeMo, shape: tuple[int, ...], t: int) -> Iterator[Block]:
    """A shard's blocks. Their order matters only to the layout of a message."""
    a, b = as_matrix(shape, scheme.flat)
    for top in range(0, a, scheme.chunk):
        for left in range(0, b, scheme.chunk):
            h, w = min(scheme.chunk, a - top), min(scheme.chunk, b - left)
            B_h, B_w = basis(scheme.basis, h, t), basis(scheme.basis, w, t)
            yield Block(slice(top, top + h), slice(left, left + w), B_h, B_w)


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


def exchange(scheme: DeMo, momentum: Array, t: int, choose: Choose) -> tuple[Array, Array]:
    """Each replica's selection q, and their average Q through the wire."""
    R, shape = len(momentum), momentum.shape[1:]
    M = momentum.reshape(R, *as_matrix(shape, scheme.flat))
    q, Q = np.zeros_like(M), np.zeros_like(M)
    for block in blocks(scheme, shape, t):
        C = transform(M[:, block.rows, block.columns], block)
        kept = choose(C, scheme.topk, block)
        q[:, block.rows, block.columns] = inverse(np.where(kept, C, 0.0), block)

        received = np.where(kept, round_to(C, scheme.wire), 0.0).sum(axis=0)
        senders = np.maximum(kept.sum(axis=0), 1) if scheme.average == "senders" else R
        Q[:, block.rows, block.columns] = inverse(received / senders, block)
    return q.reshape(momentum.shape), Q.reshape(momentum.shape)
