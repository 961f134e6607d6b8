"""Records where a step on intervals was not strict, for the comparison to allow for and report."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Caveats:
    """A twin's step collects these as it runs."""

    guessed: bool = False  # It took one of several paths that rounding allows.
    approximated: set[str] = field(default_factory=set)  # Functions that were held to a tolerance.


_CURRENT: ContextVar[Caveats] = ContextVar("caveats")


def current() -> Caveats:
    return _CURRENT.get(Caveats())


@contextmanager
def collecting() -> Iterator[Caveats]:
    token = _CURRENT.set(Caveats())
    try:
        yield current()
    finally:
        _CURRENT.reset(token)
