"""The published local-step methods, each a setting of `LocalSteps`."""

import math
from dataclasses import dataclass
from typing import Any

from detonation.options import is_integer
from detonation.rules import SGD, Rule, as_rule
from detonation.schemes.local_steps import LocalSteps, Recipe
from detonation.theory import half_life

_NESTEROV = SGD(momentum=0.9, nesterov=True)
_NAMED_PERIODS = ("never", "reset", "half-life")


@dataclass(frozen=True, kw_only=True)
class DiLoCo(LocalSteps):
    """Local steps with an outer optimizer (Douillard et al., arXiv 2311.08105).

        every `period` steps:  anchor -= outer_lr * outer(mean(anchor - x));  x = anchor

    `fragments`, `delay` and `mix` give Streaming DiLoCo (arXiv 2501.18512), and `compress` gives
    SparseLoCo (arXiv 2508.15706):

    >>> sparse = "demo(topk=64,basis=identity,average=all,beta=0.95)"
    >>> DiLoCo(period=15, compress=sparse, outer="sgd", outer_lr=1.0).compress.topk
    64
    """

    period: int = 100
    inner: Rule | str = "adamw"
    outer: Rule | str = _NESTEROV
    outer_lr: float = 0.7

    def recipe(self) -> Recipe:
        never = ("never",) * len(as_rule(self.inner).decays)
        return Recipe(state_periods=never, clip=None, sync_first=False)


@dataclass(frozen=True, kw_only=True)
class DesLoc(LocalSteps):
    """Parameters and each optimizer state on a period of their own (DES-LOC, arXiv 2505.22549).

    `state_periods` has an entry for each state of `inner`: a period, "never", "reset" (zeroed when
    the parameters meet) or "half-life". One such word alone stands for every state. By default the
    first moment meets every 3 periods and the second every 6.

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
        self._check_choice("order", ("before", "after"))
        if self.clip is not None:
            self._check_number("clip", "(0, inf)")
        if self.state_periods is not None:
            self._check_state_periods()

    def recipe(self) -> Recipe:
        decays = as_rule(self.inner).decays.values()
        given = self.state_periods if isinstance(self.state_periods, tuple) else self._defaults()
        periods = tuple(
            max(1, math.floor(half_life(decay) + 0.5)) if period == "half-life" else period
            for decay, period in zip(decays, given, strict=False)
        )
        return Recipe(state_periods=periods, clip=self.clip, sync_first=self.order == "before")

    def _defaults(self) -> tuple[int, int]:
        return 3 * self.period, 6 * self.period

    def _check_state_periods(self) -> None:
        given: Any = self.state_periods
        states = len(as_rule(self.inner).decays)
        periods = tuple(given) if isinstance(given, tuple | list) else (given,) * max(states, 1)
        if len(periods) != states:
            self._refuse(
                "state_periods", f"one entry for each of the {states} states of {self.inner}"
            )
        if not all(p in _NAMED_PERIODS or (is_integer(p) and p >= 1) for p in periods):
            self._refuse("state_periods", f"made of positive integers, {', '.join(_NAMED_PERIODS)}")
        self._set("state_periods", tuple(p if isinstance(p, str) else int(p) for p in periods))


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

    def _defaults(self) -> tuple[int, int]:
        return self.period, self.period


@dataclass(frozen=True, kw_only=True)
class LocalSGD(DesLoc):
    """Plain SGD, with the parameters averaged after every `period` steps (arXiv 1805.09767)."""

    inner: Rule | str = "sgd"
    clip: float | None = None
    order: str = "after"
