"""A training job: the model, how it is batched and sharded, and how fast it computes."""

from dataclasses import dataclass
from typing import Any, TypedDict

from detonation.driver import flag, number, one_of, whole_number
from simulator.costs.hardware.cluster import Cluster
from simulator.costs.hardware.collectives import Group, Numbers
from simulator.costs.hardware.devices import Device
from simulator.costs.models.architecture import Architecture
from simulator.costs.units import Count, Duration

DEFAULT_MFU = 0.4
VALUE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
# A round figure for the kernels that one tensor needs in a forward and backward pass. It is a floor
# that only small models meet, whose FLOPs alone would take microseconds on a GPU.
LAUNCH_SECONDS_PER_TENSOR = 50e-6


class Options(TypedDict, total=False):
    """What `predict` takes besides the model, the scheme and the cluster; it describes each."""

    shards: int | None
    batch_size: int | None
    seq_len: int | None
    accumulate: int | None
    precision: str | None
    recompute: bool | None
    mfu: float | None
    compute_seconds: float | str | None
    optimizer_seconds: float | str | None
    total_tokens: float | str | None


@dataclass(frozen=True, kw_only=True)
class Job:
    architecture: Architecture
    device: Device
    nodes: Numbers  # a sweep prices many at once
    gpus_per_node: int
    shards: int
    batch_size: int
    seq_len: int
    accumulate: int
    precision: str
    recompute: bool
    mfu: float
    compute_seconds: float | None
    optimizer_seconds: float | None
    total_tokens: float | None

    @property
    def replicas(self) -> Numbers:
        return self.nodes * self.gpus_per_node // self.shards

    @property
    def shard_group(self) -> Group:
        return Group(self.shards, min(self.shards, self.gpus_per_node))

    @property
    def replica_group(self) -> Group:
        """Each shard on a node has its own group, and they share the node's link."""
        sharing = min(self.shards, self.gpus_per_node)
        return Group(self.replicas, self.gpus_per_node // sharing, sharing)

    @property
    def tokens_per_step(self) -> Numbers:
        return self.nodes * self.gpus_per_node * self.accumulate * self.batch_size * self.seq_len

    @property
    def arithmetic_seconds(self) -> float:
        flops = self.architecture.flops_per_token(self.seq_len) * self.batch_size * self.seq_len
        return flops / (self.mfu * self.device.peak_flops(self.precision))

    @property
    def launch_seconds(self) -> float:
        return LAUNCH_SECONDS_PER_TENSOR * len(self.architecture.shapes)

    def passes_seconds(self) -> float:
        """The forward and backward passes of one step, on a node of speed 1."""
        if self.compute_seconds is not None:
            return self.compute_seconds
        micro_batch = max(self.arithmetic_seconds, self.launch_seconds)
        return self.accumulate * micro_batch * (4 / 3 if self.recompute else 1)


def make_job(architecture: Architecture, cluster: Cluster, options: Options) -> Job:
    """Check the options, and fill in those that are absent or None."""
    if not isinstance(cluster, Cluster):
        raise ValueError(f"cluster must be a Cluster, not {cluster!r}")
    for name in options:
        one_of("option", name, Options.__annotations__)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "mfu" in given and "compute_seconds" in given:
        raise ValueError("give mfu or a measured compute_seconds, not both")
    usual_precision = "fp32" if cluster.device.name == "cpu" else "bf16"
    return Job(
        architecture=architecture,
        device=cluster.device,
        nodes=cluster.nodes,
        gpus_per_node=cluster.gpus_per_node,
        shards=check_shards(given.get("shards", cluster.gpus_per_node), cluster),
        batch_size=whole_number("batch_size", given.get("batch_size", architecture.batch_size)),
        seq_len=whole_number("seq_len", given.get("seq_len", architecture.seq_len)),
        accumulate=whole_number("accumulate", given.get("accumulate", 1)),
        precision=one_of("precision", _name(given.get("precision", usual_precision)), VALUE_BYTES),
        recompute=flag("recompute", given.get("recompute", False)),
        mfu=number("mfu", given.get("mfu", DEFAULT_MFU), "(0, 1]"),
        compute_seconds=_seconds("compute_seconds", given),
        optimizer_seconds=_seconds("optimizer_seconds", given),
        total_tokens=Count.parse(given["total_tokens"], "total_tokens")
        if "total_tokens" in given
        else None,
    )


def check_shards(shards: object, cluster: Cluster) -> int:
    shards, gpus = whole_number("shards", shards), cluster.gpus_per_node
    if cluster.ranks % shards or (gpus % shards and shards % gpus):
        valid = [n for n in range(1, gpus + 1) if gpus % n == 0]
        valid += [n * gpus for n in range(2, min(cluster.nodes, 16) + 1) if cluster.nodes % n == 0]
        raise ValueError(
            f"{shards} shards do not fit {cluster.nodes} nodes of {gpus} GPUs: a replica must be "
            f"an equal part of a node, or of the nodes; choose from {', '.join(map(str, valid))}"
        )
    return shards


def _name(precision: object) -> str:
    names = {"torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.float32": "fp32"}
    return names.get(str(precision), str(precision))


def _seconds(name: str, given: dict[str, Any]) -> float | None:
    """These options name their unit, so a bare number will do, as will "350 ms"."""
    if name not in given:
        return None
    try:
        value = Duration(given[name])
    except (TypeError, ValueError):
        value = given[name]
    return float(Duration.parse(value, name))
