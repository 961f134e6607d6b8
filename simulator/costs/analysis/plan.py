"""`plan`: which schemes are fast on this cluster, and what network each would need."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import numpy as np
import pandas as pd

import detonation as dt
from detonation.driver import number
from simulator.costs.analysis.figures import figures
from simulator.costs.analysis.predict import Prediction, predict
from simulator.costs.analysis.sweep import RARELY_SHOWN, RESULTS, as_list
from simulator.costs.analysis.table import Table
from simulator.costs.hardware.cluster import Cluster
from simulator.costs.models.describe import Model, describe
from simulator.costs.step.demand import find_demand
from simulator.costs.step.job import Job, Options, make_job
from simulator.costs.step.playback import Pace
from simulator.costs.units import Duration

BASELINE = "full:wire=bf16"
# Every family, at its defaults and at the lighter and heavier settings of its kind.
CANDIDATES = (
    BASELINE,
    "full:wire=int4",
    "demo:topk=128,wire=bf16",
    "demo:wire=bf16",
    "demo:topk=8,wire=sign",
    "random:wire=bf16",
    "random:fraction=1/32,wire=sign",
    "striding:wire=bf16",
    "powersgd",
    "diloco:period=30,wire=bf16",
    "diloco:wire=bf16",
    "diloco:wire=bf16,fragments=8,delay=5,mix=0.5",
    "diloco:period=30,wire=int4",
    "diloco:period=30,wire=bf16,eager=true",
    "sparseloco",
    "muloco:wire=int4",
    "gossip:wire=bf16",
    "desloc:wire=bf16",
    "desloc:period=256,wire=bf16",
    "desloc:inner=lion,wire=bf16",
    "localadam:wire=bf16",
    "localsgd:wire=bf16",
)
SLOWEST_LINK, FASTEST_LINK = 1e3 / 8, 1e15 / 8


def plan(
    model: Model,
    cluster: Cluster,
    schemes: Iterable[dt.Scheme | str] | None = None,
    *,
    utilisation: float = 0.8,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Rank schemes by predicted speed, those that fit in memory first. Loss is not predicted.

    Besides `Prediction`'s numbers, each row has its `speedup` over `Full(wire="bf16")` and
    `needed_bandwidth_mbps`, the slowest link on which its passes fill the share `utilisation` of a
    step; infinite if none does. Other options are `predict`'s.

    >>> ranking = plan("gpt2", Cluster(bandwidth="100 Mbps"), ["full", "random"])
    >>> ranking.scheme.tolist(), ranking.bottleneck.tolist()
    (['random', 'full'], ['bandwidth', 'bandwidth'])
    """
    target = number("utilisation", utilisation, "(0, 1]")
    architecture = describe(model)
    job = make_job(architecture, cluster, options)
    candidates = map(
        dt.parse_scheme, as_list("schemes", CANDIDATES if schemes is None else schemes)
    )
    baseline, alone = (predict(architecture, s, cluster, **options) for s in (BASELINE, "nosync"))
    rows, cautions = [], []
    for scheme in dict.fromkeys(candidates):
        found = predict(architecture, scheme, cluster, **options)
        cautions += find_demand(job, scheme).cautions
        rows.append(
            {"scheme": found.scheme, "speedup": baseline.step_seconds / found.step_seconds}
            | {name: getattr(found, name) for name in RESULTS if getattr(found, name) is not None}
            | {"needed_bandwidth_mbps": 8e-6 * _needed_bandwidth(job, scheme, cluster, target)}
        )
    table = Table(sorted(rows, key=lambda row: (not row["fits"], row["step_seconds"])))
    table.attrs["unshown"] = [*RARELY_SHOWN, "payload_bytes", "fits"]
    table.attrs["notes"] = [*_notes(alone, target, table["fits"].any()), *cautions]
    return table


def _needed_bandwidth(job: Job, scheme: dt.Scheme, cluster: Cluster, target: float) -> float:
    """Three ever finer geometric grids, which leave an error below 0.1%."""
    demand, pace = find_demand(job, scheme), Pace.of(cluster, job.shards)
    low, high = SLOWEST_LINK, FASTEST_LINK
    for _ in range(3):
        grid = np.geomspace(low, high, 40)
        network = replace(cluster.network(), bandwidth=grid)
        enough = figures(job, demand, network, pace)["utilisation"] >= target
        if not np.any(enough):
            return np.inf
        if np.all(enough):
            return 0.0
        first = np.argmax(enough)
        low, high = grid[first - 1], grid[first]
    return float(high)


def _notes(alone: Prediction, target: float, any_fits: bool) -> list[str]:
    notes = [
        "This ranks speed, not loss: a scheme that sends less may need more steps, or end worse. "
        "Check with `compare`.",
        f"Speed-up is over {BASELINE}. Needed bandwidth is for {target:.0%} utilisation at this "
        f"latency. Replicas that never talk (nosync) take {Duration(alone.step_seconds)} a step.",
        f"For {alone.model} on {alone.cluster}, assuming:",
        *(f"- {note}" for note in alone.assumptions),
    ]
    advice = "None fits in memory: try a smaller batch_size, recompute, or more shards."
    return notes if any_fits else [advice, *notes]
