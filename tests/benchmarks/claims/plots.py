"""The figures of docs/claims.md."""

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from simulator.figures import new_figure, open_frame
from simulator.palette import FAMILY_COLOURS, colour, family

SMOOTHED_STEPS = 12
NAMES = {"demo": "DeMo", "diloco": "DiLoCo", "desloc": "DES-LOC", "powersgd": "PowerSGD"} | {
    "localadam": "Local Adam",
    "localsgd": "Local SGD",
    "nosync": "NoSync",
}


def _panels(count, size, **options):
    figure = new_figure(*size)
    panels = figure.subplots(1, count, squeeze=False, **options)[0]
    for axes in panels:
        open_frame(axes)
    return figure, panels


def curves(results):
    figure, panels = _panels(len(results), (10, 3.7))
    for axes, (workload, row) in zip(panels, results.items(), strict=True):
        for name, result in row.items():
            loss = pd.Series(np.mean(result.curves, axis=0)).rolling(SMOOTHED_STEPS).mean()
            axes.plot(loss[2 * SMOOTHED_STEPS :], color=colour(result.scheme), label=name)
        axes.set(title=workload, xlabel="Step")
    panels[0].set_ylabel(f"Training loss (nats, mean of {SMOOTHED_STEPS} steps)")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=5, frameon=False)
    return figure


def doubling(steady, doubled, step):
    figure, (axes,) = _panels(1, (7, 3.2))
    window = np.arange(step - 48, step + 48)
    for result, style, label in ((steady, ":", "2 workers"), (doubled, "-", "2 workers, then 4")):
        loss = np.mean(result.curves, axis=0)[window]
        axes.plot(window, loss, style, color=colour(result.scheme), label=label)
    axes.axvline(step, color="grey", linewidth=1)
    axes.set(xlabel="Step", ylabel="Training loss (nats, not smoothed)")
    axes.legend(frameon=False)
    return figure


def frontier(results, fronts, target):
    """What sends nothing has no place on a logarithmic axis, and is drawn as a level line."""
    figure, (axes,) = _panels(1, (10, 6))
    for result in results:
        shade, is_muon = colour(result.scheme), "muon" in result.scheme
        if not result.bytes_per_step:
            label = f"NoSync, {'Muon' if is_muon else 'AdamW'}"
            axes.axhline(result.loss, color=shade, linestyle="-." if is_muon else ":", label=label)
            continue
        axes.errorbar(
            result.bytes_per_step,
            result.loss,
            result.spread,
            color=shade,
            marker="^" if "compress=" in result.scheme else "o",
            markerfacecolor="white" if is_muon else shade,
            elinewidth=0.8,
        )
    for (label, points), width in zip(fronts.items(), (5, 1), strict=True):
        sent, losses = zip(*((r.bytes_per_step, r.loss) for r in points), strict=True)
        style = {"color": "grey", "linewidth": width, "alpha": 1 / width, "zorder": 0}
        axes.step(
            sent, losses, where="post", label=f"Frontier, {label[0].lower()}{label[1:]}", **style
        )
    axes.axhline(target, color=colour("full"), linestyle="--", linewidth=1, label="AdamW + 1%")
    axes.set(xscale="log", xlabel="Sent by a rank in a step", ylabel="Validation loss (nats)")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))

    def key(label, shade, marker="o", **style):
        return Line2D([], [], color=shade, marker=marker, linestyle="", label=label, **style)

    drawn = {family(result.scheme) for result in results if result.bytes_per_step}
    keys = [key(NAMES.get(f, f.title()), c) for f, c in FAMILY_COLOURS.items() if f in drawn]
    keys += [key("with compress=", "grey", "^"), key("with Muon", "grey", markerfacecolor="white")]
    keys += axes.get_legend_handles_labels()[0]
    figure.legend(handles=keys, loc="outside right upper", frameon=False)
    return figure
