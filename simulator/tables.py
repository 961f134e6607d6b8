"""What every table shares: it fits a terminal, and its text stays text in a CSV file."""

import re
import textwrap
from collections.abc import Iterable
from typing import Any

import pandas as pd

WIDTH = 100
LABEL_WIDTH = 36
_FORMULA = re.compile(r"\s*[=+\-@]")


class Frame(pd.DataFrame):
    """A DataFrame whose CSV a spreadsheet will not run, nor that of any frame derived from it.

    >>> Frame({"device": ["=1+1"], "gap": [-0.5]}).head().to_csv(index=False).split()
    ['device,gap', "'=1+1,-0.5"]
    """

    @property
    def _constructor(self) -> type["Frame"]:
        return Frame

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        safe = pd.DataFrame(self).apply(
            lambda column: column if column.dtype.kind in "biufmM" else column.map(_as_text)
        )
        return safe.rename(index=_as_text, columns=_as_text).to_csv(*arguments, **options)


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def fold(pieces: Iterable[str], width: int, joint: str = "\n") -> str:
    """The pieces in lines of at most `width`, unless a single one is longer."""
    lines = [""]
    for piece in pieces:
        if lines[-1] and len(lines[-1] + piece) > width:
            lines.append("")
        lines[-1] += piece
    return joint.join(line.strip() for line in lines)


def fold_label(label: str, width: int = LABEL_WIDTH) -> str:
    """A long label, broken after its commas.

    >>> print(fold_label("diloco:period=30,wire=int4,delay=1", width=20))
    diloco:period=30,
      wire=int4,delay=1
    """
    return label if len(label) <= width else fold(re.split("(?<=,)", label), width - 2, "\n  ")


def paragraph(words: str) -> str:
    hanging = "  " * words.startswith("- ")
    return textwrap.fill(
        words, WIDTH, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
    )
