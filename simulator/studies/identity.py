"""What makes two studies the same one, so that their runs may share a folder."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import numpy as np

from simulator.costs import Cluster
from simulator.costs.models.describe import describe
from simulator.launch.pool import one_thread
from simulator.studies.folder import digest
from simulator.training.churn import Churn
from simulator.training.loop import train
from simulator.training.members import checked_changes
from simulator.training.schedules import lr_factor
from simulator.workloads import Workload
from simulator.workloads.workload import evaluating, seeded

DEFAULTS = {
    name: p.default for name, p in signature(train).parameters.items() if p.kind == p.KEYWORD_ONLY
}
_CHANGE_ONLY_ROUNDING = ("device", "vmap")


def identity(workload: Workload, cluster: Cluster, options: Mapping[str, Any]) -> dict[str, Any]:
    """All that losses depend on. Links change only the clock, unless nodes fail at random."""
    model = workload.build_model(0)
    with seeded(0), evaluating(model), one_thread():
        batch = workload.fetch(workload.train, np.arange(min(2, len(workload.train))))
        first_loss = float(workload.loss(model, batch).detach().mean())
    given = DEFAULTS | dict(options)
    given["batch_size"] = given["batch_size"] or workload.batch_size
    if callable(schedule := given["schedule"]):
        factors = [lr_factor(schedule, step, given["steps"]) for step in range(given["steps"])]
        given["schedule"] = f"a function with checksum {digest(factors)}"
    if given["partition"] is not None:
        given["partition"] = digest([np.asarray(part) for part in given["partition"]])
    if given["skew"] and workload.labels is not None:
        given["labels"] = digest(np.asarray(workload.labels))
    if isinstance(members := given["members"], Churn):  # Its failures follow the clock.
        given["members"] = (
            f"{members} on the cluster with checksum {digest(repr(cluster.options()))}"
        )
    elif members is not None:
        given["members"] = digest(checked_changes(members, cluster.nodes))
    # Defaults are left out, so that an option which a later release adds makes no other study.
    changed = {n: v for n, v in given.items() if (v or None) != (DEFAULTS.get(n) or None)}
    return {
        "workload": workload.name,
        "model": digest(describe(model).tensors),
        "data": [workload.fingerprint(data) for data in (workload.train, workload.validation)],
        "first loss": first_loss,
        "number of nodes": cluster.nodes,
        "number of ranks": cluster.ranks,
        **{name: value for name, value in changed.items() if name not in _CHANGE_ONLY_ROUNDING},
        "steps": given["steps"],
    }
