"""`detonation compare`: simulate several schemes, side by side."""

from pathlib import Path
from typing import Annotated, Any

import typer

from simulator.cli import options
from simulator.cli.demo import DEMO_SCHEMES, STANDARD_DEMO
from simulator.cli.experiment import Experiment, takes_experiment
from simulator.cli.schemes import read_schemes
from simulator.studies import standard
from simulator.training import Comparison, Run
from simulator.training import compare as compare_schemes
from simulator.training.comparison import Schemes


@takes_experiment
def compare(
    experiment: Experiment,
    lr: Annotated[
        list[float] | None,
        typer.Option(help="Peak learning rate: once, or once for each scheme. Default: its own."),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(help="Fixes the weights and the batches. Default: 0, or 1 for standard."),
    ] = None,
    plot: Annotated[
        Path | None,
        typer.Option(help="Where to save the loss curves. Default: compare.png, unless --json."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Train under several schemes in simulation; compare loss, bytes and time.

    The first scheme is the baseline. It runs one seed and tunes nothing; `study` does both. With
    no --scheme, it runs the demo: some rows of our standard study, at their best settings.
    `compare standard -s SCHEME` trains only your scheme, and shows it below our stored rows.
    """
    if plot is None and not json:
        plot = Path("compare.png")
    if plot is not None:
        options.check_output(plot, *options.PICTURES)
    if seed is None:
        seed = standard.SEEDS[0] if experiment.name == "standard" else 0
    cluster, rates = experiment.cluster(), lr[0] if lr and len(lr) == 1 else lr or None
    schemes: Schemes = read_schemes(experiment.scheme or DEMO_SCHEMES)
    ours, tuning = {}, "Nothing is tuned"
    if not experiment.scheme and experiment.name in ("standard", "lm") and not experiment.model:
        stored = _stored_runs()
        labels = STANDARD_DEMO if experiment.name == "standard" else DEMO_SCHEMES
        tuned = {label: stored[label] for label in labels}
        schemes = {label: run.scheme for label, run in tuned.items()}
        rates = [run.lr for run in tuned.values()] if rates is None else rates
        tuning = "Settings are tuned for the standard setting"
    elif experiment.is_standard and seed == standard.SEEDS[0]:
        ours = {f"ours: {label}": run.retime(cluster) for label, run in _stored_runs().items()}
        tuning = "Our rows are stored and tuned, yours are not tuned"
    training: dict[str, Any] = experiment.training() | {"lr": rates, "seed": seed}
    comparison = Comparison(
        {**ours, **compare_schemes(experiment.load(), schemes, cluster, **training)}
    )
    workload, steps = experiment.name, len(next(iter(comparison.values())).history)
    if json:
        setting = {"workload": workload, "cluster": str(cluster), "steps": steps, "seed": seed}
        options.print_json({**setting, "runs": _records(comparison)})
    else:
        print(f"{workload}, {steps:,} steps on {cluster}\n\n{comparison}\n")
        print("Losses and bytes (one rank's) are measured; times come from the cost model.")
        print(f"{tuning}, and this is one seed.")
        if experiment.scheme and experiment.workload is None:
            print("To set a scheme beside our own rows, run `detonation compare standard -s ...`.")
        print("`detonation study` ranks schemes fairly, by their time to the same loss.")
    if plot is not None:
        comparison.plot(plot)
        typer.echo(f"Loss curves: {plot}", err=json)


def _stored_runs() -> dict[str, Run]:
    """Each row of our study, on its first seed."""
    return {entry.label: entry.runs[0] for entry in standard.stored_entries()}


def _records(comparison: Comparison) -> list[dict[str, object]]:
    return [
        {**row, "history": comparison[row["scheme"]].history.to_dict("list")}
        for row in comparison.table.to_dict("records")
    ]
