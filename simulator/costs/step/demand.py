"""What the schemes ask of one rank. Every byte comes from a dry run of their own code."""

from collections.abc import Sequence

import detonation as dt
from detonation.driver import ParamGroups, Plan, read_groups
from simulator.costs.models.architecture import Architecture
from simulator.costs.step.job import Job
from simulator.drivers.dry_run import dry_run

Schemes = dt.Scheme | str | Sequence[dt.Scheme | str]
Assignment = dt.Scheme | tuple[dt.Scheme, ...]


def assign_schemes(
    architecture: Architecture,
    schemes: Schemes,
    param_groups: ParamGroups | None = None,
    model: object = None,
) -> Assignment:
    """One scheme, or one for each trainable tensor."""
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
    for group in read_groups(param_groups, architecture.names or {n: n for n in names}, model):
        assigned |= dict.fromkeys(group["params"], group["scheme"]) if "scheme" in group else {}
    return tuple(assigned[name] for name in names)


def find_demand(job: Job, assignment: Assignment) -> Plan:
    return dry_run(job.architecture.shapes, assignment, replicas=job.replicas, shards=job.shards)


def name_schemes(plan: Plan) -> str:
    return " + ".join(map(str, dict.fromkeys(stage.scheme for stage in plan.stages)))
