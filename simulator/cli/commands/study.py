"""`detonation study`: tune several schemes equally, and compare them on fresh seeds."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from simulator.cli import options
from simulator.cli.demo import DEMO_SCHEMES
from simulator.cli.experiment import Experiment, takes_experiment
from simulator.cli.schemes import read_schemes
from simulator.studies import Study
from simulator.studies import study as run_study
from simulator.studies.entry import RowWarning

EXPORTS = {".md": Study.to_markdown, ".tex": Study.to_latex, ".csv": Study.to_csv}
EXPORTS |= dict.fromkeys(options.PICTURES, Study.plot)  # type: ignore[arg-type]


@takes_experiment
def study(
    experiment: Experiment,
    trials: Annotated[int, typer.Option(help="Runs in each scheme's search.")] = 20,
    seeds: Annotated[int, typer.Option(help="Fresh seeds for each scheme's best setting.")] = 3,
    extend: Annotated[
        float,
        typer.Option(help="Up to so many times the steps, for a scheme to reach the first's loss."),
    ] = 1,
    start: Annotated[
        Path | None, typer.Option(help="A finished study, whose best settings start the searches.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(help="Seconds without a step, after which a run counts as failed.")
    ] = 600,
    folder: Annotated[
        Path | None, typer.Option(help="Keeps finished runs, to go on after a stop or add more.")
    ] = None,
    export: Annotated[
        list[Path] | None,
        typer.Option(help="The table as .md, .tex or .csv, or the plot as .png, .svg or .pdf."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Tune every scheme with the same number of trials, then compare them on fresh seeds.

    The first scheme is the baseline. Options that you write in a scheme stay fixed. With no
    --scheme, it runs the study that the demo's settings come from.
    """
    for path in export or ():
        options.check_output(path, *EXPORTS)
    schemes = read_schemes(experiment.scheme or DEMO_SCHEMES)
    with warnings.catch_warnings():
        if not json:
            warnings.simplefilter("ignore", RowWarning)  # The table repeats them.
        found = run_study(
            experiment.load(),
            schemes,
            experiment.cluster(),
            trials=trials,
            seeds=seeds,
            start=None if start is None else Study.load(start),
            extend=extend,
            timeout=timeout,
            folder=folder,
            **experiment.training(),
        )
    if json:
        tables = {
            "table": found.table.to_dict("records"),
            "trials": found.trials.to_dict("records"),
        }
        options.print_json(tables | {"warnings": found.warnings})
    else:
        print(found)
    for path in export or ():
        EXPORTS[path.suffix.lower()](found, path)
