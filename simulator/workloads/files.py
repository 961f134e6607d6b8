"""Text and tables, read the same however they were saved."""

import codecs
import csv
import io
import re
import unicodedata
from collections import Counter
from itertools import islice
from pathlib import Path

MAX_FILE_BYTES = 256_000_000
DELIMITERS = "\t;|,"
# UTF-32 comes first because its little-endian mark begins with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)

Row = tuple[int, list[str]]
"""A line number and the cells that start on that line."""


def check_file(path: Path) -> None:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {problem}")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"{path} has {size / 1e6:,.0f} MB, and the limit is {MAX_FILE_BYTES / 1e6:.0f} MB; "
            "use a part of it, or give your own dataset to simulator.Workload"
        )


def read_text(path: Path) -> str:
    """UTF-8, -16, -32 or Windows-1252, as composed Unicode with plain line ends."""
    check_file(path)
    raw = path.read_bytes()
    try:
        text = _decode(raw)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252") from None
    text = re.sub(r"\r{0,2}\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a"))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path} is not text: line {line} has a NUL character")
    text = "\n".join(line.rstrip(" ") for line in text.replace("\xa0", " ").split("\n"))
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return unicodedata.normalize("NFC", text)


def _decode(raw: bytes) -> str:
    for mark, encoding in MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    # Without a mark, UTF-16 shows as zeros in the high byte of every space and Latin letter.
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if max(even, odd) > 10 * min(even, odd) + min(len(raw), 4096) // 40:
        return raw.decode("utf-16-le" if odd > even else "utf-16-be")
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        # One damaged byte must not turn a whole file of UTF-8 into Windows-1252.
        text = raw.decode("utf-8", errors="replace")
        damaged = text.count("\ufffd")
        intact = len(text) - len(text.encode("ascii", errors="ignore")) - damaged
        return text if intact > damaged else raw.decode("cp1252")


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
