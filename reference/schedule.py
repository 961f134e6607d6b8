"""When a local-step scheme does what, for one tensor."""

import math
from dataclasses import dataclass, replace
from typing import cast

from reference.options import Local, MuLoCo, Period, Rule, Scheme, Setup, Tensor, WireName


def half_life(β: float) -> int:
    """The period derived from a decay.

    >>> half_life(0.95), half_life(0.999)
    (14, 693)
    """
    return max(1, math.floor(math.log(0.5) / math.log(β) + 0.5)) if β > 0 else 1


def settled(tensor: Tensor) -> Scheme:
    """Its scheme, with MuLoCo's choice made."""
    if isinstance(tensor.scheme, MuLoCo) and tensor.scheme.hidden is None:
        return replace(tensor.scheme, hidden=sum(side > 1 for side in tensor.shape) > 1)
    return tensor.scheme


def fragment(setup: Setup, i: int, F: int) -> int:
    """The fragment that tensor i is dealt to."""
    tensors = setup.tensors
    peers = [j for j, tensor in enumerate(tensors) if settled(tensor) == settled(tensors[i])]
    elements = [0] * F
    dealt = {}
    for j in sorted(peers, key=lambda j: (-tensors[j].size, j)):
        dealt[j] = elements.index(min(elements))
        elements[dealt[j]] += tensors[j].size
    return dealt[i]


@dataclass(frozen=True)
class Schedule:
    """A scheme's calendar, for the fragment with this offset."""

    scheme: Local
    offset: int

    @classmethod
    def of(cls, setup: Setup, i: int) -> "Schedule":
        scheme = cast(Local, settled(setup.tensors[i]))
        F = scheme.fragments
        return cls(scheme, fragment(setup, i, F) * scheme.period // F)

    @property
    def inner(self) -> tuple[Rule, float]:
        """The inner rule, and the factor on its rate."""
        if isinstance(self.scheme, MuLoCo) and not self.scheme.hidden:
            return self.scheme.rest, self.scheme.rest_lr_factor
        return self.scheme.inner, 1.0

    @property
    def state_periods(self) -> dict[str, Period]:
        """Each inner state's period: a number, "never" or "reset"."""
        (first, others), decays = self.scheme.default_state_periods(), self.inner[0].decays
        given = self.scheme.state_periods or (first, *[others] * len(decays))
        return {
            f"inner.{name}": half_life(β) if period == "half-life" else period
            for (name, β), period in zip(decays.items(), given, strict=False)
        }

    @property
    def state_wire(self) -> WireName:
        return "fp32" if self.scheme.wire == "fp32" else "bf16"

    @property
    def cycle(self) -> int:
        """The number of steps after which the calendar repeats."""
        periods = [K for K in self.state_periods.values() if isinstance(K, int)]
        return math.lcm(self.scheme.period, *periods)

    def clock(self, t: int) -> int:
        """The clock of the synchronisation in step t."""
        return t if self.scheme.order == "before" else t + 1

    def is_due(self, c: int, K: Period) -> bool:
        return isinstance(K, int) and c > 0 and (c - self.offset) % K == 0

    def is_turn(self, c: int) -> bool:
        return self.is_due(c, self.scheme.period)

    def round(self, c: int) -> int:
        return (c - 1) // self.scheme.period

    def age(self, name: str, t: int) -> int:
        """How often the inner rule has run, before step t's, since a state was last zeroed."""
        if self.state_periods.get(name) != "reset":
            return t
        return min(t, (t - self.offset) % self.scheme.period)
