"""Top-k where rounding error could change the ranking.

A near tie is not skipped. The implementation's new momentum shows which side it took; that choice
is checked to be one that float32 could rightly make, and the oracle then follows it.
"""

import numpy as np

from reference.conformance.rounding.interval import Interval
from reference.demo import largest


def admissible(
    C: Interval, topk: int, left: Interval, alpha: float | None, twins_tie: bool
) -> Interval:
    """For each block's coefficients C: 1 if kept, 0 if not, and [0, 1] if nothing can tell.

    `left` is what the implementation's momentum holds of C afterwards. A kept one has lost the
    share `alpha`, or with None any amount. With `twins_tie`, equal intervals are an exact tie,
    since they come from equal inputs through the same arithmetic.
    """
    if C.lo[0].size <= topk:
        return Interval.exactly(np.ones(C.shape))
    size = abs(C).reshape(len(C), -1)
    kept = Interval.exactly(largest(size.middle, topk))
    weakest = np.where(kept.lo, size.lo, np.inf).min(axis=1)
    strongest_rival = np.where(kept.lo, -np.inf, size.hi).max(axis=1)
    for r in np.flatnonzero((weakest <= strongest_rival) & size.radius.any(axis=1)):
        rivals = np.flatnonzero(size.hi[r] >= weakest[r])  # The others cannot be kept.
        own, seen = C[r].reshape(-1)[rivals], left[r].reshape(-1)[rivals]
        looks_dropped = seen.overlaps(own)
        looks_kept = seen.overlaps(seen if alpha is None else own - alpha * own)
        choice = _follow(
            _beats(size[r, rivals], twins_tie),
            topk,
            looks_kept & ~looks_dropped,
            looks_dropped & ~looks_kept,
        )
        if choice is not None:  # Otherwise the oracle's own choice stands, and will not match.
            kept[r, rivals] = choice
    return kept.reshape(C.shape)


def _beats(size: Interval, twins_tie: bool) -> np.ndarray:
    """Whether the row's coefficient must rank above the column's."""
    row, column = size[:, None], size[None, :]
    at_least = row.lo >= column.hi
    if twins_tie:
        at_least |= (row.lo == column.lo) & (row.hi == column.hi)
    return (row.lo > column.hi) | np.triu(at_least, k=1)


def _follow(beats: np.ndarray, topk: int, kept: np.ndarray, dropped: np.ndarray) -> Interval | None:
    """All that follows from the ranking and the evidence; None if they contradict each other."""
    n = len(beats)
    kept = kept | (beats.sum(axis=1) >= n - topk)
    dropped = dropped | (beats.sum(axis=0) >= topk)
    kept, dropped = kept | beats[:, kept].any(axis=1), dropped | beats[dropped].any(axis=0)
    if (kept & dropped).any() or not kept.sum() <= topk <= n - dropped.sum():
        return None
    if kept.sum() == topk:
        dropped = ~kept
    elif dropped.sum() == n - topk:
        kept = ~dropped
    return Interval(1.0 * kept, 1.0 * ~dropped)
