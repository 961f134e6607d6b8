"""The settings that a study may change in one scheme, and Optuna's choice of the next to try."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

import detonation as dt
from detonation.driver import Options, number, one_of, written
from simulator.training.groups import default_lr

Point = dict[str, float]  # From a setting's path, such as "update.betas.0", to its value.

RATE_SPAN = 16  # The rate is sought within this factor of the scheme's default.
SPREAD_OUT = 6  # Trials that cover the space before any result is looked at.
# Later trials come in waves, so that they depend on earlier results and not on who finished first.
WAVE = 2
EDGE = 0.02  # Of a range's length, on its scale.

_Scales = dict[str, Callable[[float], float]]
_TO_SCALE: _Scales = {"linear": float, "log": math.log, "decay": lambda value: -math.log1p(-value)}
_FROM_SCALE: _Scales = {
    "linear": float,
    "log": math.exp,
    "decay": lambda place: -math.expm1(-place),
}
_VALID = {"linear": "(-inf, inf)", "log": "(0, inf)", "decay": "[0, 1)"}


class Space:
    """`start` is the scheme as it was given, and the first trial."""

    def __init__(self, scheme: dt.Scheme, lr: float | None) -> None:
        found = list(_open_settings(scheme, ""))
        if lr is None:
            rate = number(f"the default rate of {scheme}", default_lr(scheme))
            found.insert(0, ("lr", rate, dt.Range(rate / RATE_SPAN, rate * RATE_SPAN, "log")))
        self.scheme, self.fixed_lr = scheme, lr
        self.start: Point = {path: value for path, value, _ in found}
        self.ranges = {path: limits for path, _, limits in found}

    def at(self, point: Point) -> tuple[dt.Scheme, float]:
        """The scheme and its rate."""
        scheme: Any = self.scheme
        for path in point.keys() - {"lr"}:
            scheme = _with(scheme, path.split("."), point[path])
        return scheme, point["lr"] if self.fixed_lr is None else self.fixed_lr

    def wave(self, trial: int) -> range:
        """The trials that are chosen together with this one, from the results of all before."""
        if trial < SPREAD_OUT:
            return range(SPREAD_OUT)
        first = trial - (trial - SPREAD_OUT) % WAVE
        return range(first, first + WAVE)

    def propose(self, earlier: Sequence[tuple[Point, float]]) -> list[Point]:
        """The wave that follows these trials and their losses."""
        scored = zip((point for point, _ in earlier), _scores(earlier), strict=True)
        tried = [({path: self._place(path, own[path]) for path in own}, s) for own, s in scored]
        asked = _ask_optuna(tried) if earlier else self._spread()
        points = [{path: self._value(path, own[path]) for path in self.ranges} for own in asked]
        return points if earlier else [self.start, *points]

    def edges(self, point: Point) -> list[str]:
        """The settings that lie at an end of their range, beyond which the scheme would go."""
        found = []
        for path, value in point.items():
            place = self._place(path, value)
            if min(place, 1 - place) < EDGE:
                beyond = self._value(path, 1 + EDGE if place > 0.5 else -EDGE)
                try:
                    self.at(point | {path: beyond})
                except ValueError:
                    continue
                found.append(path)
        return found

    def _spread(self) -> list[Point]:
        """A Latin hypercube: each setting is tried once in each part of its range."""
        from scipy.stats import qmc

        places = qmc.LatinHypercube(len(self.ranges), scramble=False, seed=0).random(SPREAD_OUT - 1)
        return [dict(zip(self.ranges, row, strict=True)) for row in places]

    def _ends(self, path: str) -> tuple[float, float]:
        low, high, scale = self.ranges[path]
        return _TO_SCALE[scale](low), _TO_SCALE[scale](high)

    def _place(self, path: str, value: float) -> float:
        (low, high, scale), (start, end) = self.ranges[path], self._ends(path)
        return (_TO_SCALE[scale](min(max(value, low), high)) - start) / (end - start)

    def _value(self, path: str, place: float) -> float:
        """With few digits, so that the setting which was run is the one that is printed."""
        (low, high, scale), (start, end) = self.ranges[path], self._ends(path)
        value = _FROM_SCALE[scale](start + place * (end - start))
        short = float(f"{value:.3g}")
        if scale == "decay":
            short = round(1 - float(f"{1 - value:.2g}"), 12)
        short = min(max(short, low), high) if 0 <= place <= 1 else value
        return round(short) if isinstance(self.start[path], int) else short


def _ask_optuna(tried: list[tuple[Point, float]]) -> list[Point]:
    """A wave of places from 0 to 1. Nothing is kept between calls, so a study resumes exactly."""
    import optuna  # A second to import.

    unit: Any = dict.fromkeys(tried[0][0], optuna.distributions.FloatDistribution(0, 1))
    trials = [optuna.create_trial(params=p, distributions=unit, value=score) for p, score in tried]
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            sampler = optuna.samplers.GPSampler(seed=len(tried), n_startup_trials=0)
            search = optuna.create_study(sampler=sampler)
            search.add_trials(trials)
            return [search.ask(unit).params for _ in range(WAVE)]
    finally:
        optuna.logging.set_verbosity(verbosity)


def _scores(earlier: Sequence[tuple[Point, float]]) -> list[float]:
    """Losses on a scale that spreads out the best. A few that diverge would flatten the rest."""
    losses = np.array([loss for _, loss in earlier])
    finite = losses[np.isfinite(losses)]
    if not finite.size:  # Nothing to go by, but that lower rates are safer.
        return [math.log(point.get("lr", 1.0)) for point, _ in earlier]
    excess = np.nan_to_num(losses - finite.min(), nan=np.inf, posinf=np.inf, neginf=np.inf)
    typical = float(np.median(finite - finite.min())) or 1.0
    return np.log1p(np.minimum(excess / typical, 20)).tolist()


def _open_settings(
    part: Options, prefix: str, chosen: bool = True
) -> Iterator[tuple[str, float, dt.Range]]:
    """Each setting's path, value and range. Nothing in a part that is a default was `chosen`."""
    fixed, declared = written(part) if chosen else set(), part.tunable
    options = {field.name: getattr(part, field.name) for field in fields(part)}
    owner = f"{type(part).__name__}.tunable"
    if unknown := sorted(declared.keys() - options.keys()):
        raise ValueError(
            f"unknown option in {owner}, {unknown[0]!r}; choose from {', '.join(options)}"
        )
    if isinstance(part, dt.Averager) and prefix == "compress.":
        del options["update"]  # The outer rule takes its place.
    for name, value in options.items():
        if isinstance(value, Options):
            yield from _open_settings(value, f"{prefix}{name}.", name in fixed)
        elif name in fixed or name not in declared:
            continue
        elif isinstance(value, tuple):
            for n, (start, limits) in enumerate(zip(value, declared[name], strict=True)):
                yield f"{prefix}{name}.{n}", start, _checked(f"{owner}, {name}", limits)
        else:
            yield prefix + name, value, _checked(f"{owner}, {name}", declared[name])


def _checked(what: str, limits: object) -> dt.Range:
    if not isinstance(limits, dt.Range):
        raise ValueError(f"{what}: give a detonation.Range, not {limits!r}")
    valid = _VALID[one_of(f"scale in {what},", limits.scale, _VALID)]
    if number(f"{what}: low", limits.low, valid) >= number(f"{what}: high", limits.high, valid):
        raise ValueError(f"{what}: low must be below high")
    return limits


def _with(whole: Any, path: list[str], value: float) -> Any:
    if not path:
        return value
    if isinstance(whole, tuple):
        return tuple(
            _with(own, path[1:], value) if n == int(path[0]) else own for n, own in enumerate(whole)
        )
    return replace(whole, **{path[0]: _with(getattr(whole, path[0]), path[1:], value)})
