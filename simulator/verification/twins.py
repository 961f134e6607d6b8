"""From the backend's schemes, rules and wires to the oracle's, and back."""

from collections.abc import Mapping
from dataclasses import fields
from types import ModuleType
from typing import Any, get_args

import detonation as dt
import reference
from reference.options import WireName

Twins = Mapping[type, type]
_BASES = [(getattr(dt, name), getattr(reference, name)) for name in ("Rule", "Wire", "Scheme")]


def checked_twins(twins: Twins) -> Twins:
    for ours, twin in twins.items():
        are_classes = isinstance(ours, type) and isinstance(twin, type)
        if not (
            are_classes and any(issubclass(ours, a) and issubclass(twin, b) for a, b in _BASES)
        ):
            raise ValueError(
                "twins maps a subclass of detonation's Rule, Wire or Scheme to one of reference's,"
                f" not {ours!r} to {twin!r}"
            )
        # A release may add an option to a base, which a twin that was written before it lacks.
        inherited = _inherited_options(ours) | _inherited_options(twin)
        if odd := ({f.name for f in fields(ours)} ^ {f.name for f in fields(twin)}) - inherited:
            names = f"{ours.__name__} and {twin.__name__}"
            raise ValueError(f"{names} must have the same options, and only one has {min(odd)}")
    return twins


def translate(
    value: Any, source: ModuleType, target: ModuleType, twins: Twins | None = None
) -> Any:
    """A part of one package as the other's. A user's part that has no twin stays as it is.

    >>> print(translate(reference.DiLoCo(compress=reference.DeMo(topk=8)), reference, dt))
    diloco:compress=demo(topk=8)
    """
    kind = type(value)
    if twins and kind in twins:
        other, options = twins[kind], _options_for(twins[kind], value)
    elif kind is getattr(source, kind.__name__, None):
        other, defaults = getattr(target, kind.__name__), _options(kind())
        options = {name: own for name, own in _options(value).items() if own != defaults[name]}
    else:
        is_named = isinstance(value, dt.Wire) and str(value) in get_args(WireName)
        return str(value) if is_named else value
    return other(**{name: translate(own, source, target, twins) for name, own in options.items()})


def _inherited_options(kind: type) -> set[str]:
    """The options that a user's class has from a class of `detonation` or `reference`."""
    packages = (dt.__name__, reference.__name__)
    bases = [base for base in kind.__mro__[1:] if base.__module__.partition(".")[0] in packages]
    return {name for base in bases for name in getattr(base, "__dataclass_fields__", ())}


def _options_for(twin: type, part: Any) -> dict[str, Any]:
    """The part's options that its twin takes. Any other must be at its default."""
    options, taken = _options(part), {field.name for field in fields(twin)}
    for field in fields(part):
        if field.name not in taken and options.pop(field.name) != field.default:
            raise ValueError(f"{twin.__name__} lacks the option {field.name}, which {part} sets")
    return options


def _options(part: Any) -> dict[str, Any]:
    return {field.name: getattr(part, field.name) for field in fields(part)}
