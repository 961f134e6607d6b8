"""Loss curves, against steps and against simulated time."""

from collections.abc import Mapping
from io import BytesIO
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from simulator.palette import line_styles

if TYPE_CHECKING:
    from simulator.training.run import Run

SMOOTHED_SHARE = 0.05
LOG_TIME_RATIO = 8
LEGEND_CHARACTERS = 115


class NotebookFigure(Figure):
    """A figure that shows itself in Jupyter, with no need for pyplot or a display."""

    def _repr_png_(self) -> bytes:
        picture = BytesIO()
        self.savefig(picture, format="png", dpi=90)
        return picture.getvalue()


def plot_losses(runs: Mapping[str, "Run"], path: str | PathLike[str] | None = None) -> Figure:
    columns = max(1, min(3, LEGEND_CHARACTERS // (6 + max(map(len, runs)))))
    figure = NotebookFigure(figsize=(10, 3.9 + 0.2 * len(runs) / columns), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    first = next(iter(runs.values()))
    window = max(1, round(SMOOTHED_SHARE * len(first.history)))
    curves = []
    for run, style in zip(runs.values(), line_styles(r.scheme for r in runs.values()), strict=True):
        loss = run.history["loss"].rolling(window, min_periods=1, center=True).mean()
        by_step.plot(run.history["step"], loss, **style)
        by_time.plot(run.history["seconds"], loss, **style)
        curves.append(loss.to_numpy())

    # The first steps, and runs that diverge, would squeeze the differences that matter.
    losses = np.concatenate([curve[window:] for curve in curves])
    losses = losses[losses <= first.history["loss"].iloc[0]]
    if losses.size and (span := np.ptp(losses)) > 0:
        by_step.set_ylim(losses.min() - 0.05 * span, losses.max() + 0.05 * span)
    totals = [run.seconds for run in runs.values()]
    if max(totals) > LOG_TIME_RATIO * min(totals) > 0:
        by_time.set_xscale("log")
        by_time.set_xlim(left=SMOOTHED_SHARE * min(totals))
    by_time.xaxis.set_major_formatter(EngFormatter(unit="s"))

    smoothing = f" (mean of {window} steps)" if window > 1 else ""
    by_step.set(xlabel="Step", ylabel=f"Training loss{smoothing}")
    by_time.set(xlabel="Simulated time")
    for axes in (by_step, by_time):
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(
        by_step.lines, list(runs), loc="outside lower center", ncols=columns, frameon=False
    )
    # Users' labels are text, even with dollar signs in them.
    for text in (*legend.get_texts(), figure.suptitle(f"{first.workload} on {first.cluster}")):
        text.set_parse_math(False)
    if path is not None:
        figure.savefig(path, dpi=120)
    return figure
