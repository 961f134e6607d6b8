"""Writes the notes that a plan prints below its table."""

from dataclasses import replace
from typing import Any

import detonation as dt
from simulator.costs.analysis.kinds import kinds_table, overpriced_kinds
from simulator.costs.analysis.outcome import outcome
from simulator.costs.analysis.predict import Prediction
from simulator.costs.step.demand import dry_run_job
from simulator.costs.step.job import Job
from simulator.costs.step.memory import usable_bytes
from simulator.costs.units import Duration, Size
from simulator.labels import explicit_labels
from simulator.tables import Code


def advice_notes(advice: dict[str, Any] | None) -> list[str]:
    """Return the notes that print a recommendation."""
    if advice is None:
        return []
    lines = [f"Recommended: {explicit_labels([advice['scheme']])[0]}", advice["reason"]]
    lines += [Code(f"    {line}") for line in advice["launch"]]
    if advice["study"]:
        lines += [
            "To measure unknown gaps on a small model, run this and pass its folder as evidence."
            " Our own study is called `standard`, and holds for 4 to 16 replicas.",
            Code(f"    {advice['study']}"),
        ]
    return [*lines, ""]


def unreachable_note(nosync: Prediction, target: float, aim: float) -> str:
    """Return a note on why even replicas that never talk miss the target utilisation."""
    lost = {name: part for name, part in nosync.time.items() if name != "compute"}
    cause = max(lost, key=lost.__getitem__)
    remedy = "more accumulate" if cause == "optimizer" else "a larger batch_size, or fewer shards"
    hint = "" if cause == "stragglers" else f" Try {remedy}."
    return (
        f"No scheme can reach {target:.0%}: replicas that never talk reach"
        f" {nosync.utilisation:.0%}, and lose most of the rest to '{cause}'."
        f" So the search aimed at {aim:.0%}.{hint}"
    )


def bucket_note(scheme: dt.Scheme, job: Job, target: float) -> str:
    """Return a note on whether the scheme would also be fast enough through a bucket."""
    other = replace(job, route="bucket", on_failure="continue", overlap=False)
    busy = outcome(other, dry_run_job(job, scheme), job.cluster.network())["utilisation"]
    note = f"Through a bucket, with no open port, it would reach {busy:.0%}"
    if busy >= target:
        return f"{note}, which is good enough."
    return f"{note}, which is too little. If you need a bucket, give `route` to plan for one."


def kind_notes(prediction: Prediction) -> list[str]:
    """Return the notes on each kind of node, if nodes differ."""
    if not prediction.kinds:
        return []
    table = kinds_table(prediction.kinds, prediction.memory_bytes)
    return [
        f"Under {explicit_labels([prediction.scheme])[0]}:",
        table,
        *overpriced_kinds(prediction.kinds),
        "",
    ]


def memory_note(least: float, job: Job, can_offload: bool) -> str:
    """Return a note that nothing fits in memory, with the remedies that have not been taken."""
    remedies = {
        "a smaller batch_size": job.batch_size > 1,
        "recompute": not job.recompute,
        "offload": not job.offload and can_offload,
        "more shards": job.shards < job.cluster.ranks,
        'on_failure="restart"': job.is_elastic and job.route == "direct",
        "a shorter seq_len": job.seq_len > 1,
        "more or larger GPUs": True,
    }
    lacking = Size(least - usable_bytes(job.smallest_device))
    left = ", or ".join(remedy for remedy, helps in remedies.items() if helps)
    device = job.smallest_device.name
    return f"None fits in memory: the smallest lacks {lacking} on each {device}. Try {left}."


def general_notes(nosync: Prediction) -> list[str]:
    """Return the notes that explain the table's columns and list its assumptions."""
    return [
        "All figures are predicted, and the rows are in order of speed, not loss. The loss gap is"
        " the excess over synchronised training on the same tokens, and is blank without evidence."
        " 'GPUs busy' is the utilisation: the share of a step in forward and backward passes."
        f" Replicas that never talk (nosync) take {Duration(nosync.step_seconds)} a step.",
        f"For {nosync.model} on {nosync.cluster}, assuming, as for nosync:",
        *(f"- {note}" for note in nosync.assumptions),
    ]
