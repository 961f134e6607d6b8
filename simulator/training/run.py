"""The result of a simulated run, and the clock that times it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from torch import nn

import detonation as dt
from simulator.costs import Cluster
from simulator.costs.clock import Clock
from simulator.costs.models.architecture import Architecture
from simulator.costs.units import Duration, Size
from simulator.training.plots import plot_losses

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


def _with_nodes(cluster: Cluster, nodes: int) -> Cluster:
    """Where nodes differ, the last ones leave, and newcomers repeat the list from its start."""
    uneven = {
        name: [value[node % len(value)] for node in range(nodes)]
        for name, value in cluster.options().items()
        if isinstance(value, tuple)
    }
    return cluster.replace(nodes=nodes, **uneven)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run:
    """A trained model and how it got there.

    `history` has a row for each step:

    - `step`, from 0, and the `lr` and number of `replicas` at that step;
    - `loss`: the mean training loss over all ranks, before the update;
    - `seconds`, `bytes`: the simulated time and one rank's payload, from the start to the end of
      the step;
    - `drift`: the root mean square distance of a weight from its mean over the replicas;
    - `val_loss`: at the last step and every `eval_every` steps, and NaN elsewhere.

    `model` holds the replicas' mean weights, which `val_loss` is measured on.
    """

    workload: str
    scheme: dt.Scheme
    cluster: Cluster
    lr: float
    seed: int
    history: pd.DataFrame
    model: nn.Module
    _timing: Timetable

    @property
    def val_loss(self) -> float:
        return float(self.history["val_loss"].iloc[-1])

    @property
    def seconds(self) -> float:
        return float(self.history["seconds"].iloc[-1])

    @property
    def bytes_per_step(self) -> float:
        return float(self.history["bytes"].iloc[-1]) / len(self.history)

    def retime(self, cluster: Cluster) -> "Run":
        """The same run on another network or device, without training again."""
        if not isinstance(cluster, Cluster):
            raise ValueError("retime takes a Cluster, such as run.cluster.replace(latency='50 ms')")
        shards = self._timing.options["shards"]
        same_mesh = cluster.ranks == self.cluster.ranks and cluster.gpus_per_node % shards == 0
        if cluster.nodes != self.cluster.nodes and self._timing.resize:
            same_mesh = False
        if not same_mesh:
            raise ValueError(
                f"this run was trained on {self.cluster.nodes} nodes x "
                f"{self.cluster.gpus_per_node} GPUs, and its losses would differ on "
                f"{cluster.nodes} x {cluster.gpus_per_node}; train again, or use predict"
            )
        seconds = self._timing.seconds(cluster)
        return replace(self, cluster=cluster, history=self.history.assign(seconds=seconds))

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """Loss against steps and against simulated time, also saved to `path` if one is given."""
        return plot_losses({str(self.scheme): self}, path)

    def __repr__(self) -> str:
        return (
            f"{self.scheme} on {self.workload}: validation loss {self.val_loss:.3f} after "
            f"{len(self.history):,} steps at lr {self.lr:.2g}, {Size(self.bytes_per_step)} a step, "
            f"{Duration(self.seconds)} simulated"
        )
