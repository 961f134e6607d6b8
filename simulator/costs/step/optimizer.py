"""Estimates the optimizer's time: moving memory on the device, or launching kernels on the host."""

import math

import numpy as np

from detonation.driver import Plan, PlannedStage, arrivals
from simulator.costs.hardware.collectives import Numbers
from simulator.costs.step.job import Job
from simulator.costs.step.sample import GPU_BUNDLE, profile_stage

# Unfused kernels go over their tensors several times. A round figure: measure where it matters.
OPTIMIZER_PASSES = 3
# The `small_steps` benchmark gives our step's time over fused AdamW's. These are that ratio, scaled
# by the 1.3 ms that fused AdamW took to start 148 tensors on an H100.
HOST_SECONDS_PER_TENSOR = 10e-6
HOST_SECONDS_PER_OPERATION = 23e-6
OFFLOAD_BYTES_A_SECOND = 10e9  # A round figure for a GPU's copies to memory that is not pinned.


def optimizer_step_seconds(job: Job, plan: Plan) -> Numbers:
    """Return the mean time of `opt.step()`, without waiting for the network."""
    if job.optimizer_seconds is not None:
        return job.optimizer_seconds
    return _stepping_seconds(job, plan) + _offloading_seconds(job, plan)


def _offloading_seconds(job: Job, plan: Plan) -> Numbers:
    """Return the mean time that a step spends on copies between the device and its host.

    An exchange fetches the states and puts them back, and so does its arrival if it is delayed. An
    elastic run also copies all that a GPU holds, before each step in which messages arrive.
    """
    if not job.offload:
        return 0.0
    sending = [stage.timing for stage in plan.stages if stage.payload]
    period = min((timing.period for timing in sending), default=math.inf)
    trips = 2 * (1 + any(timing.delay for timing in sending))
    moved = trips * plan.offloadable_bytes / period
    if job.on_failure == "continue":
        votes = min(sum(1 / timing.period for timing in arrivals(plan)), 1)
        moved += votes * (4 * job.architecture.trainable / job.shards + plan.state_bytes)
    return moved / OFFLOAD_BYTES_A_SECOND


def _stepping_seconds(job: Job, plan: Plan) -> Numbers:
    """Return the time of a step's arithmetic, or on a GPU of launching it if that takes longer."""
    # A gradient is read; a weight and a state are read and written. All are float32.
    gradients_and_weights = 3 * 4 * job.architecture.trainable / job.shards
    gathered = sum(
        message.nbytes / stage.timing.period
        for stage in plan.stages
        for bucket in stage.messages
        for message in bucket
        if message[:2] == ("all_gather", "replica")
    )
    touched = gradients_and_weights + 2 * plan.state_bytes + 3 * gathered * job.replicas
    moving = OPTIMIZER_PASSES * touched / job.device.memory_bandwidth
    on_device = moving + plan.flops / job.device.peak_flops("fp32")
    if job.device.name == "cpu":
        return on_device
    launching = HOST_SECONDS_PER_OPERATION * operations(plan)
    return np.maximum(on_device, launching + HOST_SECONDS_PER_TENSOR * len(job.architecture.shapes))


def operations(plan: Plan) -> float:
    """Return the number of torch operations that the optimizer starts in the mean step."""
    return sum(
        _runs(stage) * profile_stage(stage).operations / stage.timing.period
        for stage in plan.stages
    )


def _runs(stage: PlannedStage) -> float:
    """Return how often a stage's code runs when it is due: once for each tensor or bundle."""
    if not stage.stage.bundled:
        return sum(len(bucket.tensors) for bucket in stage.buckets)
    return max(len(stage.buckets), stage.elements / GPU_BUNDLE)
