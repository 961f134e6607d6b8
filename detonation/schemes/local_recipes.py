"""The published local-step methods, each a setting of `LocalSteps`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from detonation.core.checks import number, one_of, whole_number
from detonation.core.options import Range
from detonation.core.rule import Rule
from detonation.core.scheme import Scheme
from detonation.rules import SGD
from detonation.schemes.local_steps import LocalSteps, Recipe
from detonation.schemes.theory import half_life

_NESTEROV = SGD(momentum=0.9, nesterov=True)
_NAMED_PERIODS = ("never", "reset", "half-life")


@dataclass(frozen=True, kw_only=True)
class DiLoCo(LocalSteps):
    """Local steps with an outer optimizer (Douillard et al., arXiv 2311.08105).

        every `period` steps:  anchor -= outer_lr * outer(mean(anchor - x));  x = anchor

    `fragments`, `delay` and `mix` give Streaming DiLoCo (arXiv 2501.18512), and `compress` sends
    only part of anchor - x. With `eager` (arXiv 2502.12996) the mean D travels during the whole
    next round, and each replica meanwhile takes its outer step on D + (d - d_previous) / replicas,
    where d is its own anchor - x.

    >>> print(DiLoCo(period=30, eager=True, wire="int4"))
    diloco:period=30,wire=int4,eager=true
    """

    period: int = 100
    inner: Rule | str = "adamw"
    outer: Rule | str = _NESTEROV
    outer_lr: float = 0.7

    @property
    def tunable(self) -> Mapping[str, Range]:
        return {"outer_lr": Range(0.2, 3.0, "log")}

    def recipe(self) -> Recipe:
        never = ("never",) * len(self._inner_rule.decays)
        return Recipe(state_periods=never, clip=None, sync_first=False)


@dataclass(frozen=True, kw_only=True)
class DesLoc(LocalSteps):
    """Parameters and each optimizer state on a period of their own (DES-LOC, arXiv 2505.22549).

    `state_periods` has an entry for each state of `inner`: a period, "never", "reset" (zeroed when
    the parameters meet) or "half-life". One such word alone stands for every state. By default the
    first moment meets every 3 periods and any other every 6.

    >>> DesLoc(period=256).recipe().state_periods
    (768, 1536)
    >>> DesLoc(inner="adamw(betas=(0.95,0.999))", state_periods="half-life").recipe().state_periods
    (14, 693)
    """

    period: int = 32
    inner: Rule | str = "adopt"
    outer: Rule | str = "sgd"
    outer_lr: float = 1.0
    state_periods: tuple[int | str, ...] | int | str | None = None
    clip: float | None = 1.0
    order: str = "before"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("order", one_of, ("before", "after"))
        if self.clip is not None:
            self._check("clip", number, "(0, inf)")
        if self.state_periods is not None:
            self._check_state_periods()

    def recipe(self) -> Recipe:
        decays = self._inner_rule.decays.values()
        defaults = map(self._default_period, range(len(decays)))
        given = self.state_periods if isinstance(self.state_periods, tuple) else defaults
        periods = tuple(
            max(1, math.floor(half_life(decay) + 0.5)) if period == "half-life" else period
            for decay, period in zip(decays, given, strict=True)
        )
        return Recipe(state_periods=periods, clip=self.clip, sync_first=self.order == "before")

    def _default_period(self, state: int) -> int:
        return (6 if state else 3) * self.period

    def _with_period(self, period: int) -> Scheme:
        """State periods that are numbers keep their ratio to it."""
        if not isinstance(given := self.state_periods, tuple):
            return replace(self, period=period)
        scaled = [
            p if isinstance(p, str) else max(1, round(p * period / self.period)) for p in given
        ]
        return replace(self, period=period, state_periods=tuple(scaled))

    def _check_state_periods(self) -> None:
        given: Any = self.state_periods
        states = len(self._inner_rule.decays)
        periods = tuple(given) if isinstance(given, tuple | list) else (given,) * max(states, 1)
        if len(periods) != states:
            self._refuse(
                "state_periods", f"one entry for each of the {states} states of {self.inner}"
            )
        self._check("state_periods", lambda name, _: tuple(map(_state_period, periods)))


def _state_period(period: object) -> int | str:
    if isinstance(period, str):
        return one_of("state period", period, _NAMED_PERIODS)
    return whole_number("a state period", period)


@dataclass(frozen=True, kw_only=True)
class LocalAdam(DesLoc):
    """DES-LOC with every period equal: parameters and both moments meet together.

    >>> LocalAdam(period=256).recipe().state_periods
    (256, 256)
    """

    inner: Rule | str = "adamw"

    def __post_init__(self) -> None:
        if self.state_periods is not None:
            self._refuse("state_periods", "left out, since all periods are equal (see DesLoc)")
        super().__post_init__()

    def _default_period(self, state: int) -> int:
        return self.period


@dataclass(frozen=True, kw_only=True)
class LocalSGD(DesLoc):
    """Plain SGD, with the parameters averaged after every `period` steps (arXiv 1805.09767)."""

    inner: Rule | str = "sgd"
    clip: float | None = None
    order: str = "after"
