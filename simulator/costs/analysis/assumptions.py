"""What a prediction took for granted, in words."""

from collections.abc import Iterator

from detonation.driver import Plan
from simulator.costs.hardware.cluster import Cluster
from simulator.costs.step.job import LAUNCH_SECONDS_PER_TENSOR, Job
from simulator.costs.step.memory import USABLE_SHARE
from simulator.costs.units import Count, Duration, Size

LINUX_SEND_BUFFER = 4 * 2**20
LONG_LINK_SECONDS = 1e-3  # NCCL's own choice assumes microseconds


def assumptions(job: Job, plan: Plan, cluster: Cluster) -> Iterator[str]:
    model, network = job.architecture, cluster.network()
    mesh = f"{job.replicas:,} x {job.shards} ranks (replicas x shards)"
    batches = f"{job.accumulate} x " * (job.accumulate > 1)
    yield (
        f"{mesh}, each with {batches}{job.batch_size} x {job.seq_len} tokens: "
        f"{Count(job.tokens_per_step)} tokens a step"
    )
    yield from model.notes
    yield from plan.cautions
    yield _compute(job)
    if job.optimizer_seconds is None:
        yield "the optimizer's own time is estimated from the memory that it touches"
    if cluster.nodes > 1:
        framing = f"TCP with an MTU of {cluster.mtu}" if cluster.transport == "tcp" else "RDMA"
        yield f"{framing}; the links carry nothing else and lose nothing"
        window = Size(2 * network.latency * network.bandwidth / job.replica_group.sharing)
        if cluster.transport == "tcp" and window > LINUX_SEND_BUFFER:
            yield f"TCP's buffers let a rank keep {window} in flight, which Linux's defaults do not"
    if cluster.backend == "nccl" and cluster.nodes > 2 and network.latency >= LONG_LINK_SECONDS:
        yield "NCCL takes the faster of ring and tree, which on a long link may need NCCL_ALGO"
    if any(isinstance(v, tuple) for v in (cluster.bandwidth, cluster.latency, cluster.speed)):
        yield "every node waits for the slowest node and the worst link"
    if any(m.kind == "swap" for stage in plan.stages for bucket in stage.messages for m in bucket):
        yield "a swap's partner is on another node, and waits for the slowest node as all others do"
    if cluster.stragglers:
        yield str(cluster.stragglers)
    recomputed = ", recomputed in the backward pass" * job.recompute
    yield (
        f"float32 weights; {job.precision} activations{recomputed}; "
        f"{USABLE_SHARE:.0%} of the memory is usable"
    )


def _compute(job: Job) -> str:
    if job.compute_seconds is not None:
        return f"compute takes {Duration(job.compute_seconds)}, as given"
    peak = f"{job.device.peak_flops(job.precision) / 1e12:,g} TFLOPS in {job.precision}"
    if job.arithmetic_seconds < job.launch_seconds:
        each = Duration(LAUNCH_SECONDS_PER_TENSOR)
        return f"compute is bound by launching kernels, at {each} a tensor"
    return f"compute runs at {job.mfu:.0%} of {peak}"
