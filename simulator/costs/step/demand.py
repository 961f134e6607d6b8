"""What the schemes ask of one rank. Every byte comes from a dry run of their own code."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from math import prod
from typing import Any

from torch import Tensor, nn

import detonation as dt
from detonation.wire import SIGNS_ARE_SUMMED_FROM
from simulator.costs.models.architecture import Architecture
from simulator.costs.step.job import Job
from simulator.drivers.dry_run import Plan, dry_run

Schemes = dt.Scheme | str | Sequence[dt.Scheme | str]
ParamGroups = Iterable[Mapping[str, Any]]
Assignment = dt.Scheme | tuple[dt.Scheme, ...]


@dataclass(frozen=True)
class Demand:
    plan: Plan
    schemes: tuple[dt.Scheme, ...]  # the distinct ones
    orthogonalising_flops: float  # Muon's, for a step


def assign_schemes(
    architecture: Architecture,
    schemes: Schemes,
    param_groups: ParamGroups | None = None,
    model: object = None,
) -> Assignment:
    """One scheme, or one for each trainable tensor. The first group that names a tensor has it."""
    names = list(architecture.tensors)
    if not isinstance(schemes, list | tuple):
        scheme = dt.parse_scheme(schemes)  # type: ignore[arg-type]
        if param_groups is None:
            return scheme
        schemes = [scheme] * len(names)
    if len(schemes) != len(names):
        raise ValueError(
            f"there are {len(schemes)} schemes for {len(names)} trainable tensors; give one, or "
            "one for each (`sweep` and `plan` compare several)"
        )
    assigned = dict(zip(names, map(dt.parse_scheme, schemes), strict=True))
    for group in reversed(list(param_groups or ())):
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError("each of param_groups must be a dict with 'params' and a 'scheme'")
        members = _members(group["params"], names, model)
        if "scheme" in group:
            assigned |= dict.fromkeys(members, dt.parse_scheme(group["scheme"]))
    return tuple(assigned.values())


def _members(params: Any, names: list[str], model: object) -> list[str]:
    named = model.named_parameters() if isinstance(model, nn.Module) else ()
    name_of = {id(parameter): name for name, parameter in named}
    members = []
    for param in [params] if isinstance(params, str | Tensor) else params:
        if isinstance(param, str):
            matches = [name for name in names if fnmatchcase(name, param)]
            if not matches:
                examples = ", ".join(dict.fromkeys([*names[:6], names[-1]]))
                raise ValueError(f"no tensor matches {param!r}; their names are like {examples}")
            members += matches
        elif id(param) not in name_of:
            raise ValueError("a group's params must be the model's own, or patterns of their names")
        elif param.requires_grad:
            members.append(name_of[id(param)])
    return members


def find_demand(job: Job, assignment: Assignment) -> Demand:
    shapes = job.architecture.shapes
    plan = _plan(job, assignment)
    each = (assignment,) * len(shapes) if isinstance(assignment, dt.Scheme) else assignment
    schemes = tuple(dict.fromkeys(stage.scheme for stage in plan.stages))
    flops = 0.0
    for scheme in schemes:
        if iterations := _muon_iterations(scheme):
            own = (shape for shape, its in zip(shapes, each, strict=True) if its == scheme)
            flops += iterations * sum(map(_newton_schulz_flops, own))
    return Demand(plan, schemes, flops)


def _plan(job: Job, assignment: Assignment) -> Plan:
    """Only sums of signs change their size with the number of replicas. Any other scheme needs one
    dry run for a whole sweep, which would otherwise spend most of its time on them."""
    run = partial(dry_run, job.architecture.shapes, assignment, shards=job.shards)
    if job.replicas > 1:
        plan = run(replicas=SIGNS_ARE_SUMMED_FROM)
        messages = (m for stage in plan.stages for bucket in stage.buckets for m in bucket)
        if all(m.kind == "all_gather" or m.dtype.is_floating_point for m in messages):
            return plan
    return run(replicas=job.replicas)


def _muon_iterations(scheme: dt.Scheme) -> float:
    """Newton-Schulz iterations in the average step."""
    periods = {"update": 1, "inner": 1, "outer": getattr(scheme, "period", 1)}
    rules = ((getattr(scheme, role, None), period) for role, period in periods.items())
    return sum(rule.steps / period for rule, period in rules if isinstance(rule, dt.Muon))


def _newton_schulz_flops(shape: tuple[int, ...]) -> float:
    """Three matrix products, which every shard makes on the whole tensor."""
    short, long = sorted((shape[0], prod(shape[1:])) if len(shape) > 1 else (1, prod(shape)))
    return 4 * short**2 * long + 2 * short**3
