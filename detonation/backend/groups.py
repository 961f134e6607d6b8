"""Parameter groups: their settings, and carrying them over to a model's sharded parameters."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from detonation.options import is_within
from detonation.schemes.base import parse_scheme

# torch's optimizers read these from a group. Here they would silently do nothing.
_RULE_OPTIONS = ("betas", "eps", "momentum", "nesterov", "dampening", "amsgrad", "maximize")


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings, defaults included, with its scheme parsed."""
    for name in ("lr", "weight_decay"):
        value = settings[name]
        if not is_within(value.item() if isinstance(value, Tensor) else value, "[0, inf)"):
            raise ValueError(f"{name} must be a number in [0, inf), not {value!r}")
    for name in _RULE_OPTIONS:
        if name in settings:
            raise ValueError(
                f"a parameter group takes lr, weight_decay and scheme, not {name}; set that on the"
                " scheme's rule, as in Full(update=AdamW(betas=(0.9, 0.95)))"
            )
    return {**settings, "scheme": parse_scheme(settings["scheme"])}


def groups_by_name(
    model: nn.Module, param_groups: Iterable[Mapping[str, Any]] | None
) -> list[dict[str, Any]]:
    """The groups with names in place of parameters, since sharding replaces the parameters.

    Trainable parameters that are in no group form a last one.

    >>> model = nn.Linear(2, 2)
    >>> groups_by_name(model, [{"params": [model.bias], "weight_decay": 0}])
    [{'params': ['bias'], 'weight_decay': 0}, {'params': ['weight']}]
    """
    left: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    known = dict(model.named_parameters(remove_duplicate=False))
    names, groups = dict(left), []
    for group in param_groups or ():
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError('param_groups must be a list of dicts, each with the key "params"')
        members = group["params"]
        own = []
        for member in [members] if isinstance(members, Tensor | str) else members:
            member = member[1] if isinstance(member, tuple) else member
            parameter = known.get(member) if isinstance(member, str) else member
            if not isinstance(parameter, Tensor) or parameter not in names:
                label = "a tensor" if isinstance(member, Tensor) else repr(member)
                raise ValueError(f"a group holds {label}, which is not a parameter of the model")
            if parameter in left:
                own.append(left.pop(parameter))
            elif names[parameter] not in own:
                raise ValueError(f"{names[parameter]} is in more than one parameter group")
        groups.append({**group, "params": own})
    if any(parameter.requires_grad for parameter in left):
        groups.append({"params": list(left.values())})
    return groups
