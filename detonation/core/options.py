"""What schemes, rules and wires have in common: checked options and a text form."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, fields
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, Self, TypeVar

Kind = TypeVar("Kind", bound="Options")


class Range(NamedTuple):
    """Where a study looks for an option's best value.

    Args:
        low, high: The ends of the search.
        scale: It searches evenly in the value ("linear"), in its logarithm ("log"), or in the
            logarithm of one minus it ("decay", for a factor such as a momentum).

    >>> Range(0.5, 0.999, "decay").high
    0.999
    """

    low: float
    high: float
    scale: Literal["linear", "log", "decay"] = "linear"


class _Sealed:
    """A frozen dataclass leaves open any subclass that is not one itself."""

    _sealed: ClassVar[bool] = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sealed:
            advice = "options are the fields of a frozen dataclass"
            raise FrozenInstanceError(f"{type(self).__name__} cannot set {name!r}; {advice}")
        super().__setattr__(name, value)


@dataclass(frozen=True, kw_only=True)
class Options(_Sealed):
    """A frozen record that checks itself when built. `str()` gives the text that rebuilds it."""

    _written_last: ClassVar[tuple[str, ...]] = ()
    # For a built-in that came after users could write their own, which may have its name.
    _yields_its_name: ClassVar[bool] = False

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_given"] = tuple(options)
        return self

    def __post_init__(self) -> None:
        """Validate and normalise the fields. Subclasses extend this."""

    def __str__(self) -> str:
        changed = self._changed_options()
        return f"{self._name()}:{changed}" if changed else self._name()

    @property
    def tunable(self) -> Mapping[str, Range | tuple[Range, ...]]:
        """The options that a study tunes unless the user wrote them, each with its range."""
        return {}

    @classmethod
    def _name(cls) -> str:
        return cls.__name__.lower()

    def _changed_options(self) -> str:
        texts = [(f.name, _text(getattr(self, f.name)), _text(f.default)) for f in fields(self)]
        texts.sort(key=lambda entry: entry[0] in self._written_last)
        return ",".join(f"{name}={text}" for name, text, default in texts if text != default)

    def _set(self, option: str, value: Any) -> None:
        object.__setattr__(self, option, value)

    def _check(self, option: str, check: Callable[..., Any], *limits: Any) -> None:
        try:
            self._set(option, check(option, getattr(self, option), *limits))
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: {error}") from None

    def _call(self, method: Callable[..., Any], *arguments: Any, given: str) -> Any:
        """Call what a subclass wrote. Its usual slips surface as errors that do not name it."""
        try:
            return method(*arguments)
        except (FrozenInstanceError, ValueError, IndexError) as error:
            keeps = isinstance(error, FrozenInstanceError)
            fault = "keeps a state that is not declared" if keeps else "failed"
            name = f"{type(self).__name__}.{method.__name__}"
            raise ValueError(f"{name} {fault}: {error}. It is given {given}") from error

    def _refuse(self, option: str, expected: str) -> NoReturn:
        found = getattr(self, option)
        raise ValueError(f"{type(self).__name__}: {option} must be {expected}, not {found!r}")


def _text(value: Any) -> str:
    if isinstance(value, Options):
        changed = value._changed_options()
        return f"{value._name()}({changed})" if changed else value._name()
    if isinstance(value, tuple):
        return f"({','.join(map(_text, value))})"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and 1e-9 < value < 1 and len(repr(value)) > 3:
        denominator = round(1 / value)
        if 1 / denominator == value and denominator % 10:
            return f"1/{denominator}"
    return str(value)


def written(part: Options) -> set[str]:
    """The options that the user chose, even if at their defaults.

    `dataclasses.replace` passes them all, so of a scheme's full set only the changed ones count.
    """
    given, options = set(vars(part).get("_given", ())), fields(part)
    changed = {f.name for f in options if _text(getattr(part, f.name)) != _text(f.default)}
    has_parts = any(isinstance(value, Options) for value in vars(part).values())
    return changed if has_parts and len(given) == len(options) else given | changed


def with_written(copy: Kind, names: Iterable[str]) -> Kind:
    vars(copy)["_given"] = tuple(names)
    return copy
