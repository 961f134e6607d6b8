"""Hold each step of an implementation against the oracle's step from the same state."""

from typing import Any

import numpy as np

from reference import demo, oracle
from reference.conformance.adapter import Adapter, offers, place, with_lrs
from reference.conformance.cases import Case
from reference.conformance.rounding import SLACK, Interval, admissible, transform_error
from reference.conformance.run import ConformanceError, NotApplicable, Run, Tally
from reference.options import DeMo, Local, Scheme, Setup, Tensor
from reference.payload import payload_bytes
from reference.wire import Array

# An element counts as excused if it may stray by more than this share of its array's scale.
EXCUSED_ABOVE = 2.0**-10

Bounds = list[dict[str, Interval]]


def is_specified(setup: Setup) -> bool:
    """Whether the oracle knows every scheme of a setup."""
    schemes = [tensor.scheme for tensor in setup.tensors]
    schemes += [s.compress for s in schemes if isinstance(s, Local) and s.compress is not None]
    return all(isinstance(scheme, Scheme) for scheme in schemes)


def _demo_of(tensor: Tensor) -> DeMo | None:
    scheme = tensor.scheme.compress if isinstance(tensor.scheme, Local) else tensor.scheme
    return scheme if isinstance(scheme, DeMo) else None


def _conversion_error(tensor: Tensor) -> float:
    """The relative error in a momentum that is held as coefficients and reported as elements."""
    scheme = _demo_of(tensor)
    if scheme is None or scheme.basis == "identity":
        return 0.0
    a, b = demo.as_matrix(tensor.shape, scheme.flat)
    return transform_error(min(a, scheme.chunk), min(b, scheme.chunk))


class Comparison:
    """Takes a run's steps, and raises at the first element that rounding cannot explain."""

    def __init__(self, run: Run, tally: Tally) -> None:
        self.run, self.setup, self.tally = run, run.setup, tally
        self.initial = oracle.initial_state(run.setup, run.case.weights())
        self.seen, self.sent = self._reported(), self._sent()
        self._expect([{k: Interval.exactly(v) for k, v in own.items()} for own in self.initial])

    def step(self) -> None:
        run, t = self.run, self.run.steps
        before, sent = self.seen, self.sent
        gradients = run.step()
        self.seen, self.sent = self._reported(), self._sent()
        with np.errstate(invalid="ignore", over="ignore"):
            bounds = self._bounds(t, before, self.seen, gradients)
        self._expect(bounds)
        self._count(before, bounds, gradients)
        if sent is not None:
            counted = self.sent - sent
            for rank, expected in enumerate(payload_bytes(self.setup, t)):
                if counted[rank] != expected:
                    raise ConformanceError(
                        f"{run.where(rank)}, payload bytes: "
                        f"expected {expected}, actual {counted[rank]}"
                    )

    def _sent(self) -> Any:
        adapter = self.run.adapter
        return np.array(adapter.payload_bytes()) if offers(adapter, "payload_bytes") else None

    def _reported(self) -> Bounds:
        """The implementation's state in the oracle's layout. A scalar spans its shards' copies."""
        state: Bounds = []
        for i, own in enumerate(self.initial):
            state.append({})
            for name, initial in own.items():
                lo, hi = np.full_like(initial, np.inf), np.full_like(initial, -np.inf)
                for rank, shards in enumerate(self.run.state):
                    at = place(self.setup, rank, i, name)
                    shard = shards[i].get(name, initial[at])
                    if shard.size != initial[at].size:
                        self.run.expect("", rank, i, name, initial[at])
                    shard = shard.reshape(initial[at].shape)
                    lo[at], hi[at] = np.minimum(lo[at], shard), np.maximum(hi[at], shard)
                state[i][name] = Interval(lo, hi)
        return state

    def _bounds(self, t: int, before: Bounds, after: Bounds, gradients: oracle.Gradients) -> Bounds:
        def chooser(i: int, rows: slice) -> Any:
            tensor = self.setup.tensors[i]
            scheme = _demo_of(tensor)
            if scheme is None:
                return demo.largest
            left: Any = after[i]["momentum"][:, rows]
            left = left.reshape(len(left), *demo.as_matrix(left.shape[1:], scheme.flat))
            # An inner step, or a sum of three gradients, may treat equal inputs unequally.
            twins_tie = scheme.basis == "identity" and scheme is tensor.scheme
            twins_tie &= self.setup.shards <= 2

            def choose(C: Interval, topk: int, block: demo.Block) -> Interval:
                seen: Any = demo.transform(left[:, block.rows, block.columns], block)
                return admissible(C, topk, seen, scheme.alpha, twins_tie)

            return choose

        start: Any = [dict(own) for own in before]
        for own, tensor in zip(start, self.setup.tensors, strict=True):
            if error := _conversion_error(tensor):
                own["momentum"] = own["momentum"].widened(error * own["momentum"].magnitude)
        given: Any = [[g if g is None else Interval.exactly(g) for g in rank] for rank in gradients]
        for i, tensor in enumerate(self.setup.tensors):
            if given[0][i] is None:  # One interval among the ranks makes their mean an interval.
                given[0][i] = Interval.exactly(np.zeros(tensor.shape))

        bounds: Any = oracle.step(
            with_lrs(self.setup, self.run.case.lrs(t)), t, start, given, chooser
        )
        for i, own in enumerate(bounds):
            if error := _conversion_error(self.setup.tensors[i]):
                # Converting coefficients errs in a block's norm, so its elements share one budget.
                bound, seen = own["momentum"], after[i]["momentum"]
                size = before[i]["momentum"].magnitude + bound.magnitude
                budget = 3 * error * self._block_norms(i, size)
                excess = np.maximum(bound.lo - seen.lo, seen.hi - bound.hi).clip(min=0)
                excess = np.nan_to_num(excess, posinf=0)
                spent = np.maximum(self._block_norms(i, excess), budget)
                own["momentum"] = bound.widened(excess * budget / np.where(spent > 0, spent, 1))
        return bounds

    def _block_norms(self, i: int, size: Array) -> Array:
        """At each element, the norm of its block."""
        tensor, norms = self.setup.tensors[i], np.zeros_like(size)
        scheme = _demo_of(tensor)
        assert scheme is not None
        for rows in tensor.rows(self.setup.shards):
            shard = size[:, rows]
            matrix = shard.reshape(len(size), *demo.as_matrix(shard.shape[1:], scheme.flat)).copy()
            for block in demo.blocks(scheme, shard.shape[1:], 0):
                part = matrix[:, block.rows, block.columns]
                part[...] = np.linalg.norm(part, axis=(1, 2), keepdims=True)
            norms[:, rows] = matrix.reshape(shard.shape)
        return norms

    def _expect(self, bounds: Bounds) -> None:
        for i, own in enumerate(bounds):
            for name in sorted(own, key=lambda name: name == "x"):  # Causes before their effect.
                allowed = own[name].widened(SLACK * own[name].magnitude)
                seen = self.seen[i][name]
                if not ((allowed.lo <= seen.lo) & (seen.hi <= allowed.hi)).all():
                    self._blame(i, name, allowed)

    def _blame(self, i: int, name: str, allowed: Interval) -> None:
        for rank in range(self.setup.ranks):
            at = place(self.setup, rank, i, name)
            shard, initial = allowed[at], self.initial[i][name][at]
            untouched = Interval.exactly(initial).overlaps(shard).all()
            if name in self.run.state[rank][i] or not untouched:
                self.run.expect("differ from the oracle", rank, i, name, shard.middle, shard.radius)

    def _count(self, before: Bounds, bounds: Bounds, gradients: oracle.Gradients) -> None:
        for i, own in enumerate(bounds):
            finite = [
                np.nan_to_num(g, posinf=0) for rank in gradients if (g := rank[i]) is not None
            ]
            for name, bound in own.items():
                sizes = [abs(bound).lo, before[i][name].magnitude]
                if name in ("momentum", "error"):  # What is left when all was sent is only noise.
                    sizes += finite
                scale = max(np.abs(size).max(initial=0) for size in sizes)
                self.tally.compared += bound.lo.size
                self.tally.excused += int((bound.radius > EXCUSED_ABOVE * scale).sum())


def matches_oracle(adapter: Adapter, case: Case, tally: Tally) -> None:
    """Weights, state and counted bytes are the oracle's, at every step."""
    if not is_specified(case.setup):
        raise NotApplicable
    comparison = Comparison(Run(adapter, case), tally)
    for _ in range(case.steps):
        comparison.step()
