"""The scheme, learning rate and weight decay of each trainable tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real
from typing import Any

from torch import nn

import detonation as dt
from simulator.training.learning_rates import default_lr

GROUP_KEYS = ("params", "scheme", "lr", "weight_decay")


@dataclass(frozen=True)
class Group:
    scheme: dt.Scheme
    lr: float
    weight_decay: float


def make_group(scheme: dt.Scheme | str, lr: float | None, weight_decay: float) -> Group:
    scheme = dt.parse_scheme(scheme)
    lr = default_lr(scheme) if lr is None else lr
    for name, value in (("lr", lr), ("weight_decay", weight_decay)):
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    return Group(scheme, float(lr), float(weight_decay))


def assign_groups(
    model: nn.Module, defaults: Mapping[str, Any], param_groups: Sequence[Mapping[str, Any]]
) -> list[Group]:
    """For each trainable tensor, the first group with a pattern for one of its names."""
    # A tied tensor has several names, and any of them selects it.
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    assigned: dict[nn.Parameter, Group] = {}
    for options in param_groups:
        if not isinstance(options, Mapping) or "params" not in options:
            raise ValueError("a parameter group is a dict like {'params': '*norm*', 'lr': 1e-3}")
        if unknown := sorted(set(options) - set(GROUP_KEYS)):
            raise ValueError(
                f"unknown option {unknown[0]!r} in a parameter group; "
                f"choose from {', '.join(GROUP_KEYS)}"
            )
        group = make_group(**{key: options.get(key, value) for key, value in defaults.items()})
        patterns = options["params"]
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            assigned = dict.fromkeys(_matching(names, pattern), group) | assigned
    rest = make_group(**defaults)
    return [assigned.get(parameter, rest) for parameter in names if parameter.requires_grad]


def _matching(names: dict[nn.Parameter, list[str]], pattern: object) -> list[nn.Parameter]:
    if not isinstance(pattern, str):
        raise ValueError(
            "a group's params are patterns for names, such as '*norm*', not tensors: "
            "each run builds its own model"
        )
    found = [p for p, known in names.items() if any(fnmatchcase(n, pattern) for n in known)]
    if not found:
        examples = ", ".join(known[0] for known in list(names.values())[:6])
        raise ValueError(f"no parameter's name matches {pattern!r}; they begin: {examples}")
    return found
