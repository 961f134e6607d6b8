"""What DeMo adds to a comparison: near ties, and a momentum that may be held as coefficients."""

from typing import Any

import numpy as np

from reference import demo
from reference.conformance.rounding.bounds import transform_error
from reference.conformance.rounding.interval import Interval, Undecided
from reference.conformance.rounding.ties import admissible
from reference.low_bit import is_elementwise, keeps_error
from reference.options import DeMo, Local, Setup
from reference.wire import Array

Bounds = dict[str, Interval]


class Coefficients:
    """For tensor i, given what the implementation held before a step and after it if known."""

    def __init__(self, setup: Setup, i: int, before: Bounds, after: Bounds | None) -> None:
        self.tensor, self.shards, self.before, self.after = (
            setup.tensors[i],
            setup.shards,
            before,
            after,
        )
        scheme = self.tensor.scheme
        self.scheme: Any = scheme.compressor if isinstance(scheme, Local) else scheme
        # The relative error in a momentum that is held as coefficients and reported as elements.
        self.error = 0.0
        if isinstance(self.scheme, DeMo) and self.scheme.basis != "identity":
            _, a, b = demo.as_cut(self.scheme, self.tensor.matrices(self.tensor.rows(1)[0]))
            self.error = transform_error(min(a, self.scheme.chunk), min(b, self.scheme.chunk))

    def start(self) -> Bounds:
        if not self.error:
            return dict(self.before)
        momentum = self.before["momentum"]
        return self.before | {"momentum": momentum.widened(self.error * momentum.magnitude)}

    def chooser(self, rows: slice) -> Any:
        scheme, outer = self.scheme, self.tensor.scheme
        if not isinstance(scheme, DeMo):
            return demo.largest
        left: Any = (self.after or self.before)["momentum"][:, rows]
        left = demo.one_below_another(left, scheme, self.tensor.matrices(rows))
        # An inner step, or a sum of three gradients, may treat equal inputs unequally.
        twins_tie = scheme.basis == "identity" and scheme is outer and self.shards <= 2
        alpha = None if keeps_error(scheme.wire) else scheme.alpha

        def choose(C: Interval, topk: int, region: demo.Region) -> Interval | Array:
            seen: Any = Interval.around(np.zeros(C.shape), np.inf)
            if self.after:
                seen = demo.transform(region.cut(left), region).reshape(C.shape)
            kept = admissible(C, topk, seen, alpha, twins_tie)
            if is_elementwise(scheme.wire):
                return kept
            # A coding wire sees the whole message, so one doubtful choice puts all in doubt.
            if kept.radius.any():
                raise Undecided
            return kept.lo

        return choose

    def end(self, bounds: Bounds) -> Bounds:
        """Converting coefficients errs in a block's norm, so its elements share one budget."""
        if not self.error:
            return bounds
        bound = bounds["momentum"]
        size = self.before["momentum"].magnitude + bound.magnitude
        budget = 3 * self.error * self._block_norms(size)
        if not self.after:
            return bounds | {"momentum": bound.widened(budget)}
        seen = self.after["momentum"]
        excess = np.maximum(bound.lo - seen.lo, seen.hi - bound.hi).clip(min=0)
        excess = np.nan_to_num(excess, posinf=0)
        spent = np.maximum(self._block_norms(excess), budget)
        return bounds | {"momentum": bound.widened(excess * budget / np.where(spent > 0, spent, 1))}

    def _block_norms(self, size: Array) -> Array:
        """At each element, the norm of its block."""
        norms = np.zeros_like(size)
        for rows in self.tensor.rows(self.shards):
            shard, view = size[:, rows], self.tensor.matrices(rows)
            matrix = demo.one_below_another(shard, self.scheme, view).copy()
            for region in demo.regions(self.scheme, view, 0):
                blocks = region.cut(matrix)
                own = np.linalg.norm(blocks, axis=(2, 3), keepdims=True)
                region.put(matrix, np.broadcast_to(own, blocks.shape))
            norms[:, rows] = matrix.reshape(shard.shape)
        return norms
