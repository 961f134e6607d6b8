"""A DataFrame of predictions that shows its numbers with units."""

import math
from collections.abc import Callable
from html import escape
from typing import Any

import pandas as pd
from tabulate import tabulate

from simulator.costs.units import Bandwidth, Count, Duration, Size, three_digits

MOST_ROWS_SHOWN = 60
_GAP = ["loss_gap", "loss_gap_low", "loss_gap_high"]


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
    "goodput": "{:.1%}".format,
    "loss_gap": "{:+.1%}".format,
    "cost": three_digits,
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


def show_gap(expected: float, low: float, high: float) -> str:
    """
    >>> show_gap(0.004, -0.006, 0.02), show_gap(0, 0, 0)
    ('+0.4% (-0.6% to +2.0%)', 'none')
    """
    if math.isinf(expected):
        return "diverged"
    if not high and not low:
        return "none"
    return f"{expected:+.1%}" + f" ({low:+.1%} to {high:+.1%})" * math.isfinite(high)


def heading(column: str) -> str:
    if column in ("inter_node_bytes", "inter_site_bytes"):
        return f"sent by {column.split('_')[1]}"
    for unit in ("_bytes", "_seconds", "_mbps", "_ms"):
        column = column.removesuffix(unit)
    return column.replace("_", " ")


class Table(pd.DataFrame):
    """It holds plain numbers, and what is derived from it is a plain DataFrame."""

    def _text(self, style: str) -> str:
        half = MOST_ROWS_SHOWN // 2
        frame = self[self["shortlisted"]] if "shortlisted" in self else self
        hidden = len(frame) - MOST_ROWS_SHOWN
        frame = pd.concat([frame.head(half), frame.tail(half)]) if hidden > 0 else frame
        if set(_GAP) <= set(frame):
            gaps = ["" if pd.isna(gap[0]) else show_gap(*gap) for gap in frame[_GAP].to_numpy()]
            frame = frame.assign(loss_gap=gaps).drop(columns=_GAP[1:])
        frame = frame.drop(columns=self.attrs.get("unshown", []), errors="ignore")
        names = [str(name) for name in frame.columns]
        rows = [list(map(show, names, row)) for row in frame.itertuples(index=False)]
        if hidden > 0:
            rows.insert(half, [f"({hidden:,} more)"])
        headings = [heading(name) for name in names]
        if style != "html":
            headings = [text.replace(" ", "\n", 1) for text in headings]
        return tabulate(rows, headings, tablefmt=style, disable_numparse=True)

    def __repr__(self) -> str:
        return "\n".join([self._text("simple"), *self.attrs.get("notes", ())])

    def _repr_html_(self) -> str:
        notes = (
            f"<pre>{escape(note)}</pre>" if note.startswith(" ") else f"<p>{escape(note)}</p>"
            for note in filter(None, self.attrs.get("notes", ()))
        )
        return self._text("html") + "".join(notes)
