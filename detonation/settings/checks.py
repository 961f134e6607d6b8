"""Checks on options. Each returns the value in its plain form, or says what it may be."""

import math
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real


def whole_number(name: str, value: object, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)


def number(name: str, value: object, interval: str = "(0, inf)") -> float:
    """A number in an interval that is written as in mathematics.

    >>> number("beta", 1, "[0, 1)")
    Traceback (most recent call last):
    ValueError: beta must be a number in [0, 1), not 1
    """
    given = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            given = float(value)
    low, high = (float(end) for end in interval[1:-1].split(","))
    above = given >= low if interval[0] == "[" else given > low
    below = given <= high if interval[-1] == "]" else given < high
    if not (above and below):
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}")
    return given


def flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    return bool(value)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    choice = value.strip().lower() if isinstance(value, str) else None
    if choice is None or choice not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return choice


def two_decays(name: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be two numbers in [0, 1), not {value!r}")
    return tuple(number("a beta", beta, "[0, 1)") for beta in value)
