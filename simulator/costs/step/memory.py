"""One GPU's memory."""

import numpy as np

from detonation.driver import Plan, PlannedStage
from simulator.costs.hardware.collectives import Numbers
from simulator.costs.step.job import VALUE_BYTES, Job

# What a transformer block keeps for the backward pass, in vectors of its width for each token, if
# attention does not store its scores: 7 for attention and its norm, 10 for the MLP and its norm.
ACTIVATIONS_PER_BLOCK = 17
# The share of a device's memory that is left after its runtime and fragmentation.
USABLE_SHARE = 0.9


def memory_parts(job: Job, plan: Plan) -> dict[str, Numbers]:
    """Bytes by purpose. Their peaks do not all coincide, so the sum errs on the safe side."""
    model = job.architecture
    return {
        "weights": 4 * model.parameters / job.shards,
        "gradients": 4 * model.trainable / job.shards,
        "scheme state": plan.state_bytes,
        "buffers": _gathered_bytes(job) + _in_flight_bytes(job, plan),
        "activations": _activation_bytes(job),
    }


def _gathered_bytes(job: Job) -> float:
    """FSDP holds whole what is outside the blocks, the running block and the one fetched ahead,
    and one unit's whole gradient with its float32 copy."""
    if job.shards == 1 and job.precision == "fp32":
        return 0.0
    model, value_bytes = job.architecture, VALUE_BYTES[job.precision]
    block = max(model.blocks, default=0)
    whole_gradient = (value_bytes + 4) * max(block, model.outside_blocks)
    return value_bytes * (model.outside_blocks + 2 * block) + whole_gradient


def _exchange_bytes(stage: PlannedStage, job: Job) -> Numbers:
    """Two buckets at a time, or all if they are delayed, each with the room for its result."""
    ranks = {"replica": job.replicas, "shard": job.shards}
    buckets = sorted(stage.messages, key=lambda bucket: -sum(m.nbytes for m in bucket))
    held = buckets if stage.timing.delay else buckets[:2]
    return sum(
        m.nbytes * (1 + (ranks[m.axis] if m.kind == "all_gather" else m.kind != "all_reduce"))
        for bucket in held
        for m in bucket
    )


def _in_flight_bytes(job: Job, plan: Plan) -> Numbers:
    """The largest exchange, and the delayed ones' share of the time."""
    largest: Numbers = 0.0
    lingering: Numbers = 0.0
    for stage in plan.stages:
        held = _exchange_bytes(stage, job)
        largest = np.maximum(largest, held)
        lingering = lingering + held * stage.timing.delay / stage.timing.period
    return largest + lingering


def _activation_bytes(job: Job) -> float:
    model, value_bytes = job.architecture, VALUE_BYTES[job.precision]
    # With no blocks to count, assume a transformer's 12 square matrices in each.
    blocks = len(model.blocks) or max(1.0, model.multiplied / (12 * model.width**2))
    vectors = blocks + ACTIVATIONS_PER_BLOCK if job.recompute else blocks * ACTIVATIONS_PER_BLOCK
    logits = model.outputs * (value_bytes + 4)  # the loss takes them in float32
    return job.batch_size * job.seq_len * (vectors * model.width * value_bytes + logits)
