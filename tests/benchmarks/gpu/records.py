"""A part sends its results to the runner as lines of JSON, which it appends to a file.

Any process of the part may do so, and what it has sent survives when the part is killed.
"""

import json
import os
from pathlib import Path

FILE_VARIABLE = "GPU_PART_RECORDS"


class Skipped(Exception):
    """A part raises this, with the reason, if this machine cannot run it."""


def add_row(cells):
    """Add a row to the part's table. If its cell "passed" is False, the part fails."""
    send("row", cells)


def add_note(text):
    send("note", text)


def send(kind, content):
    # One unbuffered write in append mode, so that lines from several processes do not mix.
    with Path(os.environ[FILE_VARIABLE]).open("ab", buffering=0) as file:
        file.write(json.dumps([kind, content]).encode() + b"\n")


def read(path):
    """Return each record's kind and content, leaving out a last line that is not yet whole."""
    *lines, _ = path.read_text().split("\n")
    return [json.loads(line) for line in lines]
