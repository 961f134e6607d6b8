"""Every figure of a prediction, for one cluster or for an array of them."""

from typing import Any

import numpy as np

from detonation.driver import Plan
from simulator.costs.hardware.collectives import Network, Numbers
from simulator.costs.step.averages import mean_and_peak_seconds
from simulator.costs.step.cost import price_step
from simulator.costs.step.job import Job
from simulator.costs.step.memory import USABLE_SHARE, memory_parts
from simulator.costs.step.playback import Pace


def figures(job: Job, plan: Plan, network: Network, pace: Pace) -> dict[str, Any]:
    """The numeric fields of `Prediction`, by name."""
    cost = price_step(job, plan, network)
    step, peak = mean_and_peak_seconds(cost, pace)
    node_bytes = sum((t.node_bytes / t.timing.period for t in cost.transfers), 0.0)
    sending = sum((t.seconds / t.timing.period for t in cost.transfers), 0.0)

    slowness = pace.slowness.max()
    steady = Pace(pace.slowness.max(keepdims=True))
    steady_step = mean_and_peak_seconds(cost, steady)[0] if pace.stragglers else step
    waiting = np.maximum(steady_step - cost.work_seconds * slowness, 0)
    sharding = cost.sharding_seconds * slowness
    if job.shard_group.nodes > 1:
        node_bytes, sending = node_bytes + cost.sharding.node_bytes, sending + cost.sharding.seconds
        waiting, sharding = waiting + sharding, 0.0
    sending = sending * (job.nodes > 1)
    between_nodes = waiting * (job.nodes > 1)
    by_bandwidth = between_nodes * _share(node_bytes / network.bandwidth, sending)
    time = {
        "compute": cost.compute_seconds * slowness,
        "optimizer": cost.optimizer_seconds * slowness,
        "inside the node": sharding + waiting - between_nodes,
        "bandwidth": by_bandwidth,
        "latency": between_nodes - by_bandwidth,
        "stragglers": np.maximum(step - steady_step, 0),
    }

    memory = memory_parts(job, plan)
    memory_bytes = sum(memory.values())
    fits = memory_bytes <= USABLE_SHARE * job.device.memory
    steps = np.ceil(job.total_tokens / job.tokens_per_step) if job.total_tokens else None
    return {
        "payload_bytes": plan.payload_bytes,
        "inter_node_bytes": node_bytes,
        "comm_seconds": sending,
        "step_seconds": step,
        "peak_step_seconds": peak,
        "utilisation": _share(time["compute"], step),
        "tokens_per_second": job.tokens_per_step / np.maximum(step, np.finfo(float).tiny ** 0.5),
        "days": None if steps is None else steps * step / 86400,
        "memory_bytes": memory_bytes,
        "fits": fits,
        "bottleneck": np.where(fits, _largest_part(time), "memory"),
        "time": time,
        "memory": memory,
    }


def _largest_part(time: dict[str, Numbers]) -> np.ndarray:
    """The network competes as one part, under the name of its larger cause."""
    network, by_latency = time["bandwidth"] + time["latency"], time["latency"] > time["bandwidth"]
    parts = time | {"bandwidth": network * ~by_latency, "latency": network * by_latency}
    return np.array(list(parts))[np.argmax(np.broadcast_arrays(*parts.values()), axis=0)]


def _share(part: Numbers, whole: Numbers) -> Numbers:
    return np.minimum(part / np.maximum(whole, np.finfo(float).tiny ** 0.5), 1)
