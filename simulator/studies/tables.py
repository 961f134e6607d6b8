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

COSTS = ["to the first's loss", "speed-up", "sent/step"]
LOSSES = ["val loss", "gap", "against the first"]
SETTINGS = ["best setting", "lr"]
_LATEX = LATEX_ESCAPE_RULES | {"±": r"$\pm$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def text(table: pd.DataFrame, notes: list[str]) -> str:
    """In three parts, since one would not fit a terminal."""
    cells = _cells(table)
    keys = _keys(table)
    cells["scheme"] = cells["scheme"].map(fold_label)
    width = WIDTH - 12 * len(keys)
    cells["best setting"] = [fold_label(setting, width) for setting in cells["best setting"]]
    parts = [keys + COSTS, keys + LOSSES, keys[:-1] + SETTINGS]
    texts = [_tabulate(cells[columns], "simple") for columns in parts]
    return "\n\n".join([*texts, "\n".join(map(paragraph, notes))])


def html(table: pd.DataFrame, notes: list[str]) -> str:
    return _tabulate(_cells(table), "html") + "".join(f"<p>{escape(n)}</p>" for n in notes)


def markdown(table: pd.DataFrame, notes: list[str]) -> str:
    def plain(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", _one_line(words))

    return "\n\n".join([_tabulate(_cells(table), "github", plain), *map(plain, notes)]) + "\n"


def latex(table: pd.DataFrame, notes: list[str]) -> str:
    """The figures and then the best settings, since one tabular would not fit a page."""

    def plain(words: str) -> str:
        return "".join(_LATEX.get(character, character) for character in words)

    def tabular(columns: list[str]) -> str:
        top, *rules = _tabulate(_cells(table)[columns], "latex_raw", plain).split(r"\hline")
        ruled = zip((r"\toprule", r"\midrule", r"\bottomrule"), rules, strict=True)
        return top + "".join(rule + rows for rule, rows in ruled) + "\n"

    comments = "".join(f"% {_one_line(note)}\n" for note in notes)
    keys = _keys(table)
    return comments + tabular(keys + COSTS + LOSSES) + "\n" + tabular(keys + SETTINGS)


def _keys(table: pd.DataFrame) -> list[str]:
    """The columns that name a row: a grid's value, if there is one, and the scheme."""
    return list(table.loc[:, :"scheme"])


def _tabulate(cells: pd.DataFrame, style: str, plain: Callable[[str], str] = str) -> str:
    rows = [[*map(plain, row)] for row in cells.values]
    return tabulate(rows, [*map(plain, cells)], style, disable_numparse=True)


def _cells(table: pd.DataFrame) -> pd.DataFrame:
    keys = table[_keys(table)].astype(str).map(_one_line)
    figures = pd.DataFrame(map(_figures, table.itertuples()), columns=COSTS + LOSSES + SETTINGS)
    return keys.join(figures)


def _figures(row: Any) -> list[str]:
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
