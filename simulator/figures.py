"""The frame that every plot shares. Matplotlib is imported only when something is drawn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LEGEND_CHARACTERS_AN_INCH = 11.5
HANDLE_CHARACTERS = 6


def new_figure(width: float, height: float) -> "Figure":
    """A figure that a notebook shows once, as a cell's result, and that needs no closing."""
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    pyplot.close(figure)
    return figure


def open_frame(axes: "Axes") -> None:
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def legend_columns(labels: Sequence[object], inches: float) -> int:
    """As few rows as fit, filled evenly.

    >>> legend_columns(["ten letter"] * 6, inches=7)
    3
    """
    widest = HANDLE_CHARACTERS + max(len(str(label)) for label in labels)
    rows = -(-len(labels) // max(1, int(LEGEND_CHARACTERS_AN_INCH * inches) // widest))
    return -(-len(labels) // rows)


def legend_below(figure: "Figure", handles: Sequence[Any], labels: Sequence[object]) -> None:
    columns = legend_columns(labels, figure.get_figwidth())
    legend(figure, handles, labels, loc="outside lower center", ncols=columns)


def legend(
    owner: "Figure | Axes", handles: Sequence[Any], labels: Sequence[object], **place: Any
) -> None:
    drawn = owner.legend(handles, list(map(str, labels)), frameon=False, **place)
    # Users' labels are text, even with dollar signs in them.
    for text in drawn.get_texts():
        text.set_parse_math(False)
