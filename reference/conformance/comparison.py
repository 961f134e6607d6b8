"""Hold each step of an implementation against the oracle's step from the same state."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from reference import oracle
from reference.conformance.adapter import Adapter, offers, place, with_lrs
from reference.conformance.cases import Case
from reference.conformance.rounding import SLACK, Coefficients, Interval, Undecided, Unsupported
from reference.conformance.rounding.interval import lift
from reference.conformance.run import ConformanceError, NotApplicable, Run, Tally
from reference.options import Rule, Scheme, Setup, Wire
from reference.payload import has_closed_form, payload_bytes

# An element counts as excused if it may stray by more than this share of its array's scale.
EXCUSED_ABOVE = 2.0**-10

Bounds = list[dict[str, Interval]]


def is_specified(setup: Setup) -> bool:
    """Whether the oracle knows every part of every scheme, or has been given its twin."""

    def is_known(part: Any) -> bool:
        options = (getattr(part, field.name) for field in fields(part))
        return all(
            isinstance(o, Rule | Wire | Scheme) and is_known(o) for o in options if is_dataclass(o)
        )

    return all(isinstance(t.scheme, Scheme) and is_known(t.scheme) for t in setup.tensors)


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
        try:
            with np.errstate(all="ignore"):
                bounds = self._bounds(t, before, self.seen, gradients)
        except Undecided:
            raise NotApplicable from None
        except Unsupported as error:
            raise ConformanceError(f"a twin cannot be run on intervals: {error}") from error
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
        is_known = all(has_closed_form(tensor.scheme) for tensor in self.setup.tensors)
        return (
            np.array(adapter.payload_bytes())
            if is_known and offers(adapter, "payload_bytes")
            else None
        )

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
        held = [Coefficients(self.setup, i, before[i], after[i]) for i in range(len(before))]
        given: Any = [[g if g is None else Interval.exactly(g) for g in rank] for rank in gradients]
        for i, tensor in enumerate(self.setup.tensors):
            if given[0][i] is None:  # One interval among the ranks makes their mean an interval.
                given[0][i] = Interval.exactly(np.zeros(tensor.shape))

        setup = with_lrs(self.setup, self.run.case.lrs(t))
        start: Any = [own.start() for own in held]
        bounds: Any = oracle.step(setup, t, start, given, lambda i, rows: held[i].chooser(rows))
        lifted = ({name: lift(bound) for name, bound in own.items()} for own in bounds)
        return [own.end(found) for own, found in zip(held, lifted, strict=True)]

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
                if name in self.run.promises[i].unsent:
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
