"""What schemes and rules have in common: validated options and a text form."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, ClassVar, NoReturn


@dataclass(frozen=True, kw_only=True)
class Options:
    """A frozen record that checks itself when built. `str()` gives the text that rebuilds it."""

    _written_last: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        """Validate and normalise the fields. Subclasses extend this."""

    def __str__(self) -> str:
        name, changed = type(self).__name__.lower(), self._changed_options()
        return f"{name}:{changed}" if changed else name

    def _changed_options(self) -> str:
        texts = [(f.name, _text(getattr(self, f.name)), _text(f.default)) for f in fields(self)]
        texts.sort(key=lambda entry: entry[0] in self._written_last)
        return ",".join(f"{name}={text}" for name, text, default in texts if text != default)

    def _set(self, option: str, value: Any) -> None:
        object.__setattr__(self, option, value)

    def _refuse(self, option: str, expected: str) -> NoReturn:
        found = getattr(self, option)
        raise ValueError(f"{type(self).__name__}: {option} must be {expected}, not {found!r}")

    def _check_integer(self, option: str, low: int, high: float = math.inf) -> None:
        value = getattr(self, option)
        if not is_integer(value) or not low <= value <= high:
            limits = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            self._refuse(option, f"an integer {limits}")
        self._set(option, int(value))

    def _check_number(self, option: str, interval: str) -> None:
        value = getattr(self, option)
        if not is_within(value, interval):
            self._refuse(option, f"a number in {interval}")
        self._set(option, float(value))

    def _check_choice(self, option: str, choices: Collection[str]) -> None:
        value = getattr(self, option)
        if not isinstance(value, str) or value not in choices:
            self._refuse(option, f"one of {', '.join(choices)}")

    def _check_flag(self, option: str) -> None:
        if getattr(self, option) not in (True, False):
            self._refuse(option, "true or false")
        self._set(option, bool(getattr(self, option)))


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_within(value: Any, interval: str) -> bool:
    """Whether `value` is a number in an interval written as in mathematics.

    >>> is_within(1, "[0, 1)"), is_within(1, "(0, inf)"), is_within("1", "[0, 1]")
    (False, True, False)
    """
    if not isinstance(value, Real) or isinstance(value, bool):
        return False
    low, high = (float(end) for end in interval[1:-1].split(","))
    number = float(value)
    above = number >= low if interval[0] == "[" else number > low
    below = number <= high if interval[-1] == "]" else number < high
    return above and below


def _text(value: Any) -> str:
    if isinstance(value, Options):
        name, changed = type(value).__name__.lower(), value._changed_options()
        return f"{name}({changed})" if changed else name
    if isinstance(value, tuple):
        return f"({','.join(map(_text, value))})"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and 1e-9 < value < 1 and len(repr(value)) > 3:
        denominator = round(1 / value)
        if 1 / denominator == value and denominator % 10:
            return f"1/{denominator}"
    return str(value)
