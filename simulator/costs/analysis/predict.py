"""`predict`: one model, one scheme, one cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from html import escape
from typing import Any, Unpack

import numpy as np
from tabulate import tabulate

from detonation.driver import ParamGroups
from simulator.costs.analysis.assumptions import assumptions
from simulator.costs.analysis.figures import figures
from simulator.costs.hardware.cluster import Cluster
from simulator.costs.hardware.cluster_file import to_table
from simulator.costs.models.describe import Model, describe
from simulator.costs.step.demand import Schemes, assign_schemes, find_demand, name_schemes, settled
from simulator.costs.step.job import Options, make_job
from simulator.costs.step.playback import Pace
from simulator.costs.units import Count, Duration, Size


@dataclass(frozen=True, kw_only=True, repr=False)
class Prediction:
    """The cost of a step, averaged over the scheme's cycle. It prints as a table."""

    model: str
    parameters: int
    scheme: str
    cluster: Cluster
    payload_bytes: float  # one rank's, as `opt.traffic` counts; the largest where they differ
    inter_node_bytes: float  # what one node sends, headers included
    comm_seconds: float  # between nodes, whether or not compute hides it
    step_seconds: float
    peak_step_seconds: float  # the longest step of the cycle
    utilisation: float  # the share of the step in forward and backward passes
    tokens_per_second: float  # of the whole cluster
    days: float | None  # for `total_tokens`
    memory_bytes: float  # one GPU's
    fits: bool
    bottleneck: str  # "memory", or the largest part of `time`
    time: Mapping[str, float]  # the parts of `step_seconds`
    memory: Mapping[str, float]  # the parts of `memory_bytes`
    assumptions: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Every field, in types that JSON holds."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"cluster": to_table(self.cluster.options())}

    def _title(self) -> str:
        return (
            f"{self.model} ({Count(self.parameters)} parameters), {self.scheme}, on {self.cluster}"
        )

    def _rows(self) -> list[tuple[str, str]]:
        verdict = "fits in" if self.fits else "does not fit in"
        capacity = f"{self.cluster.device.memory / 2**30:.3g} GiB"
        rows = [
            ("payload, one rank", Size(self.payload_bytes)),
            ("sent by one node", Size(self.inter_node_bytes)),
            ("time between nodes", Duration(self.comm_seconds)),
            ("step", Duration(self.step_seconds)),
            *((f"- {name}", Duration(part)) for name, part in self.time.items() if part),
            ("longest step", Duration(self.peak_step_seconds)),
            ("utilisation", f"{self.utilisation:.1%}"),
            ("tokens a second", Count(self.tokens_per_second)),
            *([] if self.days is None else [("whole run", Duration(86400 * self.days))]),
            ("memory, one GPU", f"{Size(self.memory_bytes)}, {verdict} {capacity}"),
            *((f"- {name}", Size(part)) for name, part in self.memory.items() if part),
            ("bottleneck", self.bottleneck),
        ]
        return [(name, str(value)) for name, value in rows]

    def __repr__(self) -> str:
        table = tabulate(self._rows(), disable_numparse=True)
        notes = "".join(f"\n- {note}" for note in self.assumptions)
        return f"{self._title()}\n{table}\nPredicted for an average step, assuming:{notes}"

    def _repr_html_(self) -> str:
        table = tabulate(self._rows(), tablefmt="html", disable_numparse=True)
        notes = "".join(f"<li>{escape(note)}</li>" for note in self.assumptions)
        return (
            f"<p><b>{escape(self._title())}</b></p>{table}"
            f"<p>Predicted for an average step, assuming:</p><ul>{notes}</ul>"
        )


def predict(
    model: Model,
    scheme: Schemes,
    cluster: Cluster,
    *,
    param_groups: ParamGroups | None = None,
    **options: Unpack[Options],
) -> Prediction:
    """Bytes, seconds and memory for a step, without training.

    Args:
        model: A preset's or workload's name, an `nn.Module` (on the meta device too), a `Workload`,
            the path of a Hugging Face `config.json`, or a list of shapes.
        scheme: A scheme or its text form, or a list with one for each trainable tensor.
        param_groups: Dicts of `params` and their own `scheme`. `params` holds the module's
            parameters, or patterns of their names such as "*norm*".
        shards: Ranks in a replica. The default is a node's GPUs; a multiple spans nodes.
        batch_size, seq_len, accumulate: One rank's micro-batch, and how many make a step.
        precision: Of the passes: "bf16" (the default on a GPU), "fp16" or "fp32".
        recompute: Activation checkpointing, block by block.
        mfu: The share of the device's peak FLOPS that the passes attain; 0.4 by default.
        compute_seconds: Instead of `mfu`, a whole step's passes as measured on one node.
        optimizer_seconds: The mean time of `opt.step()` as measured on one node.
        total_tokens: The length of the run, such as 2e10 or "20B", for `days`.

    >>> cluster = Cluster(nodes=4, gpus_per_node=8, bandwidth="1 Gbps", latency="10 ms")
    >>> prediction = predict("olmo-1b", "demo:topk=16", cluster)
    >>> prediction.payload_bytes, prediction.fits, prediction.bottleneck
    (3162368.0, True, 'bandwidth')
    """
    job = make_job(describe(model), cluster, options)
    assignment = assign_schemes(job.architecture, scheme, param_groups, model)
    plan, (_, choices) = find_demand(job, assignment), settled(job.architecture, assignment)
    numbers = figures(job, plan, cluster.network(), Pace.of(cluster, job.shards))
    return Prediction(
        model=job.architecture.name,
        parameters=job.architecture.parameters,
        scheme=name_schemes(assignment),
        cluster=cluster,
        assumptions=(*assumptions(job, plan, cluster), *choices),
        **_plain(numbers),
    )


def _plain(numbers: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(value) if isinstance(value, dict) else np.asarray(value).item()
        for name, value in numbers.items()
    }
