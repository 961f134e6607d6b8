"""Sentence pairs from a table."""

import re
from pathlib import Path

from simulator.workloads.tables import parse_table

MAX_PAIRS = 2_000_000
SOURCE = r"(source|src|input|original|prompt|question)"
TARGET = r"(target|tgt|trg|output|translation|response|answer)"
LANGUAGE = (
    r"(english|german|french|spanish|italian|portuguese|dutch|danish|swedish|polish|russian|"
    r"turkish|arabic|hindi|chinese|japanese|korean|en|de|fr|es|it|pt|nl|da|sv|pl|ru|tr|ar|zh|ko|"
    r"eng|deu|fra|spa|ita|text|sentence)"
)


def holds_pairs(text: str, path: Path) -> bool:
    """Whether a file is a table: it is named as one, or a tab splits most of its lines."""
    lines = [line.strip() for line in text[:100_000].split("\n") if line.strip()]
    tabbed = sum("\t" in line for line in lines)
    return path.suffix.lower() in (".csv", ".tsv", ".tab") or tabbed > len(lines) / 2


def parse_pairs(text: str, path: Path) -> list[tuple[str, str]]:
    """The columns headed source and target, or else the first two that are not just numbers."""
    if text.count("\n") > MAX_PAIRS:
        raise ValueError(f"{path} has over {MAX_PAIRS:,} lines, which is the limit for pairs")
    rows = parse_table(text, path)
    first = rows[0][1]
    columns = [*_headed(first, SOURCE)[:1], *_headed(first, TARGET)[:1]]
    if len(columns) < 2:
        columns = [
            column
            for column in range(len(first))
            if not all(cells[column].isdigit() for _, cells in rows[1:] or rows)
        ][:2]
    if len(columns) < 2:
        raise ValueError(f"{path} needs two columns of text: a source and a target")
    if set(columns) <= set(_headed(first, f"({SOURCE}|{TARGET}|{LANGUAGE})")):
        rows = [(line, cells) for line, cells in rows if cells != first]
    pairs = []
    for line, cells in rows:
        source, target = (" ".join(cells[column].split()) for column in columns)
        if not source or not target:
            raise ValueError(
                f"{path}, line {line}: the {'target' if source else 'source'} is empty"
            )
        pairs.append((source, target))
    if len(pairs) < 2:
        raise ValueError(f"{path} needs at least 2 pairs, so that one can be held out")
    return pairs


def _headed(cells: list[str], name: str) -> list[int]:
    pattern = re.compile(rf"{name}([ _-]?(text|sentences?|\d))?", re.IGNORECASE)
    return [column for column, cell in enumerate(cells) if pattern.fullmatch(cell)]
