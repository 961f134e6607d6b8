"""A user's text or sentence pairs, from a file or a Hugging Face dataset."""

from pathlib import Path
from typing import Any

import pandas as pd

from simulator.text_files import MAX_FILE_BYTES, read_text
from simulator.workloads.hugging_face import one_split
from simulator.workloads.tables import IDS, JSON, Columns, choose, named, numbers, read_table

Roles = dict[str, str]  # What each column is for, and a pattern for the names that say so.
Texts = str | list[tuple[str, ...]]  # All of a plain file, or rows with a cell for each role.

SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl")
_ENDING = r"([ _-]?(text|sentences?|\d))?"
TEXT = {"text": "text"}
PAIRS = {
    "source": rf"(source|src|input|original|prompt|question|instruction|context){_ENDING}",
    "target": rf"(target|tgt|trg|output|translation|response|answer|completion){_ENDING}",
}
_OTHER_NAMES = (
    r"(english|german|french|spanish|italian|portuguese|dutch|danish|swedish|polish|russian|"
    r"turkish|arabic|hindi|chinese|japanese|korean|en|de|fr|es|it|pt|nl|da|sv|pl|ru|tr|ar|zh|ko|"
    rf"eng|deu|fra|spa|ita|text|sentence|article|document|summary|highlights|label){_ENDING}"
)


def read_prose(data: Path | Any, given: Columns) -> str:
    found = read_texts(data, given, TEXT)
    return found if isinstance(found, str) else "\n".join(text for (text,) in found)


def read_texts(data: Path | Any, given: Columns, roles: Roles = PAIRS) -> Texts:
    if not isinstance(data, Path):
        dataset = one_split(data).with_format(None).flatten()
        chosen = _choose(pd.DataFrame(dataset[:100]), roles, given)
        dataset = dataset.select_columns(names := [dataset.column_names[at] for at in chosen])
        if dataset.data.nbytes * len(dataset) > MAX_FILE_BYTES * dataset.data.num_rows:
            raise ValueError(f"it has over {MAX_FILE_BYTES:,} bytes of text; select a part")
        return _rows(dataset.to_pandas()[names].fillna(""), roles, skip_empty=True)
    text = read_text(data)
    lines = [line.strip() for line in text[:100_000].split("\n") if line.strip()]
    has_pairs = roles is PAIRS and sum("\t" in line for line in lines) > len(lines) / 2
    if not (given or has_pairs or JSON.match(text) or data.suffix.lower() in SUFFIXES):
        return text
    table = read_table(text, given, "|".join([*roles.values(), _OTHER_NAMES, IDS]), len(roles))
    return _rows(table.iloc[:, _choose(table, roles, given)], roles, skip_empty=roles is TEXT)


def _choose(table: pd.DataFrame, roles: Roles, given: Columns) -> list[int]:
    """The columns named for their roles, or else all but one of ids, if none holds numbers."""
    found = [named(table, pattern) for pattern in roles.values()]
    if all(len(own) == 1 for own in found):
        return choose(table, given, [own[0] for own in found], list(roles))
    rest = [at for at in range(table.shape[1]) if at not in named(table, IDS)]
    rest.sort(key=lambda at: (at in found[-1]) - (at in found[0]))
    has_numbers = any(numbers(table.iloc[:100, at]).notna().all() for at in rest)
    return choose(table, given, [] if has_numbers else rest, list(roles))


def _rows(table: pd.DataFrame, roles: Roles, skip_empty: bool) -> list[tuple[str, ...]]:
    for row, *cells in table.itertuples(name=None):
        for role, cell in zip(roles, cells, strict=True):
            if not isinstance(cell, str) or not (cell or skip_empty):
                raise ValueError(f"the {role} in row {row} must hold text, not {cell!r:.30}")
    return [row for row in table.itertuples(index=False, name=None) if all(row)]
