"""Takes over the parameter groups and schedulers of an optimizer that a user's code has built."""

import inspect
from typing import Any

import torch
from torch.optim.lr_scheduler import ConstantLR

from detonation.backend.optimizer import Optimizer
from detonation.core.scheme import Scheme, parse_scheme
from detonation.integrations.common import require_rule_has

_KEPT = {"scheme", "lr", "weight_decay"}
# These choose torch's kernels, and leave its results alone.
_HARMLESS = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}


def groups_of(theirs: torch.optim.Optimizer, scheme: Scheme) -> list[dict[str, Any]]:
    """Its groups, without the options of the update rule that the scheme replaces."""
    kind, options = type(theirs).__name__, theirs.defaults.keys() - _KEPT
    if (own := theirs.defaults.get("scheme", scheme)) != scheme:
        raise ValueError(f"the optimizer has the scheme {own}, and the trainer {scheme}")
    usual = {name: p.default for name, p in inspect.signature(type(theirs)).parameters.items()}
    for group in theirs.param_groups:
        if "max_momentum" in group:
            raise ValueError(
                "a scheme's momentum is fixed; give the scheduler cycle_momentum=False"
            )
        if group.get("weight_decay") and not _decays_as_we_do(theirs, group):
            raise ValueError(
                f"{kind} adds its weight_decay to the gradient, and a scheme does not; use AdamW"
            )
        given = {name: group[name] for name in sorted(options & usual.keys() - _HARMLESS)}
        changed = {name: value for name, value in given.items() if value != usual[name]}
        require_rule_has(parse_scheme(group.get("scheme", scheme)), changed, kind)
    return [{k: v for k, v in group.items() if k not in options} for group in theirs.param_groups]


def rebind(scheduler: Any, opt: Optimizer) -> None:
    """Point a scheduler, and those inside it, at the optimizer that takes its own one's place."""
    ConstantLR(opt, factor=1.0)  # Schedulers warn unless one has been built on the optimizer.
    scheduler.optimizer = opt
    for inner in getattr(scheduler, "_schedulers", ()):
        rebind(inner, opt)


def _decays_as_we_do(theirs: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    if isinstance(theirs, torch.optim.SGD):
        return not group["momentum"]
    return isinstance(theirs, Optimizer) or group.get("decoupled_weight_decay", False)
