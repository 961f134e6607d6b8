"""Datasets from Hugging Face's libraries, which are optional and slow to import."""

from pathlib import Path
from typing import Any, TypeAlias

from simulator.text_files import MAX_FILE_BYTES

Source: TypeAlias = (
    Path | Any | None
)  # A file, a `datasets.Dataset`, or None for the built-in data.


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError("this needs transformers: install the 'hf' extra") from None
    return transformers


def is_hugging_face(data: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def one_split(dataset: Any) -> Any:
    if isinstance(dataset, dict):
        if len(dataset) != 1:
            raise ValueError(f"choose one of the dataset's splits: {', '.join(dataset)}")
        (dataset,) = dataset.values()
    if not hasattr(dataset, "__len__"):
        raise ValueError("a streamed dataset has no length; load a part of it without streaming")
    return dataset


def text_rows(data: Any, *columns: str) -> list[tuple[str, ...]]:
    """The rows that have text in all these columns. A single column may have any name."""
    dataset = one_split(data)
    found = dataset.column_names
    if len(found) == len(columns) == 1:
        columns = tuple(found)
    if not set(columns) <= set(found):
        raise ValueError(
            f"the dataset needs the columns {', '.join(columns)}, and has {', '.join(found)};"
            " choose with its rename_column"
        )
    rows, size = [], 0
    for batch in dataset.select_columns(list(columns)).with_format(None).iter(1000):
        for row in zip(*(batch[column] for column in columns), strict=True):
            if not all(isinstance(cell, str | None) for cell in row):
                raise ValueError(
                    f"the dataset's {', '.join(columns)} must hold text, not {row!r:.60}"
                )
            if all(row):
                rows.append(row)
                size += sum(map(len, row))
        if size > MAX_FILE_BYTES:
            raise ValueError(f"the dataset has over {MAX_FILE_BYTES:,} characters; select a part")
    if len(rows) < len(columns):
        raise ValueError(f"the dataset has {len(rows)} rows of text, which is too few")
    return rows
