"""`detonation compare`: simulate several schemes, side by side."""

from pathlib import Path
from typing import Annotated

import typer

from simulator.cli import options
from simulator.cli.demo import DEMO_SCHEMES
from simulator.cli.experiment import Experiment, takes_experiment
from simulator.cli.schemes import read_schemes
from simulator.training import Comparison
from simulator.training import compare as compare_schemes


@takes_experiment
def compare(
    experiment: Experiment,
    lr: Annotated[
        list[float] | None,
        typer.Option(help="Peak learning rate: once, or once for each scheme. Default: its own."),
    ] = None,
    seed: options.Seed = 0,
    plot: Annotated[
        Path | None,
        typer.Option(help="Where to save the loss curves. Default: compare.png, unless --json."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Train under several schemes in simulation; compare loss, bytes and time.

    The first scheme is the baseline. It runs one seed and tunes nothing; `study` does both. With
    no --scheme, it runs the demo: every family, at the settings that a study found.
    """
    if plot is None and not json:
        plot = Path("compare.png")
    if plot is not None:
        options.check_output(plot, *options.PICTURES)
    cluster, training = experiment.cluster(), experiment.training()
    tuned = {label: scheme for label, (scheme, _) in DEMO_SCHEMES.items()}
    rates = lr[0] if lr and len(lr) == 1 else lr or None
    if rates is None and experiment.is_demo:
        rates = [rate for _, rate in DEMO_SCHEMES.values()]
    schemes = tuned if experiment.is_demo else read_schemes(experiment.scheme or DEMO_SCHEMES)
    comparison = compare_schemes(
        experiment.load(), schemes, cluster, lr=rates, seed=seed, **training
    )
    workload, steps = experiment.workload, training["steps"]
    if json:
        setting = {"workload": workload, "cluster": str(cluster), "steps": steps, "seed": seed}
        options.print_json({**setting, "runs": _records(comparison)})
    else:
        print(f"{workload}, {steps:,} steps on {cluster}\n\n{comparison}\n")
        print("Losses and bytes (one rank's) are measured; times come from the cost model.")
        tuning = "Settings are tuned for the demo" if experiment.is_demo else "Nothing is tuned"
        print(f"{tuning}, and this is one seed. `detonation study` ranks schemes fairly.")
    if plot is not None:
        comparison.plot(plot)
        typer.echo(f"Loss curves: {plot}", err=json)


def _records(comparison: Comparison) -> list[dict[str, object]]:
    return [
        {**row, "history": comparison[row["scheme"]].history.to_dict("list")}
        for row in comparison.table.to_dict("records")
    ]
