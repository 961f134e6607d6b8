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
    "to the first's loss",
    "speed-up",
    "sent/step",
    "val loss",
    "gap",
    "against the first",
    "best setting",
    "lr",
)
_LATEX = LATEX_ESCAPE_RULES | {"±": r"$\pm$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def text(table: pd.DataFrame, notes: list[str]) -> str:
    """In three parts, since one would not fit a terminal."""
    rows = [
        [fold_label(label), *figures, fold_label(tuned, WIDTH - 12), lr]
        for label, *figures, tuned, lr in map(_cells, table.itertuples())
    ]
    parts = [
        pd.DataFrame(rows, columns=HEADINGS).iloc[:, columns]
        for columns in ([0, 1, 2, 3], [0, 4, 5, 6], [7, 8])
    ]
    texts = [tabulate(part.values, list(part), disable_numparse=True) for part in parts]
    return "\n\n".join([*texts, "\n".join(map(paragraph, notes))])


def html(table: pd.DataFrame, notes: list[str]) -> str:
    return _tabulate(table, "html") + "".join(f"<p>{escape(n)}</p>" for n in notes)


def markdown(table: pd.DataFrame, notes: list[str]) -> str:
    def plain(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~]", r"\\\g<0>", words)

    return "\n\n".join([_tabulate(table, "github", plain), *map(plain, notes)]) + "\n"


def latex(table: pd.DataFrame, notes: list[str]) -> str:
    def plain(words: str) -> str:
        return "".join(_LATEX.get(character, character) for character in words)

    top, *rules = _tabulate(table, "latex_raw", plain).split(r"\hline")
    ruled = zip((r"\toprule", r"\midrule", r"\bottomrule"), rules, strict=True)
    comments = "".join(f"% {_one_line(note)}\n" for note in notes)
    return comments + top + "".join(rule + rows for rule, rows in ruled) + "\n"


def _tabulate(table: pd.DataFrame, style: str, plain: Callable[[str], str] = str) -> str:
    cells = [[plain(cell) for cell in _cells(row)] for row in table.itertuples()]
    return tabulate(cells, HEADINGS, style, disable_numparse=True)


def _cells(row: Any) -> list[str]:
    is_short, against, gap = math.isnan(row.bytes_per_step), row.verdict, "-"
    if row.verdict != "baseline" and math.isfinite(row.difference):
        against = f"{_interval(row.difference, row.difference_high, '+')}, {row.verdict}"
        gap = f"{row.gap_percent:+.1f}%"
    reached, speedup = "not reached", "-"
    if math.isfinite(row.seconds_to_target):
        costs = f"{Duration(row.seconds_to_target)}, {Size(row.bytes_to_target)}"
        reached = f"{costs}, {row.steps_to_target:,.0f} steps"
    if math.isfinite(row.speedup):
        speedup = f"{row.speedup:,.{2 if row.speedup < 10 else 0}f}x"
    no_loss = "failed" if row.verdict == "failed" else "diverged"
    return [
        _one_line(row.scheme),
        "-" if is_short else reached,
        speedup,
        "too short" if is_short else str(Size(row.bytes_per_step)),
        _interval(row.val_loss, row.val_loss_high) if math.isfinite(row.val_loss) else no_loss,
        gap,
        against,
        _one_line(row.tuned),
        f"{row.lr:.3g}",
    ]


def _interval(mean: float, high: float, sign: str = "") -> str:
    return f"{mean:{sign}.3f}" + (f" ± {high - mean:.3f}" if math.isfinite(high) else "")


def _one_line(words: str) -> str:
    return " ".join(words.split())
