"""`plan`, which says what each scheme would take on a cluster and recommends one."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any, Unpack

import numpy as np
import pandas as pd

import detonation as dt
from detonation.driver import MOST_NODES, flag, number
from simulator.costs.analysis.advice import (
    BASELINE,
    FAMILIES,
    Candidate,
    built_in,
    choose,
    is_delay_useless,
    is_quick_to_study,
    mildest_setting,
    study_command,
)
from simulator.costs.analysis.assumptions import few_rounds_warning, longest_period
from simulator.costs.analysis.launch import launch_lines
from simulator.costs.analysis.outcome import RESULTS, outcome
from simulator.costs.analysis.plan_notes import (
    advice_notes,
    bucket_note,
    general_notes,
    kind_notes,
    memory_note,
    unreachable_note,
)
from simulator.costs.analysis.predict import Prediction, predict
from simulator.costs.analysis.sweep import RARELY_SHOWN, as_list
from simulator.costs.analysis.table import Table
from simulator.costs.hardware.cluster import Cluster
from simulator.costs.models.describe import Model, describe
from simulator.costs.run import equal_loss
from simulator.costs.run.failures import goodput
from simulator.costs.run.loss import (
    Evidence,
    LossGap,
    as_tuned,
    is_synchronised,
    loss_gap,
    measured_schemes,
)
from simulator.costs.step.cost import is_like_ddp
from simulator.costs.step.demand import dry_run_job, make_job
from simulator.costs.step.fleet import balanced
from simulator.costs.step.job import Job, Options
from simulator.costs.units import Duration

# Every family, at its defaults and at the lighter and heavier settings of its kind.
CANDIDATES = (
    BASELINE,
    "full:wire=bf16,delay=1",
    "full:wire=int4",
    "demo:topk=128,wire=bf16",
    "demo:wire=bf16",
    "demo:wire=bf16,delay=1",
    "demo:topk=8,wire=sign",
    "random:wire=bf16",
    "random:wire=bf16,delay=1",
    "random:fraction=1/32,wire=sign",
    "striding:wire=bf16",
    "powersgd",
    "pair:wire=bf16",
    "diloco:period=30,wire=bf16",
    "diloco:wire=bf16",
    "diloco:wire=bf16,fragments=8,delay=5,mix=0.5",
    "diloco:period=30,wire=int4",
    "diloco:period=30,wire=bf16,eager=true",
    "sparseloco",
    "muloco:wire=int4",
    "sparsemuloco",
    "gossip:wire=bf16",
    "desloc:wire=bf16",
    "desloc:period=256,wire=bf16",
    "desloc:inner=lion,wire=bf16",
    "localadam:wire=bf16",
    "localsgd:wire=bf16",
)
SLOWEST_LINK, FASTEST_LINK = 1e3 / 8, 1e15 / 8  # In bytes a second.
MAX_STRAGGLING_NODES = 10_000
# The columns that are dropped, in this order, until the table fits a terminal.
_OPTIONAL = (
    *("speedup", "goodput", "inter_node_bytes", "inter_site_bytes", "host_memory_bytes"),
    *("memory_bytes", "bottleneck", "needed_bandwidth_mbps", "step_seconds", "equal_loss_cost"),
)


def plan(
    model: Model,
    cluster: Cluster,
    schemes: Iterable[dt.Scheme | str] | None = None,
    *,
    utilisation: float = 0.8,
    ranking: bool = False,
    evidence: Evidence | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Find each family's mildest setting that keeps the GPUs busy, and recommend one.

    A setting is milder the more it sends. Of those that reach the target, the recommendation is
    synchronised training if that is one, and otherwise the one with the least known loss gap.
    Full, DeMo and Random are also offered with `delay=1` where that helps to reach the target. With
    `total_tokens`, no period is offered of which the run holds fewer than 20.

    Where nodes differ in pace, each replica is given as many micro-batches as it can take in the
    same time. One number as `accumulate` then keeps the whole batch about as large, and a list is
    left as it is. The baseline is priced with DDP's `overlap`, unless that is False.

    Args:
        model: As for `predict`.
        cluster: The hardware. With stragglers it may have up to 10,000 nodes.
        schemes: Choose among these alone, as they are.
        utilisation: The target for the share of a step in forward and backward passes.
        ranking: Only rank a fixed list of usual settings by speed.
        evidence: A finished `Study`, as for `predict`. Schemes take the options that it has tuned,
            and its own rows are offered too.
        options: `predict`'s, such as `accumulate` and `total_tokens`.

    Returns:
        A DataFrame in order of speed, with the rows that fit in memory first. It prints the
        settings that were found, which are `shortlisted`, and also holds the usual ones. Besides
        `Prediction`'s numbers, a row has its `speedup` over `Full(wire="bf16")`, and
        `needed_bandwidth_mbps`: the slowest link, between sites if there are any, on which it
        reaches the target. That is infinite if latency or the optimizer alone misses the target.

        `attrs["recommendation"]` has the `scheme`, the `reason`, the lines to `launch` it, and the
        command for a `study` of those whose loss is unknown. It is None if nothing fits.

    >>> table = plan("gpt2", Cluster(bandwidth="100 Mbps"), ["full", "random"])
    >>> table.scheme.tolist(), table.bottleneck.tolist()
    (['random', 'full'], ['bandwidth', 'bandwidth'])
    """
    target = number("utilisation", utilisation, "(0, 1]")
    model = describe(model)
    job = make_job(model, cluster, options)
    if cluster.stragglers and cluster.nodes > MAX_STRAGGLING_NODES:
        raise ValueError(
            f"a plan with stragglers may have up to {MAX_STRAGGLING_NODES:,} nodes, not"
            f" {cluster.nodes:,}; plan without them, then use predict"
        )
    listed = as_list("schemes", map(built_in, CANDIDATES) if schemes is None else schemes)
    listed = list(map(dt.parse_scheme, listed))
    if options.get("overlap") is None:
        options["overlap"] = True
    accumulate = options.get("accumulate")
    if not np.iterable(accumulate) and all(scheme.takes_shares for scheme in listed):
        options |= _balancing(job, keeps_batch=accumulate is not None)
    job = make_job(model, cluster, options)

    def tuned(scheme: dt.Scheme) -> dt.Scheme:
        """Give a scheme the options that the study has tuned, since its gap holds for those."""
        is_open = evidence is not None and not is_synchronised(scheme)
        return as_tuned(scheme, job.architecture, job.replicas, evidence) if is_open else scheme

    listed = shortlist = [tuned(scheme) for scheme in listed]

    @cache
    def candidate(scheme: dt.Scheme) -> Candidate:
        prediction = predict(model, scheme, cluster, evidence=evidence, **options)
        return Candidate(
            scheme, prediction, loss_gap(scheme, job.architecture, job.replicas, evidence)
        )

    def busy_share(scheme: dt.Scheme) -> float:
        return candidate(scheme).prediction.utilisation

    baseline, nosync = (
        candidate(dt.parse_scheme(text)).prediction for text in (BASELINE, "nosync")
    )
    # No scheme mends what is lost inside a replica, and sending ever less in vain costs loss.
    aim = target if nosync.utilisation >= target else target * nosync.utilisation
    if schemes is None and not flag("ranking", ranking):
        settings = [
            mildest_setting(family, busy_share, aim, longest_period(job)) for family in FAMILIES
        ]
        shortlist = [tuned(s) for s in settings if s and not is_delay_useless(s, busy_share, aim)]
        if evidence is not None:
            studied = measured_schemes(job.architecture, job.replicas, evidence)
            shortlist += [s for s in studied if s.takes_shares or not job.is_weighted]
    rows = [
        _row(candidate(scheme), baseline)
        | {"needed_bandwidth_mbps": 8e-6 * _needed_bandwidth(job, scheme, target)}
        | {"shortlisted": scheme in shortlist}
        for scheme in dict.fromkeys(listed + shortlist)
    ]
    table = Table(sorted(rows, key=lambda row: (not row["fits"], row["step_seconds"])))
    unshown = [*RARELY_SHOWN, "payload_bytes", "shortlisted", "loss_gap_source"]
    says_nothing = {
        "fits": table["fits"][table["shortlisted"]].all(),
        "inter_node_bytes": cluster.site_count > 1,
        "goodput": nosync.goodput == 1,
        "needed_bandwidth_mbps": aim < target and schemes is None,
    }
    unshown += [column for column, is_hidden in says_nothing.items() if is_hidden]
    cautions = [note for scheme in shortlist for note in dry_run_job(job, scheme).cautions]
    notes = [*general_notes(nosync), *cautions]
    if not table["fits"].any():
        least = table["memory_bytes"][table["shortlisted"]].min()
        has_states = any(dry_run_job(job, scheme).offloadable_bytes for scheme in shortlist)
        notes.insert(0, memory_note(least, job, has_states or job.is_elastic))
    candidates = [*map(candidate, dict.fromkeys(shortlist))]
    chosen = None if ranking else choose(candidates, aim)
    advice = chosen and _recommend(*chosen, candidates, job, aim)
    if chosen and job.route == "direct" and 1 < job.replicas <= MOST_NODES:
        notes.insert(0, bucket_note(chosen[0].scheme, job, aim))
    if advice and aim < target:
        notes.insert(0, unreachable_note(nosync, target, aim))
    notes = [
        "",
        *advice_notes(advice),
        *kind_notes(_described(chosen[0] if chosen else None, candidates)),
        *notes,
    ]
    table.attrs.update(unshown=unshown, optional=_OPTIONAL, recommendation=advice, notes=notes)
    ddp = ", which is priced with the overlap of DDP" if job.overlap else ""
    table.attrs["column_notes"] = {
        "speedup": f"Speed-up is over {BASELINE}{ddp}.",
        "needed_bandwidth_mbps": f"The needed bandwidth gives {target:.0%} at this latency.",
        "equal_loss_days": f"{equal_loss.ASSUMPTION[0].upper()}{equal_loss.ASSUMPTION[1:]}.",
    }
    return table


def _balancing(job: Job, keeps_batch: bool) -> Options:
    """Return the options that even out the nodes' times, if they differ."""
    if not (job.is_mixed or isinstance(job.cluster.speed, tuple)):
        return {}
    counts = balanced(job, dry_run_job(job, built_in("nosync")), keeps_batch)
    seconds = job.compute_seconds and job.compute_seconds * counts[0] / job.accumulate
    return {"accumulate": counts, "compute_seconds": seconds}


def _row(candidate: Candidate, baseline: Prediction) -> dict[str, Any]:
    """Return a candidate's row of the plan's table."""
    prediction, gap = candidate.prediction, candidate.gap or LossGap(np.nan, np.nan, np.nan, "")
    figures = {name: getattr(prediction, name) for name in RESULTS} | {"loss_gap": gap.expected}
    if prediction.days is not None:
        figures["equal_loss_days"] = prediction.equal_loss_days or np.nan
    if prediction.cost is not None:
        figures["equal_loss_cost"] = prediction.equal_loss_cost or np.nan
    return (
        {"scheme": prediction.scheme, "speedup": baseline.step_seconds / prediction.step_seconds}
        | {name: value for name, value in figures.items() if value is not None}
        | {"loss_gap_low": gap.low, "loss_gap_high": gap.high, "loss_gap_source": gap.source}
    )


def _recommend(
    best: Candidate, reason: str, shortlist: list[Candidate], job: Job, target: float
) -> dict[str, Any]:
    """Return the dict that `plan` stores as `attrs["recommendation"]`."""
    demand, step_seconds = dry_run_job(job, best.scheme), best.prediction.step_seconds
    if warning := few_rounds_warning(job, demand):
        reason += f" {warning[0].upper()}{warning[1:]}."
    if job.overlap and any(map(is_like_ddp, demand.stages)):
        without_overlap = outcome(replace(job, overlap=False), demand, job.cluster.network())
        step_seconds = float(without_overlap["step_seconds"])
        reason += (
            " Its figures are those of torch's DDP or HSDP, which overlap the exchange. The lines"
            f" below do not, and take {Duration(step_seconds)} a step."
        )
    interval = goodput(job, demand, step_seconds).interval
    save_every = interval and max(1, math.floor(interval / step_seconds))
    fast = [c for c in shortlist if c.prediction.fits and c.prediction.utilisation >= target]
    unknown = [c.scheme for c in fast if c.gap is None and is_quick_to_study(c.scheme)]
    rivals = list(dict.fromkeys([best.scheme, *unknown]))
    is_in_doubt = (unknown or best.gap is None) and not is_synchronised(best.scheme)
    return {
        "scheme": str(best.scheme),
        "reason": reason,
        "launch": launch_lines(best.scheme, job, save_every),
        "study": study_command(rivals, job) if is_in_doubt else None,
    }


def _described(chosen: Candidate | None, candidates: list[Candidate]) -> Prediction:
    """Return the prediction to show for each kind of node: the chosen one, or else the smallest."""
    smallest = min(candidates, key=lambda candidate: candidate.prediction.memory_bytes)
    return (chosen or smallest).prediction


def _needed_bandwidth(job: Job, scheme: dt.Scheme, target: float) -> float:
    """Return the least bandwidth, in bytes a second, at which a scheme reaches the target.

    It searches three ever finer geometric grids, which leave an error below 0.1%.
    """
    demand = dry_run_job(job, scheme)
    low, high = SLOWEST_LINK, FASTEST_LINK
    for _ in range(3):
        grid = np.geomspace(low, high, 40)
        network = job.cluster.network()
        if network.wan is None:
            network = replace(network, bandwidth=grid)
        else:  # The array's shape is read from the node's link.
            near = np.full_like(grid, network.bandwidth)
            network = replace(network, bandwidth=near, wan=replace(network.wan, bandwidth=grid))
        enough = outcome(job, demand, network)["utilisation"] >= target
        if not np.any(enough):
            return np.inf
        if np.all(enough):
            return 0.0
        first = np.argmax(enough)
        low, high = grid[first - 1], grid[first]
    return float(high)
