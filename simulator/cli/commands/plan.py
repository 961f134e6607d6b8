"""`detonation plan`: schemes ranked by predicted speed."""

from typing import Annotated

import typer

from simulator import costs
from simulator.cli.options import Json, Schemes, print_json
from simulator.cli.setting import ModelName, Setting, takes_setting


@takes_setting
def plan(
    setting: Setting,
    model: ModelName = "olmo-1b",
    schemes: Schemes = None,
    utilisation: Annotated[
        float,
        typer.Option(
            "--utilisation",
            "--utilization",
            help="Report the bandwidth at which compute fills this share of a step.",
        ),
    ] = 0.8,
    as_json: Json = False,
) -> None:
    """Rank schemes by predicted speed (not loss), with each one's bottleneck."""
    cluster, options = setting.single()
    ranking = costs.plan(model, cluster, schemes, utilisation=utilisation, **options)
    if as_json:
        print_json({"schemes": ranking.to_dict("records"), "notes": ranking.attrs["notes"]})
    else:
        print(ranking)
