"""A study's frontier: loss against bytes, and against simulated time."""

from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from simulator.figures import legend_below, new_figure, open_frame
from simulator.palette import MARKERS, family, line_styles
from simulator.tables import paragraph

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANELS = {"bytes_per_step": ("Sent by a rank in a step", "B"), "seconds": ("Simulated time", "s")}
# Of the axes' size: about what a label covers.
LABEL_WIDTH, LABEL_HEIGHT = 0.035, 0.035


def plot_frontier(table: pd.DataFrame, title: str) -> "Figure":
    """Points carry the legend's numbers, since a scheme's text is too long to stand by them."""
    shades = [style["color"] for style in line_styles(table["tuned"])]
    table = table.assign(number=range(1, len(table) + 1), shade=shades)
    in_family = table.groupby(table["tuned"].map(family)).cumcount()
    table["marker"] = [MARKERS[n % len(MARKERS)] for n in in_family]
    notes = np.select(
        [table["val_loss"].isna(), table["seconds"].isna(), table["bytes_per_step"] == 0],
        [" (" + table["verdict"] + ")", " (too short)", " (sends nothing)"],
        "",
    )
    labels = [
        f"{row.number}  {row.scheme}{note}"
        for row, note in zip(table.itertuples(), notes, strict=True)
    ]
    figure = new_figure(10, 4.6)
    panels = figure.subplots(1, 2, sharey=True)
    drawn = table.dropna(subset=["val_loss", "seconds"])
    for axes, (column, (name, unit)) in zip(panels, PANELS.items(), strict=True):
        _draw(axes, drawn, column, name, unit)
    panels[0].set_ylabel("Validation loss, with its 95% interval")
    for axes, column in zip(panels, PANELS, strict=True):
        _number_points(axes, drawn, column)
    keys = [panels[0].plot([], [], row.marker, color=row.shade)[0] for row in table.itertuples()]
    legend_below(figure, keys, labels)
    figure.suptitle(paragraph(title), parse_math=False)
    return figure


def efficient(table: pd.DataFrame, cost: str) -> pd.DataFrame:
    """The rows whose mean loss nothing cheaper matches, cheapest first."""
    ordered = table.sort_values([cost, "val_loss"])
    return ordered[ordered["val_loss"] < ordered["val_loss"].cummin().shift(fill_value=np.inf)]


def _draw(axes: "Axes", table: pd.DataFrame, column: str, name: str, unit: str) -> None:
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    front = efficient(table[table[column] > 0], column)
    axes.step(front[column], front["val_loss"], where="post", color="0.75", linewidth=1, zorder=1)
    for row in table.itertuples():
        margin = np.nan_to_num(row.val_loss_high - row.val_loss)
        if cost := getattr(row, column):
            axes.errorbar(cost, row.val_loss, margin, color=row.shade, marker=row.marker, capsize=2)
        else:  # Nothing has no place on a logarithmic axis.
            axes.axhspan(
                row.val_loss - margin, row.val_loss + margin, color=row.shade, alpha=0.2, lw=0
            )
            axes.axhline(row.val_loss, color=row.shade, linestyle=":")
    if len(front):
        axes.set_xscale("log")
        axes.margins(x=0.12)
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_formatter(EngFormatter(unit=unit))
    axes.set_xlabel(name)
    open_frame(axes)


def _number_points(axes: "Axes", table: pd.DataFrame, column: str) -> None:
    """Each number stands right of its point, or else in the nearest free place, with a line."""
    axes.autoscale_view()
    to_share = axes.transData + axes.transAxes.inverted()
    costs = table[column].replace(0, axes.get_xlim()[0])
    points = list(to_share.transform(np.column_stack([costs, table["val_loss"]])))
    taken = list(points)
    for row, point in zip(table.itertuples(), points, strict=True):
        beside = (
            point + np.array([side * n * LABEL_WIDTH, 0]) for n in count(1) for side in (1, -1)
        )
        place = next(own for own in beside if own[0] > 0 and _is_free(own, taken))
        taken.append(place)
        style: Any = {"color": row.shade, "weight": "bold", "ha": "center", "va": "center"}
        if abs(place[0] - point[0]) > 1.5 * LABEL_WIDTH:
            style["arrowprops"] = {"arrowstyle": "-", "color": row.shade, "linewidth": 0.6}
        axes.annotate(str(row.number), tuple(point), tuple(place), "axes fraction", **style)


def _is_free(place: np.ndarray, taken: list[np.ndarray]) -> bool:
    return not any(
        (abs(place - other) < (0.9 * LABEL_WIDTH, LABEL_HEIGHT)).all() for other in taken
    )
