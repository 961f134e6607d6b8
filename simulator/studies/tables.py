"""A study's table for people. In every format, a user's label stays text."""

import math
import re
from collections.abc import Callable
from html import escape
from typing import Any

import pandas as pd
from tabulate import LATEX_ESCAPE_RULES, tabulate

from simulator.costs.units import Duration, Size
from simulator.tables import WIDTH, fold_label, paragraph

HEADINGS = (
    "scheme",
    "val loss",
    "against the first",
    "sent/step",
    "sim time",
    "to the first's loss",
)
_LATEX = LATEX_ESCAPE_RULES | {"±": r"$\pm$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def text(table: pd.DataFrame, notes: list[str]) -> str:
    """In three parts, since one would not fit a terminal."""
    rows = [[fold_label(label), *rest] for label, *rest in map(_cells, table.itertuples())]
    costs = [[row[0], *row[3:]] for row in rows]
    settings = [[fold_label(row.tuned, WIDTH - 12), f"{row.lr:.3g}"] for row in table.itertuples()]
    parts = [
        tabulate([row[:3] for row in rows], HEADINGS[:3], disable_numparse=True),
        tabulate(costs, [HEADINGS[0], *HEADINGS[3:]], disable_numparse=True),
        tabulate(settings, ("best setting", "lr"), disable_numparse=True),
    ]
    return "\n\n".join([*parts, "\n".join(map(paragraph, notes))])


def html(table: pd.DataFrame, notes: list[str]) -> str:
    return _tabulate(table, "html", tuned=True) + "".join(f"<p>{escape(n)}</p>" for n in notes)


def markdown(table: pd.DataFrame, notes: list[str]) -> str:
    def plain(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", words)

    return "\n\n".join([_tabulate(table, "github", plain, tuned=True), *map(plain, notes)]) + "\n"


def latex(table: pd.DataFrame, notes: list[str]) -> str:
    def plain(words: str) -> str:
        return "".join(_LATEX.get(character, character) for character in words)

    top, *rules = _tabulate(table, "latex_raw", plain).split(r"\hline")
    ruled = zip((r"\toprule", r"\midrule", r"\bottomrule"), rules, strict=True)
    comments = "".join(f"% {_one_line(note)}\n" for note in notes)
    return comments + top + "".join(rule + rows for rule, rows in ruled) + "\n"


def _tabulate(
    table: pd.DataFrame, style: str, plain: Callable[[str], str] = str, tuned: bool = False
) -> str:
    rows = [[*_cells(row), *[f"{row.tuned} at {row.lr:.3g}"] * tuned] for row in table.itertuples()]
    cells = [[plain(cell) for cell in row] for row in rows]
    return tabulate(cells, [*HEADINGS, *["best setting"] * tuned], style, disable_numparse=True)


def _cells(row: Any) -> list[str]:
    is_short, against = math.isnan(row.bytes_per_step), row.verdict
    if row.verdict != "baseline" and math.isfinite(row.difference):
        against = f"{_interval(row.difference, row.difference_high, '+')}, {row.verdict}"
    reached = "not reached"
    if math.isfinite(row.seconds_to_target):
        reached = f"{Duration(row.seconds_to_target)}, {Size(row.bytes_to_target)}"
    return [
        _one_line(row.scheme),
        _interval(row.val_loss, row.val_loss_high) if math.isfinite(row.val_loss) else "diverged",
        against,
        "too short" if is_short else str(Size(row.bytes_per_step)),
        "-" if is_short else str(Duration(row.seconds)),
        "-" if is_short else reached,
    ]


def _interval(mean: float, high: float, sign: str = "") -> str:
    return f"{mean:{sign}.3f}" + (f" ± {high - mean:.3f}" if math.isfinite(high) else "")


def _one_line(words: str) -> str:
    return " ".join(words.split())
