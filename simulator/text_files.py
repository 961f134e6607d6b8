"""Reading a user's text file, and naming it when it is at fault."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_FILE_BYTES = 256_000_000


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put the name of what is being read in front of any refusal, or in place of its "it"."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        fault = str(error).strip() if isinstance(error, ValueError) else "it is nested too deeply"
        fault = "it is not valid JSON: " * isinstance(error, json.JSONDecodeError) + fault
        rest = fault[2:] if fault.startswith("it ") else f": {fault}"
        raise ValueError(f"{source}{rest}") from error.__cause__


def check_file(path: Path) -> None:
    if not path.is_file():
        raise ValueError("it is not a file" if path.exists() else "it does not exist")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(
            f"it has {size / 1e6:,.0f} MB, and the limit is {MAX_FILE_BYTES / 1e6:.0f} MB; "
            "use a part of it, or give your own dataset to simulator.Workload"
        )


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32, with any line ends. Older encodings cannot be told from each other."""
    check_file(path)
    try:
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"it is not UTF-8 text at line {line}; save it as UTF-8") from None
    if "\0" in text or not text.strip():
        raise ValueError("it is not text: it has NUL characters" if "\0" in text else "it is empty")
    return text
