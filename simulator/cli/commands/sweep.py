"""`detonation sweep`: predictions over a grid."""

from pathlib import Path
from typing import Annotated

import typer

from simulator import costs
from simulator.cli.options import Json, Schemes, check_output, print_json
from simulator.cli.setting import ModelName, Setting, takes_setting

DEFAULT_SCHEMES = ["full:wire=bf16", "demo", "random", "powersgd", "diloco", "desloc"]


@takes_setting
def sweep(
    setting: Setting,
    model: ModelName = "olmo-1b",
    schemes: Schemes = None,
    csv: Annotated[Path | None, typer.Option(help="Write every row and column here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it to a .png, .svg or .pdf.")] = None,
    x: Annotated[
        str | None, typer.Option(help="The plot's column across. Default: the longest list.")
    ] = None,
    y: Annotated[str, typer.Option(help="The plot's column up.")] = "step_seconds",
    as_json: Json = False,
) -> None:
    """Predict over a grid.

    Each VALUE may be a list (--nodes 2,4,8) or a geometric range (--bandwidth 10Mbps..10Gbps, or
    10Mbps..10Gbps:7 for seven points).
    """
    if csv is not None:
        check_output(csv)
    if plot is not None:
        check_output(plot, ".png", ".svg", ".pdf")
    table = costs.sweep(model, schemes or DEFAULT_SCHEMES, setting.base, **setting.values)
    if csv is not None:
        table.to_csv(csv, index=False)
    if plot is not None:
        costs.plot_sweep(table, x, y).savefig(plot, dpi=150)
    if as_json:
        print_json(table.to_dict("records"))
    else:
        print(table)
