"""The settings that a study may change in one scheme, and how far it may move each."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import detonation as dt
from detonation.driver import Options, number, one_of, written
from simulator.training.groups import default_lr

Point = dict[str, float]  # From a setting's path, such as "update.betas.0", to its value.

RATE_SPAN = 16  # The rate's range reaches this factor to either side of the scheme's default.
# The search measures in moves. One doubles the rate, or crosses a fifth of an option's range.
MOVES_IN_A_RANGE = 5
EDGE = 0.1  # A setting within so many moves of its range's end lies at the edge.

_Scales = dict[str, Callable[[float], float]]
_TO_SCALE: _Scales = {"linear": float, "log": math.log, "decay": lambda value: -math.log1p(-value)}
_FROM_SCALE: _Scales = {
    "linear": float,
    "log": math.exp,
    "decay": lambda place: -math.expm1(-place),
}
_VALID = {"linear": "(-inf, inf)", "log": "(0, inf)", "decay": "[0, 1)"}


class Space:
    """A scheme's open settings, with their declared `ranges` and their values as it was `given`.

    The search begins at `start`, which is `given` but for the values passed as `start`.
    """

    def __init__(self, scheme: dt.Scheme, lr: float | None, start: Point | None = None) -> None:
        found = list(_open_settings(scheme, ""))
        if lr is None:
            rate = number(f"the default rate of {scheme}", default_lr(scheme))
            found.insert(0, ("lr", rate, dt.Range(rate / RATE_SPAN, rate * RATE_SPAN, "log")))
        self.scheme, self.fixed_lr = scheme, lr
        self.given: Point = {path: value for path, value, _ in found}
        self.start = {path: (start or {}).get(path, value) for path, value in self.given.items()}
        self.ranges = {path: limits for path, _, limits in found}

    def at(self, point: Point) -> tuple[dt.Scheme, float]:
        """The scheme and its rate."""
        scheme: Any = self.scheme
        for path in sorted(point.keys() - {"lr"}):
            scheme = _with(scheme, path.split("."), point[path])
        return scheme, point["lr"] if self.fixed_lr is None else self.fixed_lr

    def point_of(self, scheme: dt.Scheme, lr: float | None) -> Point:
        """The values that another scheme of the same kind, and its rate, give these settings."""
        if type(scheme) is not type(self.scheme):
            raise ValueError(f"{scheme} cannot start the search of {self.scheme}, another method")
        point = {} if lr is None else {"lr": number("a starting lr", lr)}
        for path in sorted(self.ranges.keys() - {"lr"}):
            value: Any = scheme
            for name in path.split("."):
                value = value[int(name)] if isinstance(value, tuple) else getattr(value, name, None)
            if value is None:
                raise ValueError(f"{scheme} cannot start the search of {self.scheme}: no {path}")
            point[path] = value
        return point

    def place(self, path: str, value: float) -> float:
        """How many moves a value lies above the low end of its declared range."""
        low, high, scale = self.ranges[path]
        try:
            scaled = _TO_SCALE[scale](value)
        except ValueError:  # A default may have no place on the scale, as 0 on a logarithmic one.
            scaled = _TO_SCALE[scale](min(max(value, low), high))
        return (scaled - _TO_SCALE[scale](low)) / self._move(path)

    def value(self, path: str, place: float) -> float:
        """Undo `place`, with few digits, so that the setting which ran is the one printed."""
        low, high, scale = self.ranges[path]
        exact = _FROM_SCALE[scale](_TO_SCALE[scale](low) + place * self._move(path))
        short = float(f"{exact:.3g}")
        if scale == "decay":
            short = round(1 - float(f"{1 - exact:.2g}"), 12)
        if 0 <= place <= self.place(path, high):
            short = min(max(short, low), high)
        return round(short) if isinstance(self.given[path], int) else short

    def bounds(self, path: str, tried: Sequence[Point]) -> tuple[float, float]:
        """The ends of a range as places, once it is widened to hold all that was tried."""
        values = [*self.ranges[path][:2], *(point[path] for point in tried)]
        places = [self.place(path, value) for value in values]
        return min(places), max(places)

    def reach(self, path: str, best: Point, tried: Sequence[Point], moves: float) -> float:
        """The place so many moves up or down from the best point, or as near to it as is allowed.

        It stays within the range, unless the best point lies at that edge. It then goes beyond, as
        far as the scheme accepts the values.
        """
        here = self.place(path, best[path])
        low, high = self.bounds(path, tried)
        end = high if moves > 0 else low
        if abs(end - here) >= EDGE:
            return min(max(here + moves, low), high)
        while abs(moves) >= EDGE:
            if self._accepts(best, path, here + moves):
                return here + moves
            moves /= 2
        return here

    def edges(self, best: Point, tried: Sequence[Point]) -> dict[str, list[float]]:
        """The value and range of each setting at an edge beyond which the scheme would go."""
        found = {}
        for path, value in best.items():
            low, high = self.bounds(path, tried)
            below, above = (self.reach(path, best, tried, moves) for moves in (-1, 1))
            if below < low or above > high:
                found[path] = [value, self.value(path, low), self.value(path, high)]
        return found

    def _move(self, path: str) -> float:
        if path == "lr":
            return math.log(2)
        low, high, scale = self.ranges[path]
        return (_TO_SCALE[scale](high) - _TO_SCALE[scale](low)) / MOVES_IN_A_RANGE

    def _accepts(self, point: Point, path: str, place: float) -> bool:
        try:
            value = number(path, self.value(path, place), _VALID[self.ranges[path].scale])
            self.at(point | {path: self.value(path, place)})
        except (ValueError, OverflowError):
            return False
        return value != point[path]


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
