"""Tables in CSV, TSV or JSON, and the choice of their columns."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence

import pandas as pd

Columns = Sequence[str]  # The user's choice: names, or numbers from 1.
IDS = "|id|idx|index|unnamed: 0"
MAX_TITLES = 10  # More rows of one cell than this are data with gaps.
JSON = re.compile(r'[\s\[]*\{\s*"')


def read_table(text: str, given: Columns, usual: str, least: int = 1) -> pd.DataFrame:
    """The index counts rows from 1, for messages.

    The first row is a header if the user names columns, or `least` of its cells match `usual`.
    """
    if JSON.match(text):
        # JSON Lines become one list with the same lines, so that an error names the right one.
        listed = text if text.lstrip()[0] == "[" else re.sub(r"\}(?=\s*\n\s*\{)", "},", f"[{text}]")
        records = [own if isinstance(own, dict) else {} for own in json.loads(listed)]
        return pd.json_normalize(records).set_axis(range(1, len(records) + 1)).fillna("")
    table = _read_delimited(text)
    first = table.iloc[0].tolist()
    if len(named(first, usual)) < least and all(map(str.isdecimal, given)):
        return table.set_axis(range(len(first)), axis=1)
    return table[(table != first).any(axis=1)].set_axis(first, axis=1)


def _read_delimited(text: str) -> pd.DataFrame:
    """Comments above the table, and rows of one cell above and below it, are left out."""
    lines = text.split("\n", 100)[:100]
    sep = max("\t;|,", key=lambda own: sum(own in line for line in lines))
    title = re.compile(rf'# .*|"?sep=."?|[^{sep}"]*')
    top = next((at for at, line in enumerate(lines) if not title.fullmatch(line)), 0)
    top *= sep in re.sub('"[^"]*"', "", lines[top])  # A single column has no titles.
    as_is = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
    quotes = {"quoting": _quoting(text, sep), "skipinitialspace": True}
    table = pd.read_csv(io.StringIO(text), sep=sep, skiprows=top, **as_is, **quotes).map(str.strip)
    table.index += top + 1
    filled = table != ""
    if not len(full := table.index[filled.sum(axis=1) >= min(2, table.shape[1])]):
        raise ValueError("no row has two cells, separated by a tab, comma, semicolon or bar")
    rows = table.loc[filled.any(axis=1), filled.any()]
    return body if len(rows) - len(body := rows.loc[full[0] : full[-1]]) <= MAX_TITLES else rows


def _quoting(text: str, sep: str) -> int:
    """Corpora with tabs or bars are seldom quoted, and their sentences may open with a quote."""
    is_corpus = sep in "\t|"
    inside = rf'(?:[^"{sep if is_corpus else ""}]|"")*+'
    for cell in re.finditer(rf'(?<![^{sep}\n]) *"(?P<closed>{inside}" *(?![^{sep}\n]))?', text):
        if not cell["closed"] and is_corpus:
            return csv.QUOTE_NONE
        if not cell["closed"]:  # pandas would join lines, or drop the quotes, in silence.
            line = text.count("\n", 0, cell.start()) + 1
            raise ValueError(f"line {line} has a cell that opens with a quote and ends without one")
    return csv.QUOTE_MINIMAL


def named(names: Iterable[object], pattern: str) -> list[int]:
    return [at for at, name in enumerate(names) if re.fullmatch(pattern, str(name), re.IGNORECASE)]


def numbers(cells: Iterable[object]) -> pd.Series:
    """NaN for what is not one. A decimal comma is a point."""
    return pd.to_numeric(pd.Series([str(cell).replace(",", ".") for cell in cells]), "coerce")


def choose(table: pd.DataFrame, given: Columns, plain: list[int], roles: list[str]) -> list[int]:
    """The positions of the columns that were given, or else of those that are plainly meant."""
    names = list(table.iloc[0] if isinstance(table.columns, pd.RangeIndex) else table.columns)
    known = {name: at for at, name in enumerate(table.columns) if names.count(name) == 1}
    known |= {str(at + 1): at for at in range(len(names))}
    chosen = [known[name] for name in given if name in known] if given else plain
    if len(chosen) == len(given or roles) == len(roles):
        return chosen
    listed = [f"{at} {name!r:.30}" for at, name in enumerate(names, 1)]
    listed = listed if len(listed) < 13 else [*listed[:6], "...", *listed[-3:]]
    problem = f"{','.join(given)} does not name" if given else "cannot tell which columns hold"
    raise ValueError(
        f"{problem} the {' and the '.join(roles)}; give columns= or --columns, by name or number,"
        f" from {', '.join(listed)}"
    )
