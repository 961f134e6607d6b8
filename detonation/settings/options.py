"""What schemes, rules and wires have in common: checked options and a text form."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar

from detonation.settings.names import shortest_name

if TYPE_CHECKING:
    from detonation.core.options import Range

Kind = TypeVar("Kind", bound="Options")
Naming = Callable[[Any], str]  # It gives a class's name, as the functions in `names` do.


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
        return write(self, shortest_name)

    @property
    def tunable(self) -> Mapping[str, "Range | tuple[Range, ...]"]:
        """The options that a study tunes unless the user wrote them, each with its range."""
        return {}

    @classmethod
    def _name(cls) -> str:
        return cls.__name__.lower()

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


def write(part: Options, naming: Naming, also: Collection[str] = ()) -> str:
    """Write a part's text, with the options that are not at their defaults or are in `also`."""
    name, options = naming(type(part)), _options_text(part, naming, also)
    return f"{name}:{options}" if options else name


def _options_text(part: Options, naming: Naming, also: Collection[str] = ()) -> str:
    changed = _changed(part, naming)
    shown = [f.name for f in fields(part) if f.name in changed or f.name in also]
    shown.sort(key=lambda name: name in part._written_last)
    return ",".join(f"{name}={_text(getattr(part, name), naming)}" for name in shown)


def _changed(part: Options, naming: Naming) -> set[str]:
    values = ((f.name, getattr(part, f.name), f.default) for f in fields(part))
    return {
        name
        for name, value, default in values
        if value is not default and _text(value, naming) != _text(default, naming)
    }


def _text(value: Any, naming: Naming) -> str:
    if isinstance(value, Options):
        name, options = naming(type(value)), _options_text(value, naming)
        return f"{name}({options})" if options else name
    if isinstance(value, tuple):
        return f"({','.join(_text(item, naming) for item in value)})"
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
    changed = _changed(part, shortest_name)
    has_parts = any(isinstance(value, Options) for value in vars(part).values())
    return changed if has_parts and len(given) == len(options) else given | changed


def with_written(copy: Kind, names: Iterable[str]) -> Kind:
    vars(copy)["_given"] = tuple(names)
    return copy
