"""Reads the text form of a method's parts: `diloco:period=30,compress=demo(topk=64)`."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from fractions import Fraction
from typing import Any, TypeVar

from detonation.core.options import Options

Kind = TypeVar("Kind", bound=Options)

MAX_LENGTH = 2000
_WORDS = {"true": True, "false": False, "none": None}


def resolve(value: Any, kind: type[Kind]) -> Kind:
    """`value` if it is of this kind already, or else what its text form describes."""
    if isinstance(value, kind):
        return value
    noun, known = kind.__name__.lower(), _by_name(kind)
    choices = ", ".join(sorted(known, key=lambda name: (not is_ours(known[name]), name)))
    if not isinstance(value, str):
        hint = f" (write {value.__name__}(), with brackets)" if value in known.values() else ""
        raise ValueError(f"{value!r} is not a {noun}{hint}; choose from {choices}")
    if len(value) > MAX_LENGTH:
        raise ValueError(f"a {noun}'s text may have at most {MAX_LENGTH} characters")

    form = re.fullmatch(r"\s*([\w-]*)\s*(?::(.*)|\((.*)\))?\s*", value, re.DOTALL)
    if not form:
        raise ValueError(f"cannot read {value!r}: write name:option=value,... for one of {choices}")
    chosen = known.get(re.sub("[-_]", "", form[1]).lower())
    if chosen is None:
        raise ValueError(f"unknown {noun} {form[1]!r}; choose from {choices}")
    options = _read_options(form[2] or form[3] or "", chosen)
    try:
        return chosen(**options)
    except TypeError as error:  # A user's scheme may have options without defaults.
        raise ValueError(f"cannot build {value!r}: {error}") from None


def _by_name(kind: type[Kind]) -> dict[str, type[Kind]]:
    """Every concrete subclass. A user's newest class wins over older ones, and over those of ours
    that yield their names."""
    concrete = [cls for cls in _subclasses(kind) if not inspect.isabstract(cls)]
    concrete.sort(key=lambda cls: is_ours(cls) * (-1 if cls._yields_its_name else 1))
    return {cls._name(): cls for cls in concrete}


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("detonation.")


def title(part: Any) -> str:
    """Its class, with those of the users' parts inside it: any of them may be at fault."""
    users = [type(own).__name__ for own in _parts(part) if not is_ours(type(own))]
    return " with ".join([type(part).__name__, *users])


def _parts(whole: Any) -> Iterator[Options]:
    for field in fields(whole):
        if isinstance(part := getattr(whole, field.name, None), Options):
            yield part
            yield from _parts(part)


def _subclasses(kind: type[Kind]) -> Iterator[type[Kind]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _read_options(text: str, chosen: type[Options]) -> dict[str, Any]:
    valid = [field.name for field in fields(chosen)]
    listing = f"its options are {', '.join(valid)}" if valid else "it takes none"
    options: dict[str, Any] = {}
    for item in _split(text):
        name, _, value = (part.strip() for part in item.partition("="))
        if name not in valid:
            raise ValueError(f"{chosen.__name__} has no option {name!r}; {listing}")
        if not value:
            raise ValueError(f"{chosen.__name__}: {name} needs a value, as in {name}=...")
        if name in options:
            raise ValueError(f"{chosen.__name__}: {name} is given twice")
        options[name] = read_value(value)
    return options


def read_value(text: str) -> Any:
    """Nested parts stay text: their owner knows which kind to resolve them as."""
    if text[0] in "([" and text[-1] in ")]":
        return tuple(read_value(item) for item in _split(text[1:-1]))
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    if re.fullmatch(r"\d{1,18}/0*[1-9]\d{0,17}", text):
        return float(Fraction(text))
    return _WORDS.get(text.lower(), text.strip("'\""))


def _split(text: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if not 0 <= depth <= 8:
            break
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    if depth:
        raise ValueError(f"unbalanced brackets in {text!r}")
    return [item.strip() for item in items if item.strip()]
