"""Delimited tables, read the same however they were saved."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path

DELIMITERS = "\t;|,"

Row = tuple[int, list[str]]
"""A line number and the cells that start on that line."""


def parse_table(text: str, path: Path) -> list[Row]:
    """The rows of a delimited table, all of one length.

    Blank rows and columns are dropped, and so are titles, comments and footnotes: lines with one
    cell above or below the table, or that start with # above it.
    """
    text = re.sub(r"\A(?:(?:#.*|\"?sep=.\"?|[ \t]*)\n)+", lambda m: "\n" * m[0].count("\n"), text)
    delimiter = max(DELIMITERS, key=lambda candidate: _regularity(text, candidate))
    try:
        rows = [row for row in _rows(text, delimiter) if any(row[1])]
    except csv.Error as error:
        raise ValueError(f"{path} is not a well-formed table: {error}") from None
    filled = [index for index, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1]
    if len(filled) < 2:
        raise ValueError(
            f"{path} needs at least 2 rows that have two or more filled cells, "
            "separated by tabs, commas, semicolons or bars"
        )
    rows = rows[filled[0] : filled[-1] + 1]
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    for line, cells in rows:
        if any(cells[width:]):
            raise ValueError(
                f"{path}, line {line}: {len(cells)} cells where other lines have {width}; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        cells.extend([""] * (width - len(cells)))
    used = [column for column in range(width) if any(cells[column] for _, cells in rows)]
    return [(line, [cells[column] for column in used]) for line, cells in rows]


def _rows(text: str, delimiter: str, limit: int | None = None) -> list[Row]:
    def read(**dialect: bool | int) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect)  # type: ignore[arg-type]
        return [(reader.line_num, [*map(str.strip, cells)]) for cells in islice(reader, limit)]

    try:
        return read(skipinitialspace=True, strict=True)
    except csv.Error:
        # Corpora are often written with no quoting, and their sentences may open with a quote.
        return read(quoting=csv.QUOTE_NONE)


def _regularity(text: str, delimiter: str) -> float:
    """The share of the first rows that this delimiter cuts into the same number of cells."""
    try:
        widths = [len(cells) for _, cells in _rows(text[:1_000_000], delimiter, 200) if any(cells)]
    except csv.Error:
        return 0.0
    common = Counter(width for width in widths if width > 1).most_common(1)
    share = common[0][1] / len(widths) if common else 0.0
    # Commas turn up inside cells, so a rarer delimiter wins whenever it is nearly as regular.
    return share * (0.8 if delimiter == "," else 1.0)
