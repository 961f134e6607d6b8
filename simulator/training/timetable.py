"""The clock of a simulated run, which can be read on any cluster without training again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import detonation as dt
from simulator.costs import Cluster
from simulator.costs.clock import Clock
from simulator.costs.models.architecture import Architecture
from simulator.drivers.dry_run import dry_run


@dataclass(frozen=True)
class Timetable:
    """All that the cost model needs to know about a run, apart from the cluster."""

    model: Architecture
    schemes: list[dt.Scheme]
    steps: int
    resize: Mapping[int, int]
    options: Mapping[str, Any]

    def seconds(self, cluster: Cluster) -> np.ndarray:
        """The simulated time at the end of each step."""
        durations = np.empty(self.steps)
        for start, nodes in sorted(({0: cluster.nodes} | dict(self.resize)).items()):
            clock = Clock(self.model, self.schemes, _with_nodes(cluster, nodes), **self.options)
            durations[start:] = clock.seconds(range(start, self.steps))
        return durations.cumsum()

    def cycle(self, cluster: Cluster) -> int:
        """The steps in which everything that the run sends is sent at least once."""
        shards = self.options["shards"]
        replicas = max([cluster.nodes, *self.resize.values()]) * cluster.gpus_per_node // shards
        plan = dry_run(self.model.shapes, self.schemes, replicas=replicas, shards=shards)
        timings = [stage.timing for stage in plan.stages if stage.payload]
        return max((max(timing.period, timing.first + 1) for timing in timings), default=0)


def _with_nodes(cluster: Cluster, nodes: int) -> Cluster:
    """Where nodes differ, the last ones leave, and newcomers repeat the list from its start."""
    if nodes == cluster.nodes:
        return cluster
    uneven = {
        name: [value[node % len(value)] for node in range(nodes)]
        for name, value in cluster.options().items()
        if isinstance(value, tuple)
    }
    return cluster.replace(nodes=nodes, **uneven)
