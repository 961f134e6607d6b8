"""Gives schemes, rules and wires what they have in common: checked options and a text form."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self, TypeVar

from detonation.settings.names import shortest_name

if TYPE_CHECKING:
    from detonation.core.options import Range

Kind = TypeVar("Kind", bound="Options")
Naming = Callable[[Any], str]  # It gives a class's name, as the functions in `names` do.


class _Sealed:
    """This base forbids setting attributes, even in a subclass that is not a dataclass.

    A frozen dataclass alone would allow it there.
    """

    _sealed: ClassVar[bool] = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sealed:
            advice = "options are the fields of a frozen dataclass"
            raise FrozenInstanceError(f"{type(self).__name__} cannot set {name!r}; {advice}")
        super().__setattr__(name, value)


@dataclass(frozen=True, kw_only=True)
class Options(_Sealed):
    """An options object is a frozen record that checks itself when it is built.

    `str()` gives the text that rebuilds it.
    """

    # The options that come at the end of the text form.
    _written_last: ClassVar[tuple[str, ...]] = ()
    # True for a built-in whose bare name goes to a user's class of that name, if there is one.
    _user_may_shadow: ClassVar[bool] = False

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        self = super().__new__(cls)
        # Only here can an option that was passed be told from a default. `written` reads this.
        vars(self)["_given"] = tuple(options)
        return self

    def __post_init__(self) -> None:
        """Validate and normalise the fields. Subclasses extend this."""

    def __str__(self) -> str:
        return write(self, shortest_name)

    @property
    def tunable(self) -> Mapping[str, "Range | tuple[Range, ...]"]:
        """Return the range of each option that a study tunes, unless the user has set it."""
        return {}

    @classmethod
    def _name(cls) -> str:
        return cls.__name__.lower()

    def _set(self, option: str, value: Any) -> None:
        object.__setattr__(self, option, value)

    def _check(self, option: str, check: Callable[..., Any], *limits: Any) -> None:
        """Replace an option by what `check` returns, and name the class in any error."""
        try:
            self._set(option, check(option, getattr(self, option), *limits))
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: {error}") from None

    def _call(self, method: Callable[..., Any], *arguments: Any, inputs: str) -> Any:
        """Call a method that a subclass wrote, and name it in the errors that usual slips raise.

        `inputs` describes for the user what the method is given.
        """
        try:
            return method(*arguments)
        except (FrozenInstanceError, ValueError, IndexError) as error:
            sets_attribute = isinstance(error, FrozenInstanceError)
            fault = "keeps a state that is not declared" if sets_attribute else "failed"
            name = f"{type(self).__name__}.{method.__name__}"
            raise ValueError(f"{name} {fault}: {error}. It is given {inputs}") from error

    def _refuse(self, option: str, expected: str) -> NoReturn:
        """Raise an error that says what the option must be."""
        value = getattr(self, option)
        raise ValueError(f"{type(self).__name__}: {option} must be {expected}, not {value!r}")


def write(part: Options, naming: Naming, also: Collection[str] = ()) -> str:
    """Write a part's text, with the options that are not at their defaults or are in `also`."""
    name = naming(type(part))
    options = _options_text(part, naming, {*_changed(part, naming), *also})
    return f"{name}:{options}" if options else name


def write_only(part: Options, names: Collection[str]) -> str:
    """Write a part's text with exactly these options, whether or not they are at their defaults."""
    name, options = shortest_name(type(part)), _options_text(part, shortest_name, names)
    return f"{name}:{options}" if options else name


def _options_text(part: Options, naming: Naming, names: Collection[str]) -> str:
    shown = [f.name for f in fields(part) if f.name in names]
    shown.sort(key=lambda name: name in part._written_last)
    return ",".join(f"{name}={_text(getattr(part, name), naming)}" for name in shown)


def _changed(part: Options, naming: Naming) -> set[str]:
    """Return the options whose text differs from that of their defaults."""
    values = ((f.name, getattr(part, f.name), f.default) for f in fields(part))
    return {
        name
        for name, value, default in values
        if value is not default and _text(value, naming) != _text(default, naming)
    }


def _text(value: Any, naming: Naming) -> str:
    """Write one option's value. A float such as 0.03125 is written as 1/32."""
    if isinstance(value, Options):
        name, options = naming(type(value)), _options_text(value, naming, _changed(value, naming))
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
    """Return the options that the user chose, even those at their defaults.

    `dataclasses.replace` passes them all, so of a scheme's full set only the changed ones count.
    """
    passed, options = set(vars(part).get("_given", ())), fields(part)
    changed = _changed(part, shortest_name)
    has_parts = any(isinstance(value, Options) for value in vars(part).values())
    return changed if has_parts and len(passed) == len(options) else passed | changed


def with_written(copy: Kind, names: Iterable[str]) -> Kind:
    """Mark these options as the user's choice on a copy, which `written` then reports."""
    vars(copy)["_given"] = tuple(names)
    return copy
