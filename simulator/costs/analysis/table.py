"""A DataFrame of predictions that shows its numbers with units."""

import math
from collections.abc import Callable
from html import escape
from typing import Any

import pandas as pd
from tabulate import tabulate

from simulator.costs.units import Bandwidth, Count, Duration, Size, three_digits

MOST_ROWS_SHOWN = 60


def _bandwidth(mbps: float, if_infinite: str = "unlimited") -> str:
    return str(Bandwidth(mbps * 1e6 / 8)) if math.isfinite(mbps) else if_infinite


# A column's name ends in its unit.
_FORMATS: dict[str, Callable[[Any], object]] = {
    "_bytes": Size,
    "_seconds": Duration,
    "needed_bandwidth_mbps": lambda mbps: _bandwidth(mbps, "out of reach"),
    "_mbps": _bandwidth,
    "_ms": lambda milliseconds: Duration(milliseconds / 1e3),
    "utilisation": "{:.1%}".format,
    "tokens_per_second": Count,
    "days": three_digits,
    "speedup": three_digits,
    "fits": lambda fits: "yes" if fits else "no",
}


def show(column: str, value: Any) -> str:
    """A value as people write it.

    >>> show("bandwidth_mbps", 2500), show("step_seconds", 0.25), show("nodes", 4)
    ('2.5 Gbps', '250 ms', '4')
    """
    if isinstance(value, str) or pd.isna(value):
        return value if isinstance(value, str) else ""
    formats = (format_ for ending, format_ in _FORMATS.items() if column.endswith(ending))
    return str(next(formats, str)(value))


def heading(column: str) -> str:
    if column == "inter_node_bytes":
        return "sent by node"
    for unit in ("_bytes", "_seconds", "_mbps", "_ms"):
        column = column.removesuffix(unit)
    return column.replace("_", " ")


class Table(pd.DataFrame):
    """It holds plain numbers, and what is derived from it is a plain DataFrame."""

    def _text(self, style: str) -> str:
        half = MOST_ROWS_SHOWN // 2
        cut = len(self) > MOST_ROWS_SHOWN
        frame = pd.concat([self.head(half), self.tail(half)]) if cut else self
        frame = frame.drop(columns=self.attrs.get("unshown", []), errors="ignore")
        names = [str(name) for name in frame.columns]
        rows = [list(map(show, names, row)) for row in frame.itertuples(index=False)]
        if cut:
            rows.insert(half, [f"({len(self) - MOST_ROWS_SHOWN:,} more)"])
        headings = [heading(name) for name in names]
        if style != "html":
            headings = [text.replace(" ", "\n", 1) for text in headings]
        return tabulate(rows, headings, tablefmt=style, disable_numparse=True)

    def __repr__(self) -> str:
        return "\n".join([self._text("simple"), *self.attrs.get("notes", ())])

    def _repr_html_(self) -> str:
        notes = (f"<p>{escape(note)}</p>" for note in self.attrs.get("notes", ()))
        return self._text("html") + "".join(notes)
