"""`detonation compare`: simulate several schemes, side by side."""

from pathlib import Path
from typing import Annotated

import typer

from simulator.cli import options
from simulator.costs import Cluster
from simulator.training import Comparison
from simulator.training import compare as compare_schemes
from simulator.workloads import load_workload

DEMO_SCHEMES = (
    "full:wire=bf16",
    "demo:topk=128,wire=sign",
    "random:fraction=1/4,wire=sign",
    "striding:fraction=1/4,wire=sign",
    # The paper's outer momentum of 0.9 is for hundreds of rounds; this run has 15.
    "diloco:period=20,outer=sgd(momentum=0.5),wire=bf16",
    "desloc:period=20,wire=bf16",
)


def compare(
    workload: options.WorkloadName = "lm",
    scheme: options.Schemes = None,
    data: options.Data = None,
    nodes: options.Nodes = 2,
    gpus_per_node: options.GpusPerNode = 1,
    bandwidth: options.Bandwidth = "10Mbps",
    latency: options.Latency = "1ms",
    device: Annotated[str, typer.Option(help="The simulated device, such as h100.")] = "cpu",
    steps: options.Steps = 300,
    batch_size: options.BatchSize = None,
    lr: Annotated[
        list[float] | None,
        typer.Option(help="Peak learning rate: once, or once for each scheme. Default: its own."),
    ] = None,
    seed: options.Seed = 0,
    skew: Annotated[
        float, typer.Option(help="How far nodes' data differ, from 0 (IID) to 1 (sorted).")
    ] = 0.0,
    plot: Annotated[
        Path | None,
        typer.Option(help="Where to save the loss curves. Default: compare.png, unless --json."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Train under several schemes in simulation; compare loss, bytes and time.

    The first scheme is the baseline. With no --scheme, it compares full synchronisation, DeMo,
    Random, Striding, DiLoCo and DES-LOC.
    """
    if plot is None and not json:
        plot = Path("compare.png")
    if plot is not None:
        options.check_output(plot, ".png", ".svg", ".pdf")
    cluster = Cluster(
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        bandwidth=bandwidth,
        latency=latency,
        device=device,
    )
    comparison = compare_schemes(
        load_workload(workload, data),
        scheme or DEMO_SCHEMES,
        cluster,
        lr=lr[0] if lr and len(lr) == 1 else lr or None,
        steps=steps,
        batch_size=batch_size,
        seed=seed,
        skew=skew,
    )
    if json:
        setting = {"workload": workload, "cluster": str(cluster), "steps": steps, "seed": seed}
        options.print_json({**setting, "runs": _records(comparison)})
    else:
        print(f"{workload}, {steps:,} steps on {cluster}\n\n{comparison}\n")
        print("Losses and bytes (one rank's) are measured; times come from the cost model.")
    if plot is not None:
        comparison.plot(plot)
        typer.echo(f"Loss curves: {plot}", err=json)


def _records(comparison: Comparison) -> list[dict[str, object]]:
    return [
        {**row, "history": comparison[row["scheme"]].history.to_dict("list")}
        for row in comparison.table.to_dict("records")
    ]
