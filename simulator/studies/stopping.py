"""The rule by which a search stops a hopeless trial, which is the same for every scheme."""

import math
from collections.abc import Sequence

import numpy as np

from simulator.training.observers import Snapshot

# At each share of the run, how far a trial may lie behind the best one. The margins are wide,
# since a high rate looks a few per cent worse than a low one until the schedule decays.
MARGINS = {0.25: 0.15, 0.5: 0.10, 0.7: 0.08}
WINDOW = 0.1  # The share of the run over which the training loss is averaged.
FEWEST_STEPS = 20  # A shorter run has too few losses to average.


class Stopped(Exception):
    """A trial was stopped. Its arguments are the steps that it took and whether it diverged."""


def limits(losses: Sequence[float]) -> dict[int, float]:
    """From the best trial's training losses, the most that another's may be after so many steps.

    A margin is a share of the best trial's loss, or of its progress so far if that is more. A loss
    that nears zero would otherwise leave no room.

    >>> limits([2.0] * 100)
    {25: 2.3, 50: 2.2, 70: 2.16}
    """
    if len(losses) < FEWEST_STEPS:
        return {}
    found = {}
    for share, margin in MARGINS.items():
        taken = round(share * len(losses))
        best = _smoothed(losses[:taken], len(losses))
        found[taken] = best + margin * max(abs(best), losses[0] - best)
    return found


class StopIfHopeless:
    """A callback that raises `Stopped` at a loss that is not finite, or above its limit."""

    def __init__(self, limits: dict[int, float], steps: int) -> None:
        self._limits, self._steps = limits, steps
        self._losses: list[float] = []

    def __call__(self, snapshot: Snapshot) -> None:
        self._losses.append(snapshot.metrics["loss"])
        taken = len(self._losses)
        if not math.isfinite(self._losses[-1]):
            raise Stopped(taken, True)
        if taken in self._limits and _smoothed(self._losses, self._steps) > self._limits[taken]:
            raise Stopped(taken, False)


def _smoothed(losses: Sequence[float], steps: int) -> float:
    return float(np.mean(losses[-round(WINDOW * steps) :]))
