"""Steps played one after another: nodes work, meet at exchanges, and queue for the link.

The clock, the timeline and the averages of `predict` all come from here.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from simulator.costs.hardware.cluster import Cluster, Stragglers, as_tuple
from simulator.costs.hardware.collectives import Numbers
from simulator.costs.step.cost import StepCost, Transfer


class Pace(NamedTuple):
    """How long each node's work takes, relative to a node of speed 1."""

    slowness: np.ndarray  # one entry for each node, or a single one if only the slowest matters
    stragglers: Stragglers | None = None
    nodes_in_replica: int = 1

    @classmethod
    def of(cls, cluster: Cluster, shards: int, each_node: bool = False) -> "Pace":
        slowness = 1 / np.array(as_tuple(cluster.speed))
        if cluster.stragglers is None and not each_node:
            return cls(slowness.max(keepdims=True))
        nodes_in_replica = max(1, shards // cluster.gpus_per_node)
        return cls(np.broadcast_to(slowness, cluster.nodes), cluster.stragglers, nodes_in_replica)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.stragglers.seed if self.stragglers else 0)

    def work(self, steps: Numbers, generator: np.random.Generator) -> np.ndarray:
        """Each node's time for some steps, in units of one step's work; a row for each count."""
        # Nodes that share a replica wait for one another in every pass.
        slowness = self.slowness.reshape(-1, self.nodes_in_replica).max(axis=1)
        steps = np.asarray(steps)[..., None]
        taken = steps * slowness
        if self.stragglers is not None:
            chance = 1 - (1 - self.stragglers.probability) ** self.nodes_in_replica
            slow_steps = generator.binomial(steps, chance, taken.shape)
            taken = taken + slow_steps * (self.stragglers.slowdown - 1) * slowness
        return taken.repeat(self.nodes_in_replica, axis=-1)


class Played(NamedTuple):
    """Times since the start. Those of nodes have one row for each; other axes are clusters."""

    step: int
    worked: np.ndarray  # when each node had done its own work
    finished: np.ndarray  # when it had also received what it was waiting for
    sent: list[tuple[Transfer, Numbers, Numbers]]  # the transfers begun, with start and end


def play(cost: StepCost, pace: Pace, steps: Iterable[int]) -> Iterator[Played]:
    """Visit `steps`, which rise from 0 and leave out only steps where nothing starts or lands."""
    generator = pace.generator()
    work = np.broadcast_to(cost.work_seconds, cost.shape)
    finished: Numbers = 0.0
    link_free: Numbers = 0.0
    landings: dict[int, Numbers] = {}
    previous = -1
    for step in steps:
        worked = finished + np.multiply.outer(pace.work(step - previous, generator), work)
        ready, sent = worked.max(axis=0), []
        for transfer in cost.transfers:
            if transfer.timing.due(step):
                link_free = np.maximum(ready, link_free) + transfer.exposed_seconds
                landings[step + transfer.timing.delay] = link_free
                sent.append((transfer, link_free - transfer.seconds, link_free))
                if transfer.timing.delay:
                    worked = worked + transfer.host_seconds
        finished, previous = np.maximum(worked, landings.pop(step, 0.0)), step
        yield Played(step, worked, finished, sent)
