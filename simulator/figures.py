"""The frame that every plot shares. Matplotlib is imported only when something is drawn."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simulator.tables import fold_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LEGEND_CHARACTERS_AN_INCH = 11.5
HANDLE_CHARACTERS = 6
LEGEND_LINE_INCHES = 0.2
LEGEND_LABEL_WIDTH = 51


def new_figure(width: float, height: float) -> "Figure":
    """A figure that a notebook shows once, as a cell's result, and that needs no closing."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)
    return figure


def save(figure: "Figure", path: str | PathLike[str] | None) -> "Figure":
    if path is not None:
        figure.savefig(Path(path).expanduser(), dpi=120)
    return figure


def open_frame(axes: "Axes") -> None:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def legend_below(figure: "Figure", handles: Sequence[Any], labels: Sequence[str]) -> None:
    """In as few rows as fit, filled evenly. The figure grows, so that its panels do not shrink."""
    labels = [fold_label(str(label), LEGEND_LABEL_WIDTH) for label in labels]
    lines = "\n".join(labels).split("\n")
    room = int(LEGEND_CHARACTERS_AN_INCH * figure.get_figwidth())
    rows = -(-len(labels) // max(1, room // (HANDLE_CHARACTERS + max(map(len, lines)))))
    height = LEGEND_LINE_INCHES * (1 + rows + len(lines) - len(labels))
    figure.set_figheight(figure.get_figheight() + height)
    legend(figure, handles, labels, loc="outside lower center", ncols=-(-len(labels) // rows))


def legend(
    owner: "Figure | Axes", handles: Sequence[Any], labels: Sequence[object], **place: Any
) -> None:
    drawn = owner.legend(handles, list(map(str, labels)), frameon=False, **place)
    # Users' labels are text, even with dollar signs in them.
    for text in drawn.get_texts():
        text.set_parse_math(False)
